from collections.abc import Sequence
from enum import Enum
from typing import Any

cuda_architectures: str
cuda_version: str
openmp: bool

class Dtype(Enum):
    float32 = ...
    float64 = ...
    bfloat16 = ...
    float16 = ...

class Weighting(Enum):
    layer = ...
    element = ...
    uniform = ...

class Action(Enum):
    none = ...
    blend = ...
    consensus = ...
    share = ...
    adopt = ...

class Kernel:
    def __init__(
        self,
        cuda_device: int,
        instruction_set: str,
        dtype: Dtype,
        weighting: Weighting,
        weigh: bool,
        members: int,
        bases: Sequence[int],
        previous: Sequence[int],
        spans: Sequence[tuple[int, int, int, int]],
        item_bytes: int,
        lag_bytes: int,
        blocks: int,
        /,
    ) -> None: ...
    @property
    def table_bytes(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    def bind(
        self,
        host: int,
        workspace: int,
        weights: int,
        alpha: int,
        moves: int,
        strides: int,
        round: int,
        uniform_weight: float,
        /,
    ) -> None: ...
    def run(
        self,
        action: Action,
        beta: float,
        betas: int,
        excluded: int,
        seed: int,
        advance: bool,
        sums: int,
        where: int,
        /,
    ) -> None: ...

class Watch:
    def __init__(self, tables: tuple[str, str], dlpack: object, /) -> None: ...
    @property
    def can_describe(self) -> bool: ...
    def add_module(self, module: object, /) -> None: ...
    def add_tensor(
        self, tensor: object, getters: tuple[Any, ...], described: bool, core: int, /
    ) -> None: ...
    def unchanged(self) -> bool: ...
    def tensors(self, count: int, /) -> list[Any]: ...

def instruction_sets() -> list[str]: ...
def cuda_unavailable(device: int, /) -> str: ...
