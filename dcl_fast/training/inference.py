"""Runs a network on users' data outside of training: to refit BatchNorm, or to predict."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, TensorDataset

from dcl_fast.data.batches import count_samples, map_tensors
from dcl_fast.data.factory import (
    BatchFactory,
    LoaderConfig,
    create_batch_source,
    create_evaluation_batches,
    is_indexed_loader,
)
from dcl_fast.data.order import BatchRequest, SamplerOrder, ShuffledOrder
from dcl_fast.data.source import IndexedSource, ShardingConfig
from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.wrappers import unwrapped

Forward = Callable[[nn.Module, Any], Any]
_MAX_REFIT_SAMPLES = 20_000  # in each process


def call_model(model: nn.Module, batch: Any, input_count: int | None = None) -> Any:
    """Pass the first `input_count` entries of a tuple. By default its last entry is the target,
    unless `model.forward` requires that many arguments."""
    if isinstance(batch, Mapping):
        return model(**batch)
    is_tuple = type(batch) in (tuple, list) or hasattr(batch, "_fields")
    if not is_tuple or isinstance(batch, nn.utils.rnn.PackedSequence):
        return model(batch)
    if input_count is None and not isinstance(model, torch.jit.ScriptModule):
        parameters = inspect.signature(unwrapped(model).forward).parameters.values()
        if len(batch) <= sum(
            p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters
        ):
            input_count = len(batch)
    return model(*batch[: input_count or max(1, len(batch) - 1)])


def create_ordered_batches(data: Any, config: LoaderConfig) -> BatchFactory:
    return create_evaluation_batches(*_wrap_tensor(data, config), "data")


def create_shuffled_batches(data: Any, config: LoaderConfig) -> BatchFactory:
    """Sorted data has batches of one class, which would give BatchNorm wrong statistics."""
    data, config = _wrap_tensor(data, config)
    if isinstance(data, DataLoader):
        is_sorted = is_indexed_loader(data) and type(data.sampler) is SequentialSampler
        can_shuffle = bool(is_sorted and data.batch_size)
    else:
        can_shuffle = not isinstance(data, IterableDataset)
    if can_shuffle:
        sharding = ShardingConfig(1, DistributedContext(), False, 1, 0, config.device)
        source = create_batch_source(data, config, sharding, "data")
        if isinstance(source, IndexedSource):
            order = ShuffledOrder(source.dataset_size or 0, source.order.batch_size, 0)
            requests = sample_requests(order, _MAX_REFIT_SAMPLES)
            return lambda: source.fetch_batches(requests)
    return create_ordered_batches(data, config)


def sample_requests(order: ShuffledOrder, sample_count: int) -> list[BatchRequest]:
    """Request about `sample_count` samples from all over an epoch."""
    order = copy.copy(order)
    order.set_epoch(0)
    count = min(order.batch_count, math.ceil(sample_count / order.batch_size))
    stride = order.batch_count / count if isinstance(order, SamplerOrder) else 1
    indices = (int(i * stride) for i in range(count))
    return [next(order.iterate_requests([0], range(index, index + 1)))[0] for index in indices]


def run_refit_batches(
    model: nn.Module, batches: Callable[[], Iterable[Any]], forward: Forward
) -> Iterator[None]:
    """Run `model` on up to `_MAX_REFIT_SAMPLES` samples, and yield after each batch."""
    sample_count = 0
    for batch in batches():
        forward(model, batch)
        yield
        sample_count += count_samples(batch)
        if sample_count >= _MAX_REFIT_SAMPLES:
            return


@torch.no_grad()
def compute_outputs(
    models: Sequence[nn.Module],
    batches: Iterable[Any],
    forward: Forward,
    merge: Callable[[Iterator[Any]], Any] = next,
) -> Any:
    """Return the outputs for all samples. `merge` combines the models' outputs on one batch."""
    outputs = [
        # A model may modify its input.
        merge(_to_sample_outputs(forward(m, map_tensors(Tensor.clone, batch))) for m in models)
        for batch in batches
    ]
    if not outputs:
        raise ValueError("the data gave no batches")
    return combine_outputs(outputs, torch.cat)


def combine_outputs(outputs: Sequence[Any], combine: Callable[[list[Tensor]], Tensor]) -> Any:
    """Apply `combine` to the corresponding tensors of outputs with the same structure."""
    first = outputs[0]
    if isinstance(first, dict):
        return {key: combine_outputs([output[key] for output in outputs], combine) for key in first}
    if isinstance(first, tuple):
        return tuple(combine_outputs(parts, combine) for parts in zip(*outputs, strict=True))
    if len(shapes := {tuple(output.shape[1:]) for output in outputs}) > 1:
        raise ValueError(
            f"the batches' outputs differ in shape, as {' and '.join(map(str, list(shapes)[:2]))} "
            "for a sample; pad them alike, or pass a forward= that reduces them"
        )
    return combine(list(outputs))


def _wrap_tensor(data: Any, config: LoaderConfig) -> tuple[Any, LoaderConfig]:
    if not isinstance(data, Tensor):
        return data, config
    return TensorDataset(data), LoaderConfig(config.batch_size, config.device)


def _has_sample_dimension(value: Any) -> bool:
    return (
        value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, Mapping | tuple | list)
    )


def _to_sample_outputs(output: Any) -> Any:
    """Copy to the CPU, and drop what has no row for each sample, such as a loss or a cache."""
    if not _has_sample_dimension(output):
        actual = "one number" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise TypeError(f"the network returns {actual}, and no tensor by sample; pass forward=")
    if isinstance(output, Tensor):
        dtype = torch.float32 if output.dtype is torch.bfloat16 else output.dtype
        return output.to("cpu", dtype, copy=True)
    if isinstance(output, Mapping):
        return {k: _to_sample_outputs(v) for k, v in output.items() if _has_sample_dimension(v)}
    return tuple(_to_sample_outputs(value) for value in output if _has_sample_dimension(value))
