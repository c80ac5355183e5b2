"""Training data in tensors, held once for all members."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch

from dcl_fast.data.batches import copy_batch
from dcl_fast.data.order import BatchRequest, ShuffledOrder
from dcl_fast.data.source import ExampleBatch, IndexedSource, ShardingConfig
from dcl_fast.data.steps import KeyedBatches, LoadedBatches, StepBatches
from dcl_fast.data.tensor_data import INDEX_BITS, TensorData
from dcl_fast.devices import get_free_bytes

_MAX_KEY_COUNT = 1 << 22  # in the steps taken at once, unless one step has more
_EXAMPLE_SIZE = 3


def fits_on_device(data: TensorData, device: torch.device) -> bool:
    """Return whether moving `data` takes at most a quarter of the free memory of `device`."""
    byte_count = sum(tensor.nbytes for tensor in data.tensors if tensor.device != device)
    return byte_count <= get_free_bytes(device) // 4


class TensorSource(IndexedSource):
    """Moves the data to the device if it fits, and otherwise copies each batch there."""

    def __init__(self, data: TensorData, order: ShuffledOrder, sharding: ShardingConfig) -> None:
        super().__init__(len(data), order, sharding)
        self.is_resident = fits_on_device(data, sharding.device)
        self._data = data.to(sharding.device) if self.is_resident else data

    def peek_steps(self, max_count: int) -> StepBatches:
        return self._read_steps(self._limit_step_count(max_count))

    def get_example(self, is_full_size: bool = False) -> ExampleBatch:
        batch_size = self.order.get_sample_offset(1)
        count = min(batch_size if is_full_size else _EXAMPLE_SIZE, batch_size, len(self._data))
        (batch,) = self.fetch_batches([BatchRequest(0, list(range(count)))])
        return ExampleBatch(batch, batch_size / count)

    def fetch_batches(self, requests: list[BatchRequest]) -> Iterator[Any]:
        for seed, indices in requests:
            generator = torch.Generator().manual_seed(seed)
            random_bits = torch.randint(1 << 31, (len(indices),), generator=generator)
            keys = (random_bits << INDEX_BITS | torch.tensor(indices)).to(self._data.device)
            yield copy_batch(self._data.get_batch(keys), self.sharding.device)

    def close(self) -> None:
        del self._data

    def _read_steps(self, max_count: int) -> StepBatches:
        sharding, order = self.sharding, self.order
        member_count = len(sharding.local_indices)
        step_count = max(1, min(max_count, _MAX_KEY_COUNT // self._count_samples(1)))
        batches = self._get_batch_range(range(self._step, self._step + step_count))
        keys = order.get_keys(sharding.fetched_indices, batches, self._data.device)
        keys = keys.unflatten(1, (step_count, -1)).transpose(0, 1).expand(-1, member_count, -1)
        first_step = batches[: sharding.batches_per_step]
        offsets = map(order.get_sample_offset, range(first_step.start, first_step.stop + 1))
        batch_sizes = [stop - start for start, stop in pairwise(offsets)]
        counts = step_count, member_count, self._count_samples(step_count)
        keyed = KeyedBatches(*counts, keys, batch_sizes, self._data)
        if self.is_resident:
            return keyed
        return LoadedBatches(*counts, map(keyed.load, keyed.iterate_handles()), sharding.device)
