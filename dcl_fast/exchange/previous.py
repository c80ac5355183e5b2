"""What extrapolation keeps from one exchange to the next."""

from collections import defaultdict
from collections.abc import Mapping
from math import nan
from typing import Any

import torch

from dcl_fast.exchange.layout import Layout, Part, real_dtype

# The columns of a table of strides, as in csrc/rule.h's Stride.
TOTAL, COUNT, LARGEST, USUAL, STRETCH = range(5)
_ALIGNMENT = 32  # values; at least a cache line

# {"previous": {layer: tensor}, "usual": {layer: float}}
Saved = Mapping[str, Mapping[str, Any]]


class Previous:
    """The members' common weights after the last exchange, in the members' own dtype, which holds
    them exactly. A layer that has had no exchange is NaN, and is not stretched."""

    def __init__(self, layout: Layout, parts: list[Part]) -> None:
        self._names, device = layout.names, layout.device
        places: dict[torch.dtype, list[tuple[int, Any, Any, int]]] = defaultdict(list)
        sizes: dict[torch.dtype, int] = defaultdict(int)
        for part in parts:
            for span in part.spans:
                like = part.sources[span.source][0]  # values pair by address, so in its order
                shape, strides = (
                    ((span.size,), (1,)) if like.ndim == 1 else (like.shape, like.stride())
                )
                places[part.dtype].append((span.layer, shape, strides, sizes[part.dtype]))
                sizes[part.dtype] += -(-span.size // _ALIGNMENT) * _ALIGNMENT
        self.buffers = {
            dtype: torch.full((size,), nan, dtype=dtype, device=device)
            for dtype, size in sizes.items()
        }
        self.layers = {
            layer: self.buffers[dtype].as_strided(shape, strides, start)
            for dtype, layers in places.items()
            for layer, shape, strides, start in layers
        }
        self.strides = {
            real: torch.zeros(len(self._names), 5, dtype=real, device=device)
            for real in dict.fromkeys(map(real_dtype, sizes))
        }

    def forget(self) -> None:
        for buffer in self.buffers.values():
            buffer.fill_(nan)

    def saved(self, copy: bool = True) -> Saved:
        usual = {real: table[:, USUAL].tolist() for real, table in self.strides.items()}
        saved: dict[str, dict[str, Any]] = {"previous": {}, "usual": {}}
        for layer, name in enumerate(self._names):
            values = self.layers[layer]
            saved["previous"][name] = (
                values.clone(memory_format=torch.contiguous_format) if copy else values
            )
            saved["usual"][name] = usual[real_dtype(values.dtype)][layer]
        return saved

    def restore(self, saved: Saved) -> None:
        """Takes the layers that match in name and shape. The others start anew."""
        self.forget()
        usual = [0.0] * len(self._names)
        for layer, name in enumerate(self._names):
            values = saved["previous"].get(name)
            if values is not None and values.shape == self.layers[layer].shape:
                self.layers[layer].copy_(values)
                usual[layer] = saved["usual"][name]
        for table in self.strides.values():
            table[:, USUAL] = torch.tensor(usual, dtype=table.dtype, device="cpu")
