"""The processes of a run, and the members that each one holds."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class MemberShard(NamedTuple):
    local_indices: range  # of this process's members
    member_count: int  # over all processes


class DistributedContext:
    """Collectives on a torch.distributed group. With no group there is one process.

    The group is held weakly, so that destroy_process_group() stops its threads: one that is still
    running when Python exits can abort the process.
    """

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        self._group_reference = None if group is None else weakref.ref(group)
        self.device = device  # of this process's members, once that is known
        self.rank = 0 if group is None else dist.get_rank(group)
        self.world_size = 1 if group is None else dist.get_world_size(group)

    @property
    def group(self) -> Any:
        if self._group_reference is None:
            return None
        if (group := self._group_reference()) is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def get_member_indices(self, member_count: int, rank: int | None = None) -> range:
        """Return the indices of the members that `rank` holds; by default, this process's."""
        rank = self.rank if rank is None else rank
        start, stop = (member_count * index // self.world_size for index in (rank, rank + 1))
        return range(start, stop)

    def all_gather(self, compute: Callable[[], T]) -> list[T]:
        """Return `compute()` of every rank. If it raises on one, all raise, so that none hangs."""
        if (group := self.group) is None:
            return [compute()]
        result, failure = None, None
        try:
            result = compute()
        except Exception as error:
            failure = error
        reports: list[Any] = [None] * self.world_size
        message = failure and f"{type(failure).__name__}: {failure}"
        with self._select_device():
            dist.all_gather_object(reports, (result, message), group)
        if failure:
            raise failure
        for rank, (_, rank_message) in enumerate(reports):
            if rank_message:
                raise ValueError(f"rank {rank} failed with {rank_message}")
        return [rank_result for rank_result, _ in reports]

    def run_on_all(self, compute: Callable[[], T]) -> T:
        """Return this rank's `compute()`, which is not sent. If it raises on one, all raise."""
        results: list[T] = []
        self.all_gather(lambda: results.append(compute()))
        return results[0]

    def run_on_main(self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 only, and return its result on every rank."""
        return cast(T, self.all_gather(lambda: compute() if self.rank == 0 else None)[0])

    def concatenate(self, values: list[T]) -> list[T]:
        """Join the ranks' lists. For lists by local member, the result covers all members."""
        return list(chain.from_iterable(self.all_gather(lambda: values)))

    def gather_to_main(self, values: list[T]) -> list[T]:
        """Like `concatenate`, but ranks other than 0 get an empty list."""
        counts = self.all_gather(lambda: len(values))
        if self.rank != 0:
            self._send(values, 0)
            return []
        received = (self._receive(counts[rank], rank) for rank in range(1, self.world_size))
        return [*values, *chain.from_iterable(received)]

    def scatter_from_main(self, values: list[T]) -> list[T]:
        """Split rank 0's list by member among the ranks, and return this rank's part."""
        member_count = self.run_on_main(lambda: len(values))
        local_count = len(self.get_member_indices(member_count))
        if self.rank != 0:
            return self._receive(local_count, 0)
        for rank in range(1, self.world_size):
            indices = self.get_member_indices(member_count, rank)
            self._send([values[index] for index in indices], rank)
        return values[:local_count]

    def all_reduce(self, tensor: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        """Return `tensor` reduced over the ranks, in place if it is contiguous, as NCCL needs."""
        if (group := self.group) is not None:
            tensor = tensor.contiguous()
            dist.all_reduce(tensor, operation, group=group)
        return tensor

    def _select_device(self) -> AbstractContextManager[Any]:
        """NCCL sends objects from the current GPU, which is GPU 0 on every rank unless set."""
        return torch.cuda.device(self.device if self.device and self.device.type == "cuda" else -1)

    def _send(self, values: list[Any], rank: int) -> None:
        """Send one value at a time, because NCCL stages each in GPU memory."""
        with self._select_device():
            for value in values:
                dist.send_object_list([value], group=self.group, group_dst=rank)

    def _receive(self, count: int, rank: int) -> list[Any]:
        buffers = [[None] for _ in range(count)]
        with self._select_device():
            for buffer in buffers:
                dist.recv_object_list(buffer, group=self.group, group_src=rank)
        return [buffer[0] for buffer in buffers]
