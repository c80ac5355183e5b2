"""The batches of consecutive steps for all members, by member or stacked as [K, batch, ...]."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dcl_fast.data.batches import copy_batch, get_batch_signature
from dcl_fast.data.tensor_data import TensorData
from dcl_fast.torch_internals import tree_flatten, tree_leaves, tree_unflatten


class StackedBatches(NamedTuple):
    signature: Hashable  # equal for steps whose batches have the same structure and shapes
    tensors: list[Tensor]  # [steps, members, ...], on the device
    # From one step's rows of `tensors`, to that step's batches with [rows, ...] tensors.
    load_rows: Callable[[list[Tensor]], list[Any]]

    def load_step(self, step_index: int, rows: range) -> list[Any]:
        return self.load_rows([x[step_index, rows.start : rows.stop] for x in self.tensors])


@dataclass
class StepBatches(ABC):
    """A step has one batch for each member, or several if gradients are accumulated.

    Loading is part of the step, so it runs on the step's thread or stream, and in its CUDA graph.
    """

    step_count: int
    member_count: int
    sample_count: int  # over all steps and members

    @abstractmethod
    def iterate_handles(self) -> Iterator[Any]:
        """Yield an argument for `load`, for each step and within it each member."""

    @abstractmethod
    def load(self, handle: Any) -> list[Any]:
        """Return one member's batches for one step, on the device."""

    @abstractmethod
    def split(self, limit_step_count: Callable[[int], int]) -> Iterator["StepBatches"]:
        """Yield consecutive parts for `stack`, of at most `limit_step_count(remaining)` steps."""

    @abstractmethod
    def stack(self) -> StackedBatches | None:
        """Return None if the members' batches differ in shape, or hold more than tensors."""


@dataclass
class KeyedBatches(StepBatches):
    """Keys into tensors on the device."""

    keys: Tensor  # [steps, members, samples]
    batch_sizes: list[int]  # within a step
    data: TensorData

    def iterate_handles(self) -> Iterator[Tensor]:
        return (member_keys for step_keys in self.keys for member_keys in step_keys)

    def load(self, handle: Tensor) -> list[Any]:
        return [self.data.get_batch(keys) for keys in self._split_keys(handle)]

    def split(self, limit_step_count: Callable[[int], int]) -> Iterator[StepBatches]:
        start = 0
        while start < self.step_count:
            count = limit_step_count(self.step_count - start)
            if count == self.step_count:
                yield self
            else:
                yield replace(self, step_count=count, keys=self.keys[start : start + count])
            start += count

    def stack(self) -> StackedBatches:
        return StackedBatches(tuple(self.batch_sizes), [self.keys], self._load_rows)

    def _load_rows(self, rows: list[Tensor]) -> list[Any]:
        return [
            tuple(values.unflatten(0, keys.shape) for values in self.data.get_batch(keys.flatten()))
            for keys in self._split_keys(rows[0])
        ]

    def _split_keys(self, keys: Tensor) -> Iterable[Tensor]:
        return keys.split(self.batch_sizes, -1) if len(self.batch_sizes) > 1 else [keys]


@dataclass
class LoadedBatches(StepBatches):
    """Batches from a DataLoader, read lazily. A member with an empty list skips that step."""

    batch_lists: Iterable[list[Any]]  # for each step and within it each member
    device: torch.device

    def iterate_handles(self) -> Iterator[list[Any]]:
        return iter(self.batch_lists)

    def load(self, handle: list[Any]) -> list[Any]:
        return [copy_batch(batch, self.device) for batch in handle]

    def split(self, limit_step_count: Callable[[int], int]) -> Iterator[StepBatches]:
        """Each part is one step, because shapes may change from step to step."""
        handles = self.iterate_handles()
        while batch_lists := list(islice(handles, self.member_count)):
            yield replace(self, step_count=1, batch_lists=batch_lists)

    def stack(self) -> StackedBatches | None:
        first, *others = batch_lists = list(self.batch_lists)
        signature = get_batch_signature(first)
        if signature is None or any(get_batch_signature(other) != signature for other in others):
            return None
        structure, is_async = tree_flatten(first)[1], self.device.type == "cuda"
        tensors = [
            torch.stack(leaves).contiguous()[None].to(self.device, non_blocking=is_async)
            for leaves in zip(*map(tree_leaves, batch_lists), strict=True)
        ]
        return StackedBatches(signature, tensors, lambda rows: tree_unflatten(rows, structure))
