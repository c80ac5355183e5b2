"""Data that can only be read in order. Its batches go to the members round-robin."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader

from dcl_fast.data.batches import copy_batch, count_bytes, count_samples, normalize_batch
from dcl_fast.data.order import seed_loader_epoch
from dcl_fast.data.source import BatchSource, ExampleBatch, ShardingConfig
from dcl_fast.data.steps import LoadedBatches, StepBatches
from dcl_fast.seeding import derive_seed, seed_host_generators

_MAX_BUFFER_BYTES = 64 << 20  # unless one step has more
_SAMPLE_BATCH_COUNT = 32  # up to twice as many are kept, if they fit in _MAX_BUFFER_BYTES

_Step = list[list[Any]]  # the batches of each local member


class StreamSource(BatchSource):
    """Every process reads the whole stream, and keeps the batches of its members."""

    def __init__(self, loader: DataLoader[Any], sharding: ShardingConfig) -> None:
        self.loader, self.sharding, self.batch_size = loader, sharding, loader.batch_size
        self.keeps_sample = False  # for `iterate_sample`
        self._position: tuple[int, int] | None = None  # the epoch and step of the buffer's start
        self._buffer: deque[_Step] = deque()
        self._max_step_bytes = 0
        self._sample: dict[int, Any] = {}  # a batch for every `_sample_stride`-th step
        self._sample_stride = 1

    def seek(self, epoch: int, step: int) -> None:
        if self._open(epoch, step):
            return
        if step == 0:
            raise ValueError("the stream gave no batches")
        raise ValueError(
            f"the stream ended before step {step + 1} of the epoch, where this run resumes"
        )

    def take_steps(self, max_count: int) -> StepBatches:
        assert self._position is not None
        max_count = max(1, min(max_count, _MAX_BUFFER_BYTES // max(1, self._max_step_bytes)))
        self.is_epoch_end = not self._fill_buffer(max_count + 1)
        steps = [self._buffer.popleft() for _ in range(min(max_count, len(self._buffer)))]
        progress = self.sharding.distributed.all_gather(lambda: (len(steps), self.is_epoch_end))
        if len(set(progress)) > 1:
            raise ValueError("the processes' streams differ; give each of them the whole stream")
        epoch, first_step = self._position
        self._update_sample(steps, first_step)
        self._position = epoch, first_step + len(steps)
        return self._create_batches(steps)

    def peek_steps(self, max_count: int) -> StepBatches:
        self._fill_buffer(max_count)
        return self._create_batches(list(islice(self._buffer, max_count)))

    def get_example(self, is_full_size: bool = False) -> ExampleBatch:
        return ExampleBatch(copy_batch(self._first_batch, self.sharding.device), 1)

    def get_continuation(self, previous: BatchSource) -> BatchSource | None:
        """A stream may not be able to restart, so the `previous` iterator continues."""
        if not isinstance(previous, StreamSource) or previous.batch_size != self.batch_size:
            return None
        return previous if previous.loader.dataset is self.loader.dataset else None

    def is_exhausted(self, epoch: int) -> bool:
        return not self._open(epoch, 0)

    def iterate_sample(self) -> Iterator[Any]:
        """Yield batches from all over this epoch. Early in it, upcoming batches are included."""
        batches = list(self._sample.values())
        missing_count = self._limit_sample_size(_SAMPLE_BATCH_COUNT) - len(batches)
        if not self.is_epoch_end and missing_count > 0:
            step_count = math.ceil(missing_count / len(self.sharding.local_indices))
            self._fill_buffer(step_count)
            for step in islice(self._buffer, step_count):
                batches += [member_batches[0] for member_batches in step if member_batches]
        return (copy_batch(batch, self.sharding.device) for batch in batches)

    def _iterate_steps(self, epoch: int) -> Iterator[_Step]:
        sharding = self.sharding
        stride = 1 if sharding.shares_batches else sharding.member_count
        step_size = stride * sharding.batches_per_step
        with seed_loader_epoch(self.loader, derive_seed(sharding.seed, "stream", epoch), epoch):
            loader_iterator = iter(self.loader)
            batches = list(islice(loader_iterator, step_size))
        if 0 < len(batches) < stride:
            raise ValueError(
                f"the stream has {len(batches)} batches, too few for {stride} members; lower "
                "the batch size or the number of members, or pass shared_batches=True"
            )
        if batches:
            self._first_batch = normalize_batch(batches[0])
        for step in count():
            if not batches:
                return
            self._max_step_bytes = max(self._max_step_bytes, len(batches) * count_bytes(batches[0]))
            yield [
                [normalize_batch(batch) for batch in batches[member % stride :: stride]]
                for member in sharding.local_indices
            ]
            seed_host_generators(derive_seed(sharding.seed, "stream", epoch, step))
            batches = list(islice(loader_iterator, step_size))

    def _fill_buffer(self, step_count: int) -> bool:
        """Return whether the buffer then has `step_count` steps."""
        position, self._position = self._position, None  # an interrupted read cannot continue
        self._buffer.extend(islice(self._steps, max(0, step_count - len(self._buffer))))
        self._position = position
        return len(self._buffer) >= step_count

    def _open(self, epoch: int, step: int) -> bool:
        """Return whether the stream has data at that position."""
        if self._position != (epoch, step):
            self._position, self._steps = None, self._iterate_steps(epoch)
            self._buffer.clear()
            self._update_sample(islice(self._steps, step), 0)
            self._position = epoch, step
        return self._fill_buffer(1)

    def _update_sample(self, steps: Iterable[_Step], first_step: int) -> None:
        """Keep evenly spaced batches of the epoch so far, however it was split into rounds."""
        for index, step in enumerate(steps, first_step):
            if index == 0:
                self._sample, self._sample_stride = {}, 1
            if not self.keeps_sample or not any(step) or index % self._sample_stride:
                continue
            # From a random member, because a stream may alternate between its sources.
            batches = [batch for member_batches in step for batch in member_batches]
            self._sample[index] = batches[derive_seed("sample", index) % len(batches)]
            if len(self._sample) > self._limit_sample_size(2 * _SAMPLE_BATCH_COUNT):
                stride = self._sample_stride = 2 * self._sample_stride
                self._sample = {i: batch for i, batch in self._sample.items() if i % stride == 0}

    def _limit_sample_size(self, batch_count: int) -> int:
        batch_bytes = max(1, count_bytes(self._first_batch))
        return max(2, min(batch_count, _MAX_BUFFER_BYTES // batch_bytes))

    def _create_batches(self, steps: list[_Step]) -> LoadedBatches:
        batch_lists = [member_batches for step in steps for member_batches in step]
        sample_count = sum(count_samples(batch) for batches in batch_lists for batch in batches)
        counts = len(steps), len(self.sharding.local_indices), sample_count
        return LoadedBatches(*counts, batch_lists, self.sharding.device)
