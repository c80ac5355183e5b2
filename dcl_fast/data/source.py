"""The interface of training data, and the base class for data that is fetched by index."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dcl_fast.data.order import BatchRequest, ShuffledOrder
from dcl_fast.data.steps import StepBatches
from dcl_fast.distributed import DistributedContext
from dcl_fast.seeding import derive_seed


@dataclass(frozen=True)
class ShardingConfig:
    """How batches are assigned to members and processes."""

    member_count: int  # over all processes
    distributed: DistributedContext
    shares_batches: bool  # all members get the same batches
    batches_per_step: int
    seed: int
    device: torch.device

    @property
    def local_indices(self) -> range:
        return self.distributed.get_member_indices(self.member_count)

    @property
    def fetched_indices(self) -> Sequence[int]:
        """The members whose batches this process fetches."""
        return range(1) if self.shares_batches else self.local_indices


class ExampleBatch(NamedTuple):
    batch: Any
    scale: float  # the size of a training batch over the size of this one


class BatchSource(ABC):
    sharding: ShardingConfig
    dataset_size: int | None = None
    batch_size: int | None = None
    steps_per_epoch: int | None = None  # None for a stream
    is_resident = False  # batches are gathered on the device
    is_epoch_end = False  # the last `take_steps` reached the end of the epoch

    @abstractmethod
    def seek(self, epoch: int, step: int) -> None:
        """Move to a step of an epoch. A resume restores nothing else."""

    @abstractmethod
    def take_steps(self, max_count: int) -> StepBatches:
        """Consume the next steps: at least one, and none past the end of the epoch."""

    @abstractmethod
    def peek_steps(self, max_count: int) -> StepBatches:
        """Return the next steps without consuming them."""

    @abstractmethod
    def get_example(self, is_full_size: bool = False) -> ExampleBatch:
        """Return a batch for a trial run. Unless `is_full_size`, it may have fewer samples."""

    def get_continuation(self, previous: "BatchSource") -> "BatchSource | None":
        """Return the source that continues the epoch of the `previous` fit, if the data match."""
        sizes = [
            (type(source), source.dataset_size, source.steps_per_epoch, source.batch_size)
            for source in (self, previous)
        ]
        return self if sizes[0] == sizes[1] else None

    def is_exhausted(self, epoch: int) -> bool:
        """Return whether `epoch` would have no data."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release memory and worker processes at the end of a fit."""


class IndexedSource(BatchSource):
    """Samples fetched by index. In an epoch, each member iterates over all of them."""

    steps_per_epoch: int

    def __init__(self, dataset_size: int, order: ShuffledOrder, sharding: ShardingConfig) -> None:
        self.dataset_size, self.batch_size = dataset_size, order.batch_size
        self.order, self.sharding = order, sharding
        self.steps_per_epoch = self._count_epoch_steps()

    def seek(self, epoch: int, step: int) -> None:
        self.order.set_epoch(epoch)
        self.steps_per_epoch, self._step = self._count_epoch_steps(), step
        if step >= self.steps_per_epoch:
            raise ValueError(
                f"the run is at step {step} of an epoch that now has {self.steps_per_epoch}"
            )

    def take_steps(self, max_count: int) -> StepBatches:
        batches = self._read_steps(self._limit_step_count(max_count))
        self._step += batches.step_count
        self.is_epoch_end = self._step == self.steps_per_epoch
        return batches

    @abstractmethod
    def fetch_batches(self, requests: list[BatchRequest]) -> Iterator[Any]:
        """Yield a batch on the device for each request."""

    def list_exclusive_requests(self, member: int, other: int, steps: range) -> list[BatchRequest]:
        """Request the samples that `member` had in `steps` and `other` had not, with new seeds."""
        members = [0, 0] if self.sharding.shares_batches else [member, other]
        pairs = list(self.order.iterate_requests(members, self._get_batch_range(steps)))
        try:
            shared = {index for _, request in pairs for index in request.indices}
            index_lists = [[i for i in request.indices if i not in shared] for request, _ in pairs]
        except TypeError:  # an index names a whole batch, or is not hashable
            index_lists = [request.indices for request, _ in pairs]
        return [
            BatchRequest(derive_seed(request.seed, "again"), indices)
            for (request, _), indices in zip(pairs, index_lists, strict=True)
            if indices != []
        ]

    @abstractmethod
    def _read_steps(self, max_count: int) -> StepBatches: ...

    def _count_epoch_steps(self) -> int:
        return math.ceil(self.order.batch_count / self.sharding.batches_per_step)

    def _limit_step_count(self, max_count: int) -> int:
        """A short last step is returned alone, so that all steps of a result have one shape."""
        order, remaining_count = self.order, self.steps_per_epoch - self._step
        full_size = self.steps_per_epoch * self.sharding.batches_per_step * order.batch_size
        if order.sample_count != full_size:
            remaining_count -= 1
        return max(1, min(max_count, remaining_count))

    def _get_batch_range(self, steps: range) -> range:
        per_step = self.sharding.batches_per_step
        return range(steps.start * per_step, min(steps.stop * per_step, self.order.batch_count))

    def _count_samples(self, step_count: int) -> int:
        """Return the number of samples in the next steps, over the local members."""
        batches = self._get_batch_range(range(self._step, self._step + step_count))
        start, stop = map(self.order.get_sample_offset, (batches.start, batches.stop))
        return (stop - start) * len(self.sharding.local_indices)
