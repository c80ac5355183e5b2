"""Creates a batch source for training, or batches for evaluation, from what users pass as data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, default_collate

from dcl_fast.data.batches import copy_batch, normalize_batch
from dcl_fast.data.loader import LoaderSource, create_request_loader
from dcl_fast.data.order import (
    BatchRequest,
    SamplerOrder,
    ShuffledOrder,
    count_batches,
    list_batch_sizes,
)
from dcl_fast.data.resident import TensorSource, fits_on_device
from dcl_fast.data.source import BatchSource, ShardingConfig
from dcl_fast.data.stream import StreamSource
from dcl_fast.data.tensor_data import INDEX_MASK, TensorData
from dcl_fast.seeding import derive_seed

BatchFactory = Callable[[], Iterator[Any]]  # each call iterates once over batches on the device
_MAX_SAMPLER_LENGTH = 1 << 26  # a DataLoader with more indices in an epoch is read as a stream


@dataclass(frozen=True)
class LoaderConfig:
    """How to batch data that is not a DataLoader."""

    batch_size: int
    device: torch.device
    worker_count: int = 0
    collate_fn: Callable[[list[Any]], Any] | None = None

    def override_from(self, data: Any) -> "LoaderConfig":
        """Return the settings of `data` if it is a DataLoader, and otherwise these."""
        if not isinstance(data, DataLoader):
            return self
        is_custom = data.batch_sampler is not None and data.collate_fn is not default_collate
        collate_fn = data.collate_fn if is_custom else None
        batch_size = data.batch_size or self.batch_size
        return LoaderConfig(batch_size, self.device, data.num_workers, collate_fn)

    def create_loader(self, data: Any, batch_size: int) -> DataLoader[Any]:
        if isinstance(data, DataLoader):
            return data
        return DataLoader(
            data,
            batch_size,
            num_workers=self.worker_count,
            collate_fn=self.collate_fn,
            pin_memory=self.device.type == "cuda" and self.worker_count > 0,
        )


def check_data(data: Any, name: str) -> None:
    """Raise unless `data`, the argument called `name`, is a supported type with a valid length."""
    if isinstance(data, DataLoader | IterableDataset):
        return
    if isinstance(data, Tensor) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise TypeError(
            f"{name} must be a Dataset, an IterableDataset or a DataLoader, got a "
            f"{type(data).__name__}"
        )
    if isinstance(data, tuple) and all(isinstance(part, Tensor | np.ndarray) for part in data):
        raise TypeError(f"{name} is a tuple of arrays; pass a TensorDataset of them")
    if not 0 < len(data) <= INDEX_MASK:
        raise ValueError(f"{name} has {len(data)} samples; it needs from 1 to {INDEX_MASK}")


def create_batch_source(
    data: Any, config: LoaderConfig, sharding: ShardingConfig, name: str = "train_data"
) -> BatchSource:
    check_data(data, name)
    config = config.override_from(data)
    loader = config.create_loader(data, config.batch_size)
    if not is_indexed_loader(loader):
        return StreamSource(loader, sharding)
    dataset_size = len(loader.dataset)  # type: ignore[arg-type]
    if loader is not data:
        order = ShuffledOrder(dataset_size, config.batch_size, sharding.seed)
    elif len(loader) == 0:
        raise ValueError(f"{name} has no batches; see its drop_last and batch_size")
    elif loader.batch_size and _is_plain_shuffle(loader.sampler, dataset_size):
        loader_seed = loader.generator.initial_seed() if loader.generator else 0
        seed = derive_seed(sharding.seed, loader_seed)
        order = ShuffledOrder(dataset_size, loader.batch_size, seed, len(loader))
    elif len(loader) * (loader.batch_size or 1) > _MAX_SAMPLER_LENGTH:
        return StreamSource(loader, sharding)
    else:
        order = SamplerOrder(loader, sharding.seed)
    uses_default_collation = loader.batch_size and not config.collate_fn
    if uses_default_collation and (tensor_data := TensorData.from_dataset(loader.dataset)):
        return TensorSource(tensor_data, order, sharding)
    return LoaderSource(loader, order, sharding)


def create_evaluation_batches(
    data: Any, config: LoaderConfig, name: str = "val_data"
) -> BatchFactory:
    """The batches keep the order of the samples."""
    check_data(data, name)
    device = config.device
    # Evaluation keeps no activations, and on a GPU it is bound by launches.
    batch_size = config.batch_size * (4 if device.type == "cuda" else 1)
    if isinstance(data, DataLoader) and is_indexed_loader(data):
        return lambda: (copy_batch(batch, device) for batch in _iterate_to_end(data, name))
    if isinstance(data, DataLoader | IterableDataset):
        loader = config.create_loader(data, batch_size)
        return lambda: (copy_batch(normalize_batch(batch), device) for batch in loader)
    index_batches = torch.arange(len(data)).split(list_batch_sizes(len(data), batch_size))
    if config.collate_fn or not (tensor_data := TensorData.from_dataset(data)):
        requests = [
            BatchRequest(derive_seed("held out", batch_index), indices.tolist())
            for batch_index, indices in enumerate(index_batches)
        ]
        template = config.create_loader(data, batch_size)
        return lambda: (
            copy_batch(batch, device) for batch in create_request_loader(requests, template, 0)
        )
    if fits_on_device(tensor_data, device):
        tensor_data = tensor_data.to(device)
    key_batches = [indices.to(tensor_data.device) for indices in index_batches]
    return lambda: (copy_batch(tensor_data.get_batch(keys), device) for keys in key_batches)


def is_indexed_loader(loader: DataLoader[Any]) -> bool:
    """Return whether the sampler of `loader` has a length, and alone determines its batches."""
    overrides_iteration = type(loader).__iter__ is not DataLoader.__iter__
    if overrides_iteration or isinstance(loader.dataset, IterableDataset):
        return False
    try:
        return min(len(loader), len(loader.dataset)) >= 0  # type: ignore[arg-type]
    except TypeError:
        return False


def count_epoch_batches(data: Any, batch_size: int) -> int | None:
    """Return None for a stream."""
    if isinstance(data, DataLoader):
        return len(data) if is_indexed_loader(data) else None
    return None if isinstance(data, IterableDataset) else count_batches(len(data), batch_size)


def _iterate_to_end(loader: DataLoader[Any], name: str) -> Iterator[Any]:
    count = 0
    for batch in loader:
        count += 1
        yield normalize_batch(batch)
    if count < len(loader) and loader.batch_size and count < len(list(loader.batch_sampler or ())):
        raise ValueError(f"{name} ended early: its dataset or collate_fn raised StopIteration")


def _is_plain_shuffle(sampler: Any, dataset_size: int) -> bool:
    if type(sampler) is not RandomSampler:
        return False
    return not sampler.replacement and len(sampler) == dataset_size
