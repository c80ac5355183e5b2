"""A map-style dataset, read through one DataLoader for all members."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from dcl_fast.data.batches import copy_batch, normalize_batch
from dcl_fast.data.order import BatchRequest, ShuffledOrder
from dcl_fast.data.source import ExampleBatch, IndexedSource, ShardingConfig
from dcl_fast.data.steps import LoadedBatches, StepBatches
from dcl_fast.seeding import derive_seed, fork_generators, seed_host_generators

_COPIED_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
)


@dataclass
class _RequestDataset(Dataset[Any]):
    """Fetches and collates a request under its seed, so that any worker makes the same batch."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    has_batch_sampler: bool

    def __getitem__(self, request: BatchRequest) -> Any:
        with fork_generators(torch.device("cpu")):
            seed_host_generators(request.seed)
            try:
                return normalize_batch(self.collate_fn(self._fetch_samples(request.indices)))
            except StopIteration as error:  # a DataLoader would treat it as the end of the data
                raise ValueError("the dataset or its collate_fn raised StopIteration") from error

    def _fetch_samples(self, indices: Any) -> Any:
        if not self.has_batch_sampler:
            return self.dataset[indices]
        get_items = getattr(self.dataset, "__getitems__", None)
        return get_items(indices) if get_items else [self.dataset[index] for index in indices]


def _initialize_worker(worker_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    """Make `get_worker_info().dataset` the user's dataset, as under a plain DataLoader."""
    worker_info: Any = get_worker_info()
    object.__setattr__(worker_info, "dataset", worker_info.dataset.dataset)
    if worker_init_fn:
        worker_init_fn(worker_id)


def _return_unchanged(batch: Any) -> Any:
    return batch


class _RequestSampler:
    """A sampler whose requests can be replaced, for workers that persist between epochs."""

    requests: Iterable[BatchRequest] = ()

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self.requests)


def create_request_loader(
    requests: Iterable[BatchRequest],
    template: DataLoader[Any],
    seed: int,
    persistent_workers: bool = False,
) -> DataLoader[Any]:
    """Return a loader of `requests`, with the dataset, collation and workers of `template`."""
    return DataLoader(
        _RequestDataset(template.dataset, template.collate_fn, template.batch_sampler is not None),
        batch_size=None,
        sampler=requests,
        collate_fn=_return_unchanged,
        worker_init_fn=partial(_initialize_worker, template.worker_init_fn),
        generator=torch.Generator().manual_seed(seed),
        persistent_workers=persistent_workers,
        **{name: getattr(template, name) for name in _COPIED_OPTIONS},
    )


class LoaderSource(IndexedSource):
    def __init__(
        self, loader: DataLoader[Any], order: ShuffledOrder, sharding: ShardingConfig
    ) -> None:
        super().__init__(len(loader.dataset), order, sharding)  # type: ignore[arg-type]
        self._template, self._sampler = loader, _RequestSampler()
        self._loader = create_request_loader(
            self._sampler, loader, sharding.seed, loader.persistent_workers
        )
        # A list of batches for each remaining step and member; those in the buffer come first.
        self._batch_lists: Iterator[list[Any]] = iter(())
        self._buffer: deque[list[Any]] = deque()

    def seek(self, epoch: int, step: int) -> None:
        super().seek(epoch, step)
        sharding = self.sharding
        self._sampler.requests = (
            request
            for batches in self._iterate_batch_ranges(step)
            for member_requests in zip(
                *self.order.iterate_requests(sharding.fetched_indices, batches), strict=True
            )
            for request in member_requests
        )
        worker_seed = derive_seed(sharding.seed, "workers", epoch, sharding.distributed.rank)
        self._loader.generator.manual_seed(worker_seed)
        self._batch_lists = self._iterate_batch_lists(step)
        self._buffer.clear()

    def peek_steps(self, max_count: int) -> StepBatches:
        step_count = self._limit_step_count(max_count)
        member_count = len(self.sharding.local_indices)
        batch_lists = self._peek_batch_lists(step_count * member_count)
        return LoadedBatches(step_count, member_count, 0, batch_lists, self.sharding.device)

    def get_example(self, is_full_size: bool = False) -> ExampleBatch:
        return ExampleBatch(copy_batch(self._peek_batch_lists(1)[0][0], self.sharding.device), 1)

    def fetch_batches(self, requests: list[BatchRequest]) -> Iterator[Any]:
        loader = create_request_loader(requests, self._template, self.sharding.seed)
        return (copy_batch(batch, self.sharding.device) for batch in loader)

    def close(self) -> None:
        self._buffer.clear()
        del self._batch_lists, self._loader, self._sampler

    def _iterate_batch_ranges(self, first_step: int) -> Iterator[range]:
        for step in range(first_step, self.steps_per_epoch):
            yield self._get_batch_range(range(step, step + 1))

    def _iterate_batch_lists(self, first_step: int) -> Iterator[list[Any]]:
        sharding, loader_iterator = self.sharding, iter(self._loader)
        repeat_count = len(sharding.local_indices) if sharding.shares_batches else 1
        for batches in self._iterate_batch_ranges(first_step):
            for _ in sharding.fetched_indices:
                yield from repeat(list(islice(loader_iterator, len(batches))), repeat_count)

    def _peek_batch_lists(self, count: int) -> list[list[Any]]:
        self._buffer.extend(islice(self._batch_lists, max(0, count - len(self._buffer))))
        return list(islice(self._buffer, count))

    def _read_steps(self, max_count: int) -> StepBatches:
        member_count, buffer = len(self.sharding.local_indices), self._buffer
        remaining = chain((buffer.popleft() for _ in range(len(buffer))), self._batch_lists)
        batch_lists = islice(remaining, max_count * member_count)
        counts = max_count, member_count, self._count_samples(max_count)
        return LoadedBatches(*counts, batch_lists, self.sharding.device)
