"""The plain mean of members' tensors, over all processes, without those that have diverged."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.memory import unusable
from dcl_fast.torch_internals import foreach_norm

Tensors = Mapping[str, Tensor]
_STACKED = 1 << 22  # values at once, unless one tensor has more


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.layout is torch.strided and not tensor.is_quantized


def _is_real(tensor: Tensor) -> bool:
    return _is_dense(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def _describe(member: Tensors, buffers: Collection[str]) -> dict[str, tuple[str, float]]:
    """Each tensor's kind, and 0 if it is sound, Inf if it may have diverged, or NaN if it has."""
    for name, tensor in member.items():
        if (tensor.requires_grad or tensor.is_meta) and (reason := unusable(tensor)):
            raise TypeError(f"'{name}' {reason}")
    watched = {
        name: tensor
        for name, tensor in member.items()
        if _is_real(tensor) and tensor.numel() and (name not in buffers or "running_" in name)
    }
    found = foreach_norm(list(watched.values()), math.inf) if watched else []
    peaks = torch.stack([peak.to(found[0].device) for peak in found]).tolist() if found else []
    faults = {
        name: math.nan if tensor.requires_grad or "running_" in name else peak
        for (name, tensor), peak in zip(watched.items(), peaks, strict=True)
        if not math.isfinite(peak)
    }
    return {n: (f"{t.dtype} {list(t.shape)}", faults.get(n, 0.0)) for n, t in member.items()}


class Mean:
    """`buffers` names the tensors that may differ in shape, or be missing from some members.
    `excluded` flags local members to leave out, although they may be finite."""

    def __init__(
        self,
        members: Sequence[Tensors],
        buffers: Collection[str],
        group: Any,
        excluded: Sequence[bool] = (),
    ) -> None:
        device = next((tensor.device for tensor in members[0].values()), None)
        self.ranks = DistributedContext(group, device)
        found = self.ranks.all_gather(lambda: ([_describe(m, buffers) for m in members], buffers))
        ranks, buffers = [own for own, _ in found], {name for _, own in found for name in own}
        every = [member for rank in ranks for member in rank]
        self.names = []  # of the tensors that all members have alike
        for name in dict.fromkeys(name for member in every for name in member):
            kinds = [member.get(name, ["missing"])[0] for member in every]
            odd = next((i for i, kind in enumerate(kinds) if kind != kinds[0]), None)
            if odd is not None and name not in buffers:
                raise ValueError(
                    f"'{name}' is {kinds[0]} in member 0 but {kinds[odd]} in member {odd}"
                )
            if odd is None and _is_dense(members[0][name]):
                self.names.append(name)
        # Inf in a frozen tensor of every member is there on purpose, as in an attention mask.
        masks = {n for n in self.names if all(member[n][1] == math.inf for member in every)}
        alive = [[not any(m[n][1] for n in self.names if n not in masks) for m in r] for r in ranks]
        for flags, exclusions in zip(alive, self.ranks.all_gather(lambda: excluded), strict=True):
            for index in compress(range(len(flags)), exclusions):
                flags[index] = False
        self.count, self._group = sum(map(sum, alive)), group
        if not self.count:
            raise FloatingPointError("every member has reached NaN or Inf, so there is no average")
        mine = alive[0 if group is None else dist.get_rank(group)]
        self._alive = [member for member, sound in zip(members, mine, strict=True) if sound]
        self._source = next(rank for rank, flags in enumerate(alive) if any(flags))
        self.first = mine.index(True) if self._alive else 0  # in this process
        self._like = members[self.first]

    def first_of(self, name: str) -> Tensor:
        """A copy from the first member that has not diverged."""
        tensor = self._like[name].detach().clone(memory_format=torch.contiguous_format)
        if self._group is not None:
            dist.broadcast(
                tensor.view(-1).view(torch.uint8), group=self._group, group_src=self._source
            )
        return tensor

    def of(self, name: str) -> tuple[Tensor, Tensor]:
        """The mean, and whether the members differ. Counters, and masks that hold Inf, have no
        mean and are the first member's."""
        first = self.first_of(name)
        if not _is_real(first):
            return first, first.new_zeros((), dtype=torch.bool)
        # Differences from one member, so that equal values stay exactly as they are.
        origin = (
            first.to(torch.complex64 if first.is_complex() else torch.float32)
            if first.itemsize < 4
            else first
        )
        sums = origin.new_zeros(first.numel() + 1)
        total, step = sums[:-1].view(first.shape), max(1, _STACKED // max(1, first.numel()))
        for start in range(0, len(self._alive), step):
            rows = torch.stack([m[name].to(origin) for m in self._alive[start : start + step]])
            differs = rows != origin
            total += torch.where(differs, rows - origin, 0).sum(0)
            sums[-1] += differs.any()
        if self._group is not None:
            dist.all_reduce(sums, group=self._group)
        mean = torch.where(total.isfinite().all(), origin + total / self.count, origin)
        return mean.to(first.dtype), sums[-1] != 0
