"""Cuts a Part into pieces that PyTorch's own ops can take, with temporaries of a bounded size."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from dcl_fast.exchange.layout import Part, Span
from dcl_fast.torch_internals import foreach_copy_


@dataclass
class Batch:
    """Equally long pieces of layers, computed together as one [pieces, K, length] tensor."""

    views: list[Tensor]  # [K, length] a piece, or [length] a piece and member
    layers: Tensor  # each piece's row in the tables
    places: list[tuple[int, int]]  # each piece's span, and its offset in `sums`

    def read(self, dtype: torch.dtype) -> Tensor:
        stacked = self.views[0] if len(self.views) == 1 else torch.stack(self.views)
        return stacked.view(len(self.places), -1, stacked.shape[-1]).to(dtype)

    def write(self, values: Tensor) -> None:
        views, values = self.views, values.view(-1, *self.views[0].shape)
        if values.itemsize == 2:  # CUDA would copy through float32, and change the bits of a NaN
            views, values = [view.view(torch.int16) for view in views], values.view(torch.int16)
        foreach_copy_(views, values.unbind())


def _views(part: Part, span: Span, begin: int, length: int) -> list[Tensor]:
    start = span.start + begin
    if part.matrix is not None:
        return [part.matrix.detach()[:, start : start + length]]
    source = part.sources[span.source]
    return [t.detach().as_strided((length,), (1,), t.storage_offset() + start) for t in source]


def batches(part: Part, device: torch.device, members: int) -> list[Batch]:
    """Parts with equally long spans are cut alike if `members` is the same."""
    # A batch's temporaries stay in cache on a CPU; elsewhere it is large, to save launches.
    width = max(1, (1 << 19 if device.type == "cpu" else 1 << 24) // members)
    by_length: dict[int, list[tuple[list[Tensor], int, tuple[int, int]]]] = defaultdict(list)
    offset = 0
    for index, span in enumerate(part.spans):
        for begin in range(0, span.size, width):
            length = min(width, span.size - begin)
            piece = _views(part, span, begin, length), span.layer, (index, offset + begin)
            by_length[length].append(piece)
        offset += span.size
    found = []
    for length, pieces in by_length.items():
        for first in range(0, len(pieces), width // length):
            views, layers, places = zip(*pieces[first : first + width // length], strict=True)
            rows = torch.tensor(layers, device="cpu").to(device, non_blocking=True)
            found.append(Batch([view for each in views for view in each], rows, list(places)))
    return found
