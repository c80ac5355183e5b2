"""Captures repeated device work as CUDA graphs."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, cuda

from dcl_fast.torch_internals import tree_map_only

_MAX_GRAPH_COUNT = 32  # further work runs uncaptured, with the same result


@dataclass
class _CapturedGraph:
    graph: Any
    static_inputs: list[Tensor | None]
    static_outputs: Any


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Make an operator that waits for the GPU raise, which is harmless outside a capture."""
    mode = cuda.get_sync_debug_mode()
    cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        cuda.set_sync_debug_mode(mode)


class CudaGraphCache:
    """A replay runs the kernels that the function would launch, so capturing changes no result.

    Graphs never run concurrently, so they share one memory pool.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, _CapturedGraph] = {}
        self._warm_keys: set[Hashable] = set()
        self._pool = cuda.graph_pool_handle()

    def launch(
        self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Tensor | None]
    ) -> Any:
        """Return `function(*inputs)`. Calls with equal keys may differ only in input values."""
        if key not in self._graphs:
            # The first call allocates metric sums, workspaces and cuDNN plans.
            if key not in self._warm_keys or len(self._graphs) >= _MAX_GRAPH_COUNT:
                if len(self._warm_keys) < _MAX_GRAPH_COUNT**2:
                    self._warm_keys.add(key)
                return function(*inputs)
            self._graphs[key] = self._capture(function, inputs)
        captured = self._graphs[key]
        for static_input, value in zip(captured.static_inputs, inputs, strict=True):
            if static_input is not None and value is not None:
                static_input.copy_(value)
        captured.graph.replay()
        if captured.static_outputs is None:
            return None
        return tree_map_only(Tensor, Tensor.clone, captured.static_outputs)

    def close(self) -> None:
        cuda.synchronize(self._device)
        self._graphs.clear()

    def _capture(
        self, function: Callable[..., Any], inputs: Sequence[Tensor | None]
    ) -> _CapturedGraph:
        graph = cuda.CUDAGraph()
        static_inputs = [None if value is None else value.clone() for value in inputs]
        # Thread-local, because a DataLoader's pinning thread may call CUDA meanwhile.
        with cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            static_outputs = function(*static_inputs)
        return _CapturedGraph(graph, static_inputs, static_outputs)
