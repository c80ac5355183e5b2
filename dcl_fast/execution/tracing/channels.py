"""Batching rules for image operators, which make the members channel groups of one wide image.

torch's own rules move the members between the batch and the channel dimension, with a copy each
time. Here a whole pass stays in one layout: [samples, height, width, members, channels].
"""

from typing import Any

import torch
from torch import Tensor

from dcl_fast.torch_internals import get_schema, is_batched_tensor

aten = torch.ops.aten
# Each of these treats channels, or groups of channels, independently.
_OPERATORS = {
    getattr(aten, name + suffix).default
    for name in ("convolution", "native_batch_norm", "max_pool2d_with_indices", "avg_pool2d")
    for suffix in ("", "_backward")
}


def can_group_channels(operator: Any, args: Any) -> bool:
    if operator not in _OPERATORS or args[0].ndim != 4:
        return False
    return all(is_batched_tensor(arg) for arg in args if isinstance(arg, Tensor))


def _merge_members(name: str, value: Any, member_dim: int, member_count: int) -> Any:
    """Convert the argument called `name` for the wide image."""
    if name == "groups":
        return value * member_count
    if name == "bias_sizes":
        return value and [value[0] * member_count]
    if not isinstance(value, Tensor):
        return value
    value = value.movedim(member_dim, 0)
    if name.startswith("running_"):  # the operator writes to these, so they must not be copied
        return value.view(-1)
    if name == "weight" or value.ndim == 2:
        return value.flatten(0, 1)
    return value.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)


class GroupedChannels(torch.autograd.Function):
    """Under vmap, `apply(operator, *args)` runs `operator` once for all members."""

    @staticmethod
    def forward(operator: Any, *args: Any) -> Any:
        return operator(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, operator: Any, *args: Any) -> Any:
        member_count = info.batch_size
        names = (argument.name for argument in get_schema(operator).arguments)
        arguments = zip(names, args, in_dims[1:], strict=False)
        results = operator(*(_merge_members(*argument, member_count) for argument in arguments))
        if isinstance(results, Tensor):
            return results.unflatten(1, (member_count, -1)), 1
        out_dims = [None if result is None else int(result.ndim == 4) for result in results]
        if operator is aten.convolution_backward.default and out_dims[1]:
            out_dims[1] = 0  # the gradient of the weight
        outputs = (
            x if dim is None else x.unflatten(dim, (member_count, x.shape[dim] // member_count))
            for x, dim in zip(results, out_dims, strict=True)
        )
        return tuple(outputs), tuple(out_dims)
