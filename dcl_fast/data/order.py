"""Sample orders. Each depends only on the seed, the epoch and the member's index."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from dcl_fast.data.tensor_data import INDEX_BITS, INDEX_MASK
from dcl_fast.seeding import derive_seed, fork_generators, hash_int64, seed_host_generators

_CPU = torch.device("cpu")
# Keys computed at once. On a CPU they fit in the cache; on other devices more save launches.
_CPU_WINDOW_SIZE, _DEVICE_WINDOW_SIZE = 1 << 16, 1 << 22
_MAX_STORED_INDICES = 1 << 20  # from a sampler, unless one epoch has more


class BatchRequest(NamedTuple):
    seed: int  # for the dataset's random transforms
    indices: Any


def count_batches(sample_count: int, batch_size: int) -> int:
    """The last batch is short. A single remaining sample joins the batch before it instead,
    because BatchNorm cannot train on one sample."""
    full_count, remainder = divmod(sample_count, batch_size)
    return max(1, full_count + 1 if remainder > 1 else full_count)


def list_batch_sizes(sample_count: int, batch_size: int) -> list[int]:
    full_count = count_batches(sample_count, batch_size) - 1
    return [batch_size] * full_count + [sample_count - full_count * batch_size]


@contextmanager
def seed_loader_epoch(loader: Any, seed: int, epoch: int) -> Iterator[None]:
    """Call `set_epoch` on the parts of a DataLoader, and seed their generators for the block."""
    batch_sampler = loader.batch_sampler
    inner_sampler: Any = getattr(batch_sampler, "sampler", None)
    saved_states = {}
    for part in (loader, loader.dataset, loader.sampler, batch_sampler, inner_sampler):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            saved_states[generator] = generator.get_state(), generator.initial_seed()
    with fork_generators(_CPU):
        seed_host_generators(seed)
        for generator, (_, initial_seed) in saved_states.items():
            generator.manual_seed(derive_seed(seed, initial_seed))
        try:
            yield
        finally:
            for generator, (state, _) in saved_states.items():
                generator.set_state(state)


def _find_coprime_stride(size: int) -> int:
    """Return a stride near the golden section of `size`, which visits every index evenly."""
    return next(stride for stride in count(round(0.382 * size)) if math.gcd(stride, size) == 1)


def _create_keys(indices: Tensor, seeds: Tensor, positions: range) -> Tensor:
    offsets = torch.arange(positions.start, positions.stop, device=seeds.device)
    return hash_int64(seeds + offsets) & (INDEX_MASK >> 1) << INDEX_BITS | indices


class ShuffledOrder:
    """A permutation for each member. Any part of it is computed on demand, so none is stored."""

    def __init__(
        self, dataset_size: int, batch_size: int, seed: int, batch_count: int | None = None
    ) -> None:
        self.dataset_size, self.batch_size, self.seed = dataset_size, batch_size, seed
        if batch_count is None:
            self.batch_count = count_batches(dataset_size, batch_size)
            self.sample_count = dataset_size
        else:
            self.batch_count = batch_count
            self.sample_count = min(dataset_size, batch_count * batch_size)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        # The members, the first position and the keys that were last computed.
        self._window: tuple[Sequence[int] | None, int, Tensor] = None, 0, torch.empty(0, 0)

    def get_sample_offset(self, batch_index: int) -> int:
        """Return the number of samples before a batch."""
        if batch_index < self.batch_count:
            return batch_index * self.batch_size
        return self.sample_count

    def get_keys(self, members: Sequence[int], batches: range, device: torch.device) -> Tensor:
        """Return [members, samples] keys for consecutive batches."""
        start, stop = self.get_sample_offset(batches.start), self.get_sample_offset(batches.stop)
        window_members, offset, keys = self._window
        if window_members != members or not offset <= start <= stop <= offset + keys.shape[1]:
            offset, end = start, max(stop, start + self._get_window_length(len(members), device))
            keys = self._compute_keys(members, range(offset, min(end, self.sample_count)), device)
            self._window = members, offset, keys
        return keys[:, start - offset : stop - offset]

    def iterate_requests(
        self, members: Sequence[int], batches: range
    ) -> Iterator[list[BatchRequest]]:
        """Yield, for each batch, a request for each member."""
        for batch_index in batches:
            keys = self.get_keys(members, range(batch_index, batch_index + 1), _CPU)
            rows = zip(keys[:, :4].tolist(), (keys & INDEX_MASK).tolist(), strict=True)
            yield [BatchRequest(derive_seed(*first_keys), indices) for first_keys, indices in rows]

    def _get_window_length(self, member_count: int, device: torch.device) -> int:
        return (_CPU_WINDOW_SIZE if device.type == "cpu" else _DEVICE_WINDOW_SIZE) // member_count

    def _compute_seeds(self, members: Sequence[int], device: torch.device) -> Tensor:
        column = torch.tensor(members).to(device, non_blocking=True)[:, None]
        return hash_int64(column ^ derive_seed(self.seed, "order", self.epoch))

    def _compute_keys(
        self, members: Sequence[int], positions: range, device: torch.device
    ) -> Tensor:
        size, stride = self.dataset_size, _find_coprime_stride(self.dataset_size)
        seeds = round_key = self._compute_seeds(members, device)
        indices = torch.arange(positions.start, positions.stop, device=device)
        bit_count = size.bit_length() - 1
        mask = (1 << bit_count) - 1
        # Each round is a bijection on range(size): an affine map of the whole range, and then a
        # hash of the indices up to `mask`.
        for round_index in range(4):
            round_key = hash_int64(round_key + 1)
            if round_index % 2:
                indices = size - 1 - indices
            else:
                indices = (indices * stride + (round_key >> 32 & INDEX_MASK)).remainder_(size)
            hashed = (indices ^ round_key).mul_(round_key >> 20 | 1).bitwise_and_(mask)
            hashed.bitwise_xor_(hashed >> max(1, bit_count // 2))
            indices = torch.where(indices <= mask, hashed, indices)
        return _create_keys(indices, seeds, positions)


class RandpermOrder(ShuffledOrder):
    """A stored `torch.randperm` for each member, for a checkpoint whose `sample_order` says so."""

    @classmethod
    def from_order(cls, order: ShuffledOrder) -> "RandpermOrder":
        result = cls(order.dataset_size, order.batch_size, order.seed)
        result.batch_count, result.sample_count = order.batch_count, order.sample_count
        return result

    def _get_window_length(self, member_count: int, device: torch.device) -> int:
        return self.dataset_size

    def _compute_keys(
        self, members: Sequence[int], positions: range, device: torch.device
    ) -> Tensor:
        def shuffle_keys(member: int) -> Tensor:
            seed, size = derive_seed(self.seed, "order", member, self.epoch), self.dataset_size
            generator = torch.Generator().manual_seed(seed)
            indices = torch.randperm(size, generator=generator, device=_CPU)
            random_bits = torch.randint(1 << 31, (size,), generator=generator, device=_CPU)
            return indices | random_bits << INDEX_BITS

        keys = torch.stack([shuffle_keys(member) for member in members])
        return keys[:, positions.start : positions.stop].to(device)


class SamplerOrder(ShuffledOrder):
    """The batches of a DataLoader's sampler.

    Each member iterates over the sampler once, until `_MAX_STORED_INDICES` is reached; further
    members reuse those lists. Each starts at another batch, and a short last batch stays last.
    """

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        batch_size = loader.batch_size or max(1, len(loader.dataset) // len(loader))  # type: ignore[arg-type]
        super().__init__(len(loader) * batch_size, batch_size, seed, len(loader))
        self._loader = loader
        self._list_count = max(1, _MAX_STORED_INDICES // self.dataset_size)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self._batch_lists: dict[int, list[Any]] = {}
        if not (batches := self._list_batches(0)):
            raise ValueError("the DataLoader's sampler gave no batches")
        sizes = [len(batch) if isinstance(batch, list) else 1 for batch in batches]
        self.batch_count, self.sample_count = len(batches), sum(sizes)
        self._rotated_count = max(1, len(sizes) - 1 if sizes[-1] < sizes[0] else len(sizes))
        self._stride = _find_coprime_stride(self._rotated_count)

    def iterate_requests(
        self, members: Sequence[int], batches: range
    ) -> Iterator[list[BatchRequest]]:
        for batch_index in batches:
            yield [
                BatchRequest(
                    derive_seed(self.seed, "batch", self.epoch, member, batch_index),
                    self._get_indices(member, batch_index),
                )
                for member in members
            ]

    def _list_batches(self, member: int) -> list[Any]:
        if (list_index := member % self._list_count) not in self._batch_lists:
            loader = self._loader
            sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
            seed = derive_seed(self.seed, "sampler", self.epoch, list_index)
            with seed_loader_epoch(loader, seed, self.epoch):
                batches = list(sampler)
            # All members take equally many steps, even if the sampler varies its batch count.
            is_usable = list_index == 0 or len(batches) == self.batch_count
            self._batch_lists[list_index] = batches if is_usable else self._batch_lists[0]
        return self._batch_lists[list_index]

    def _get_indices(self, member: int, batch_index: int) -> Any:
        if batch_index < self._rotated_count:
            batch_index = (batch_index + member * self._stride) % self._rotated_count
        return self._list_batches(member)[batch_index]

    def _compute_keys(
        self, members: Sequence[int], positions: range, device: torch.device
    ) -> Tensor:
        """This requires integer indices, in batches of one size."""
        size = self.batch_size
        batches = range(positions.start // size, math.ceil(positions.stop / size))
        rows = [
            list(chain.from_iterable(self._get_indices(member, index) for index in batches))
            for member in members
        ]
        indices = torch.tensor(rows)[:, : len(positions)].to(device, non_blocking=True)
        return _create_keys(indices, self._compute_seeds(members, device), positions)
