"""Validated members as the kernels see them: tensors, and the layers' places in them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dcl_fast.exchange.memory import is_dense


class Span(NamedTuple):
    """A layer, or a piece of one: `size` values from `start`, in a source's memory order."""

    source: int
    start: int
    size: int
    layer: int


# One tensor of each member, alike in shape and dtype.
Source = list[Tensor]


@dataclass
class Layout:
    members: int
    device: torch.device
    sources: list[Source]
    spans: list[Span]  # one a layer
    names: list[str]  # one a layer
    tensors: list[Tensor]  # the user's objects, whose version counters an exchange bumps
    matrix: Tensor | None = None  # the only source, if it came as one [K, N] tensor
    ties: dict[str, tuple[int, Tensor]] = field(default_factory=dict)  # other names of a source
    shared: dict[str, Tensor] = field(default_factory=dict)  # one tensor for all members
    replica_groups: list[Any] = field(default_factory=list)  # of DDP wrappers in the members


@dataclass
class Part:
    """Layers of one dtype that one kernel run serves. Every source is dense, in one order."""

    dtype: torch.dtype
    sources: list[Source]
    spans: list[Span]
    matrix: Tensor | None = None
    # (user's tensor, its stand-in in `sources`): copied in before a run and back after it.
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    def stage(self) -> None:
        for tensor, stand_in in self.staged:
            stand_in.copy_(tensor.detach())


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def dense_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from outermost to innermost; () if contiguous, None if there are gaps."""
    if tensor.is_contiguous():
        return ()
    if not is_dense(tensor.shape, tensor.stride()):
        return None
    wide = (dim for dim, size in enumerate(tensor.shape) if size > 1)
    return tuple(sorted(wide, key=tensor.stride, reverse=True))


def split_parts(layout: Layout, by_layer: bool, contiguous: Collection[int] = ()) -> list[Part]:
    """Groups layers by dtype. The sources in `contiguous` are served in row-major order,
    each in a part of its own, so that ranks that pass the same ones cut their layers alike.

    Values pair by index, so a source whose members differ in memory order gets a part of its own,
    in which the odd members are staged. All such parts share one scratch buffer.
    """
    direct: dict[torch.dtype, Part] = {}
    odd: dict[int, list[int]] = {}
    for index, source in enumerate(layout.sources):
        if index in contiguous or not all(map(Tensor.is_contiguous, source)):
            orders = [dense_order(tensor) for tensor in source]
            if orders[0] is None or len(set(orders)) > 1 or index in contiguous:
                odd[index] = [member for member, order in enumerate(orders) if order != ()]

    odd_spans: dict[int, list[Span]] = defaultdict(list)
    dtypes = [source[0].dtype for source in layout.sources]
    spans = layout.spans
    if not by_layer:  # layers mean nothing then, and a flat buffer is one long run
        spans = [Span(i, 0, source[0].numel(), i) for i, source in enumerate(layout.sources)]
    for span in spans:
        if span.source in odd:
            odd_spans[span.source].append(span._replace(source=0))
        else:
            dtype = dtypes[span.source]
            if dtype not in direct:
                direct[dtype] = Part(dtype, layout.sources, [], layout.matrix)
            direct[dtype].spans.append(span)
    return [*direct.values(), *_staged_parts(layout, odd, odd_spans)]


def _staged_parts(
    layout: Layout, odd: dict[int, list[int]], spans: dict[int, list[Span]]
) -> Iterator[Part]:
    if not odd:
        return
    most = max(layout.sources[index][0].nbytes * len(members) for index, members in odd.items())
    scratch = torch.empty(most, dtype=torch.uint8, device=layout.device)
    for index, members in odd.items():
        source = list(layout.sources[index])
        first = source[0]
        stand_ins = (
            scratch[: first.nbytes * len(members)]
            .view(first.dtype)
            .view(len(members), *first.shape)
        )
        staged = [(source[member], stand_ins[i]) for i, member in enumerate(members)]
        for member, (_, stand_in) in zip(members, staged, strict=True):
            source[member] = stand_in
        yield Part(first.dtype, [source], spans[index], staged=staged)
