"""One exchange over the members of several processes, on torch.distributed."""

import hashlib
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dcl_fast._C import Action
from dcl_fast.distributed import DistributedContext, MemberShard
from dcl_fast.exchange.distance import distance
from dcl_fast.exchange.engine import Engine, Stage
from dcl_fast.exchange.layout import Layout, Part, Span, dense_order, real_dtype
from dcl_fast.exchange.previous import LARGEST, TOTAL, Previous

# Buckets in flight, so that sharing one and adopting another overlap the all-reduce of a third.
_IN_FLIGHT = 3
BUCKET_BYTES = {"cpu": 8 << 20, "cuda": 32 << 20}

GroupRef = DistributedContext  # the name in Communicators that 0.1.0 and 0.2.0 have pickled


def _check_not_replicas(layout: Layout, group: Any) -> None:
    ranks = set(dist.get_process_group_ranks(group))
    for replicas in layout.replica_groups:
        if len(both := ranks & set(dist.get_process_group_ranks(replicas))) > 1:
            raise ValueError(
                f"ranks {sorted(both)} hold DistributedDataParallel replicas of one model. "
                "DDP keeps "
                "them equal, so an exchange among them would do nothing: drop the DDP wrapper, or "
                "pass a group with one rank from each set of replicas"
            )


def describe_rank(group: Any, layout: Layout, settings: dict[str, Any]) -> dict[str, Any]:
    """What a rank tells the others before they plan together."""
    _check_not_replicas(layout, group)
    layers = {}
    for name, span in zip(layout.names, layout.spans, strict=True):
        first = layout.sources[span.source][0]
        shape = list(first.shape) if first.ndim != 1 else [span.size]
        layers[f"layer {span.layer}"] = f"'{name}' ({first.dtype}, {shape})"
    return {
        "settings": {**settings, "device type": layout.device.type, **layers},
        "orders": [{dense_order(tensor) for tensor in source} for source in layout.sources],
        "members": layout.members,
    }


def check_equal(ranks: list[dict[str, Any]]) -> None:
    """Raises if any rank's settings are not those of rank 0."""
    for rank, other in enumerate(ranks):
        for what in ranks[0] | other:
            ours, theirs = ranks[0].get(what, "nothing"), other.get(what, "nothing")
            if ours != theirs:
                raise ValueError(
                    f"ranks disagree on {what}: rank 0 has {ours} and rank {rank} has {theirs}"
                )


def _buckets(part: Part, limit: int, whole_layers: bool) -> Iterator[Part]:
    """Cuts a part into pieces of `limit` values, each with only the sources it uses. With
    `whole_layers`, a piece goes on to the end of its last layer."""

    def bucket(spans: list[Span]) -> Part:
        used = {source: i for i, source in enumerate(dict.fromkeys(s.source for s in spans))}
        moved = [span._replace(source=used[span.source]) for span in spans]
        return replace(part, sources=[part.sources[source] for source in used], spans=moved)

    spans: list[Span] = []
    room = limit
    for span in part.spans:
        done = 0
        while done < span.size:
            size = span.size if whole_layers else min(room, span.size - done)
            spans.append(span._replace(start=span.start + done, size=size))
            done, room = done + size, room - size
            if room <= 0:
                yield bucket(spans)
                spans, room = [], limit
    if spans:
        yield bucket(spans)


class GroupEngine(Engine):
    """Bucket by bucket, each rank shares its weighted sums and adopts their all-reduced total.

    `uniform` leaves NaN and Inf out value by value, which takes a second model of weights. So while
    all values are finite, it runs as `layer` with even weights, unless it is made `by_value`.
    """

    def __init__(
        self,
        group: Any,
        ranks: list[dict[str, Any]],
        layout: Layout,
        weighting: str,
        backend: str,
        round: Tensor,
        extrapolate: bool,
        excluded: Tensor | None,
        by_value: bool = False,
    ) -> None:
        check_equal([rank["settings"] for rank in ranks])
        self._distributed = DistributedContext(group)
        self._totals: Tensor | None = None
        self._even = weighting == "uniform" and not (extrapolate or by_value)
        self._made_from = ranks, layout, weighting, backend
        self._aside = torch.cuda.Stream(layout.device) if layout.device.type == "cuda" else None
        # Sums pair by position, so ranks that differ in a layer's memory order all use row-major.
        orders = zip(*(rank["orders"] for rank in ranks), strict=True)
        mixed = {index for index, each in enumerate(orders) if len(set().union(*each)) > 1}
        counts = [rank["members"] for rank in ranks]
        first, self._most_members = sum(counts[: dist.get_rank(group)]), max(counts)
        shard = MemberShard(range(first, first + layout.members), sum(counts))
        weighting = "layer" if self._even else weighting
        super().__init__(
            layout, weighting, backend, round, extrapolate, excluded, contiguous=mixed, shard=shard
        )

    def _plan(self) -> None:
        super()._plan()
        by_layer, device = self.state.by_layer, self.layout.device
        cuts: list[tuple[Part, torch.dtype, int]] = []
        for part in self._parts:
            real = real_dtype(part.dtype)
            limit = (
                BUCKET_BYTES.get(device.type, 32 << 20) // real.itemsize // (1 if by_layer else 2)
            )
            # A layer's gain needs all of its consensus, before any of it is written.
            for bucket in _buckets(part, limit, whole_layers=self.state.previous is not None):
                length = bucket.size + (len(bucket.spans) if by_layer else bucket.size)
                cuts.append((bucket, real, length * real.itemsize))
        rooms = [
            max(size for *_, size in cuts[i::_IN_FLIGHT]) for i in range(len(cuts[:_IN_FLIGHT]))
        ]
        ring = [torch.empty(room, dtype=torch.uint8, device=device) for room in rooms]
        self.state.workspaces += ring
        self._buckets = [
            (
                Stage(bucket, self.state, self._native, weigh=False),
                ring[i % _IN_FLIGHT][:size].view(real),
            )
            for i, (bucket, real, size) in enumerate(cuts)
        ]

    def _run(self, action: Action, beta: float | None, seed: int) -> None:
        for stage in self._stages if self.state.by_layer else []:
            stage.run(Action.none)
        if self.state.previous:
            self._share_strides(self.state.previous)
        if self._even and action == Action.blend and not self._level_weights():
            return self._by_value.exchange(self.state.stored if beta is None else beta, seed, ())
        if has_alpha := self.state.weighting == "layer" and not self._even:
            self._totals = self.state.merged(0).sum(1, keepdim=True)
            totals_done = dist.all_reduce(
                self._totals, group=self._distributed.group, async_op=True
            )
        flying: deque[tuple[int, Any]] = deque()

        def adopt() -> None:
            index, work = flying.popleft()
            work.wait()
            stage, sums = self._buckets[index]
            # Pieces of one layer restart their index, so each bucket rounds with its own key.
            stage.run(Action.adopt, beta, seed ^ (index << 40), sums=sums)

        for index, (stage, sums) in enumerate(self._buckets if action == Action.blend else []):
            if len(flying) == _IN_FLIGHT:
                adopt()
            stage.run(Action.share, sums=sums)
            flying.append(
                (index, dist.all_reduce(sums, group=self._distributed.group, async_op=True))
            )
        while flying:
            adopt()
        if has_alpha:
            totals_done.wait()
        self.state.round += 1

    def _level_weights(self) -> bool:
        """Says whether all ranks' members are finite, for which the host waits."""
        for table in self.state.tables.values():
            table[0].sign_().mul_(self.state.uniform_weight)
        return not self._add_up((self.state.merged(0) == 0).sum().view(1)).item()

    @cached_property
    def _by_value(self) -> "GroupEngine":
        state = self.state
        return GroupEngine(
            self._distributed.group, *self._made_from, state.round, False, state.excluded, True
        )

    def _add_up(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._distributed.group)
        return tensor

    def _share_strides(self, previous: Previous) -> None:
        """Makes each layer's moves those of all ranks' members.

        A stretch would multiply any difference between the ranks' previous weights, such as the
        rounding of unlike processors leaves. If their checksums differ, this exchange does not
        stretch, which makes them equal again.
        """
        words = [buffer.view(torch.int32) for buffer in previous.buffers.values()]
        checksums = [each.sum(dtype=torch.int32).view(1).double() for each in words]
        for strides in previous.strides.values():
            strides[:, :LARGEST] = self._add_up(strides[:, :LARGEST].contiguous())
            mine = torch.cat(checksums)
            highest = torch.cat([strides[:, LARGEST].double(), mine, -mine])
            dist.all_reduce(highest, dist.ReduceOp.MAX, self._distributed.group)
            strides[:, LARGEST], high, negated_low = highest.split([len(strides), *[len(mine)] * 2])
            strides[:, TOTAL].masked_fill_((high != -negated_low).any(), torch.nan)

    def distance(self, excluded: Tensor | None = None) -> float:
        self.follow_stream()
        return distance(self.layout, self._parts, self._most_members, self._add_up, excluded)

    def alpha(self) -> Tensor | None:
        return (
            None if self._totals is None else (self.state.merged(0) / self._totals).nan_to_num_(0)
        )

    def still_agreed(self, unchanged: bool, settings: dict[str, Any]) -> bool:
        """Whether every rank's plan holds and their settings are equal. All get one answer."""
        digest = hashlib.blake2b(repr(settings).encode(), digest_size=7).digest()
        code = int.from_bytes(digest, "big")
        # On its own stream, the vote does not wait for the training that the GPU has yet to do.
        with torch.cuda.stream(self._aside) if self._aside else nullcontext():
            votes = torch.tensor([code, -code, not unchanged], device=self.layout.device)
            dist.all_reduce(votes, dist.ReduceOp.MAX, self._distributed.group)
            highest, negated_lowest, changed = votes.tolist()
        return not changed and highest == -negated_lowest
