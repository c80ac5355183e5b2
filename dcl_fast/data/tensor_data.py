"""Datasets that are held in tensors."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

# A key is an int64 with a sample's index in its low bits, and random bits for augmentation above.
INDEX_BITS = 32
INDEX_MASK = (1 << INDEX_BITS) - 1


class TensorData(Dataset[tuple[Tensor, ...]]):
    """Gathers a whole batch at once, on the device that holds the tensors."""

    def __init__(self, *tensors: Tensor) -> None:
        lengths = [len(tensor) for tensor in tensors]
        if len(set(lengths)) != 1:
            raise ValueError(f"the tensors differ in length: {lengths}")
        self.tensors = tensors

    @classmethod
    def from_dataset(cls, dataset: Any) -> "TensorData | None":
        """Return None for any type but those whose samples are known to be rows of tensors."""
        if isinstance(dataset, TensorData):
            return dataset
        if type(dataset) is TensorDataset:
            return cls(*dataset.tensors)
        if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
            return cls(*dataset.dataset[list(dataset.indices)])
        return None

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    def get_batch(self, keys: Tensor) -> tuple[Tensor, ...]:
        indices = keys & INDEX_MASK
        return tuple(tensor.index_select(0, indices) for tensor in self.tensors)

    def to(self, device: torch.device) -> "TensorData":
        result = copy.copy(self)
        result.tensors = tuple(tensor.to(device) for tensor in self.tensors)
        return result

    def __len__(self) -> int:
        return len(self.tensors[0])

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        random_bits = torch.randint(1 << 31, (1,), device=self.device) << INDEX_BITS
        key = random_bits | range(len(self))[index]
        return tuple(values[0] for values in self.get_batch(key))
