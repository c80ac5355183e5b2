"""dcl.average"""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from dcl_fast.data.batches import copy_batch, normalize_batch
from dcl_fast.data.factory import LoaderConfig
from dcl_fast.exchange.average import average_mappings, average_modules
from dcl_fast.seeding import derive_seed, fork_generators, seed_generators
from dcl_fast.training.inference import call_model, create_shuffled_batches, run_refit_batches

_BATCH_SIZE = 128


def _iterate_batches(data: Any, device: torch.device) -> Iterable[Any]:
    is_indexed = hasattr(data, "__getitem__") and not isinstance(data, list | tuple | Mapping)
    if is_indexed or isinstance(data, DataLoader | IterableDataset):
        return create_shuffled_batches(data, LoaderConfig(_BATCH_SIZE, device))()
    are_tensors = isinstance(data, tuple) and all(isinstance(part, Tensor) for part in data)
    if are_tensors and len({(part.shape[1:], part.dtype) for part in data}) > 1:
        raise TypeError(
            "data is a tuple of arrays; pass a TensorDataset of them, or the inputs alone"
        )
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            "data must be a Dataset, a DataLoader, a tensor of inputs or an iterable of batches, "
            f"got a {type(data).__name__}"
        )
    return (copy_batch(normalize_batch(batch), device) for batch in data)


@overload
def average(models: Iterable[nn.Module], data: Any = None, group: Any = None) -> nn.Module: ...
@overload
def average(
    models: Iterable[Mapping[str, Tensor]], data: None = None, group: Any = None
) -> dict[str, Tensor]: ...
def average(models: Iterable[Any], data: Any = None, group: Any = None) -> Any:
    """Return the mean of the members that are finite, as a new network in eval mode.

    No member changes. Wrappers such as torch.compile's and DDP are left off. Members that are
    mappings of names to tensors give a dict.

    Args:
        data: Training inputs, on up to 20,000 of which BatchNorm's statistics are refitted: a
            Dataset, a DataLoader, a tensor, or an iterable of batches. Other networks need none.
        group: A process group. Each rank passes its own members and data, and gets the same result.
    """
    if isinstance(models, Mapping | Tensor | nn.Module) and not isinstance(models, nn.ModuleList):
        raise TypeError(f"expected a list of members, got one {type(models).__name__}")
    if not (members := list(models)):
        raise ValueError("there are no members")
    if all(isinstance(member, Mapping) for member in members):
        if data is not None:
            raise TypeError("data cannot be run through mappings; pass modules, or no data")
        return average_mappings(members, group)
    if not all(isinstance(member, nn.Module) for member in members):
        names = ", ".join(dict.fromkeys(type(member).__name__ for member in members))
        raise TypeError(f"members must all be modules, or all mappings of tensors; got {names}")
    device = next(members[0].parameters(), torch.empty(0)).device
    batches = partial(_iterate_batches, data, device)
    refit = partial(run_refit_batches, batches=batches, forward=call_model)
    with fork_generators(device):
        seed_generators(derive_seed("refit"), device)
        return average_modules(members, None if data is None else refit, group)
