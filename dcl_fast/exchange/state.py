"""What the kernels of one exchange have in common."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dcl_fast.exchange.beta import Betas
from dcl_fast.exchange.previous import Previous


@dataclass
class State:
    device: torch.device
    members: int
    layers: int
    weighting: str
    uniform_weight: float  # a power of two below 1 / K: sums of it are exact, and none overflows
    round: Tensor  # exchanges so far, which key the stochastic rounding
    previous: Previous | None = None  # to extrapolate
    excluded: Tensor | None = None  # bool [members]: these are neither gathered nor written
    # By arithmetic dtype: [2 or 3, layers, members], the weights, alpha, and to extrapolate the
    # squared moves. A layer's rows are zero in the table of the other dtype.
    tables: dict[torch.dtype, Tensor] = field(default_factory=dict)
    betas: dict[torch.dtype, Tensor] = field(default_factory=dict)  # by arithmetic dtype: [members]
    # Device memory that kernels use through its address, unseen by torch's allocator.
    workspaces: list[Tensor] = field(default_factory=list)
    stored: Betas = 0.0  # what `betas` hold

    @property
    def by_layer(self) -> bool:
        """Whether a member has one weight in a layer, rather than one for each value."""
        return self.weighting == "layer" or self.previous is not None

    def table(self, dtype: torch.dtype) -> Tensor:
        if dtype not in self.tables:
            shape = 3 if self.previous else 2, self.layers if self.by_layer else 0, self.members
            self.tables[dtype] = torch.zeros(shape, dtype=dtype, device=self.device)
            self.betas[dtype] = torch.zeros(self.members, dtype=dtype, device=self.device)
        return self.tables[dtype]

    def merged(self, which: int) -> Tensor:
        """A copy of the weights (0) or of alpha (1), over all dtypes."""
        first, *others = [
            table[which] for table in self.tables.values() or [self.table(torch.float32)]
        ]
        return sum(others, first.clone())

    def store_betas(self, betas: Betas) -> None:
        if betas == self.stored:
            return
        for dtype, stored in self.betas.items():
            if isinstance(betas, float):
                stored.fill_(betas)
            else:  # pinned, so that the upload does not wait for the stream
                host = torch.tensor(betas, dtype=dtype, device="cpu", pin_memory=stored.is_cuda)
                stored.copy_(host, non_blocking=stored.is_cuda)
        self.stored = betas

    def tensors(self) -> list[Tensor]:
        previous = self.previous
        kept = [*previous.buffers.values(), *previous.strides.values()] if previous else []
        return [*self.workspaces, *self.tables.values(), *self.betas.values(), self.round, *kept]
