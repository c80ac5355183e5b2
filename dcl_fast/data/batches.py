"""Operations on batches of any structure: tuples, dicts, dataclasses and packed sequences."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from dcl_fast.torch_internals import tree_flatten, tree_map


def map_tensors(
    function: Callable[[Tensor], Any],
    batch: Any,
    map_object: Callable[[Any], Any] = lambda leaf: leaf,
) -> Any:
    """Apply `function` to each tensor in `batch`, and `map_object` to every other leaf."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, PackedSequence):  # batch_sizes must stay on the CPU
            data, *indices = map_tensors(function, (leaf.data, *leaf[2:]))
            return PackedSequence(data, leaf.batch_sizes, *indices)
        if not is_dataclass(leaf) or isinstance(leaf, type):
            return map_object(leaf)
        result = copy.copy(leaf)
        for field in fields(result):
            value = map_tensors(function, getattr(result, field.name), map_object)
            object.__setattr__(result, field.name, value)
        return result

    return tree_map(map_leaf, batch, is_leaf=lambda node: isinstance(node, PackedSequence))


def list_tensors(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def append_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(append_tensor, batch)
    return tensors


def normalize_batch(batch: Any) -> Any:
    """Convert a Mapping, such as a tokenizer's output, to a dict."""
    return dict(batch) if isinstance(batch, Mapping) else batch


def copy_batch(batch: Any, device: torch.device) -> Any:
    """Copy even within `device`: members may share a batch, and a model may modify its input."""

    def move_object(leaf: Any) -> Any:
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    def copy_tensor(tensor: Tensor) -> Tensor:
        if tensor.is_cuda:  # it may have been allocated on another stream
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
        return tensor.to(device, non_blocking=device.type == "cuda", copy=True)

    return map_tensors(copy_tensor, batch, move_object)


def count_samples(batch: Any) -> int:
    """Return the length of a tuple's target, or else of the first tensor."""
    target = batch[-1:] if isinstance(batch, tuple | list) else ()
    return next((len(tensor) for tensor in list_tensors([target, batch]) if tensor.ndim), 1)


def count_bytes(batch: Any) -> int:
    return sum(tensor.nbytes for tensor in list_tensors(batch) if not tensor.is_sparse)


def get_batch_signature(batch: Any) -> Hashable | None:
    """Return the structure, shapes and dtypes; None unless every leaf is a dense tensor."""
    leaves, structure = tree_flatten(batch)
    if not all(type(leaf) is Tensor and leaf.layout is torch.strided for leaf in leaves):
        return None
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
