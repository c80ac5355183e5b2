"""Turns one member's graph into a graph for a block of members, with vmap."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.execution.tracing.channels import GroupedChannels, can_group_channels
from dcl_fast.execution.tracing.graph import get_geometry, trace_function
from dcl_fast.torch_internals import disable_vmap_fallback, get_schema

aten = torch.ops.aten


def batch_graph(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Return a graph whose inputs and outputs have a leading dimension for the members."""
    interpreter = _BatchingInterpreter(graph)
    interpreter.extra_traceback = False
    with disable_vmap_fallback(), torch.no_grad():
        try:
            return trace_function(lambda *tensors: torch.vmap(interpreter.run)(*tensors), inputs)
        except RuntimeError as error:
            name, separator, _ = str(error).partition(" hit the vmap fallback")
            if not separator:
                raise
            raise UnsupportedScheduleError(f"{name} has no batching rule") from None


def _call_norm_in_float32(operator: Any, first: Tensor, *others: Any) -> Any:
    """The batching rules of normalization layers do not take mixed dtypes."""
    arguments = (
        value.float() if getattr(value, "dtype", None) is torch.bfloat16 else value
        for value in (first, *others)
    )
    output, *statistics = operator(*arguments)
    return None if output is None else output.to(first.dtype), *statistics


def _call_addmm(bias: Tensor, first: Tensor, second: Tensor, **scales: Any) -> Tensor:
    if scales:
        return torch.addmm(bias, first, second, **scales)
    return torch.mm(first, second).add_(bias)


def _call_softmax_transposed(operator: Any, *args: Any) -> Any:
    """On a CPU, a softmax over a few classes is slow unless the samples are innermost."""
    *tensors, dim, last_argument = args
    first = tensors[0]
    if first.is_cpu and first.ndim == 2 and dim in (1, -1) and first.shape[1] < 16 <= len(first):
        return operator(*(tensor.T.contiguous() for tensor in tensors), 0, last_argument).T
    return operator(*args)


def _call_norm_for_each(tensors: list[Tensor], *args: Any) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, *args) for tensor in tensors]


def _multiply_each(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [tensor.mul_(factor) for tensor in tensors]


def _call_frozen_batch_norm(*args: Any) -> Any:
    *tensors, momentum, eps = args
    return _call_norm_in_float32(aten.native_batch_norm.default, *tensors, False, momentum, eps)


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    # A batched operator may return other strides, for which a view would fail.
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
    aten.addmm.default: _call_addmm,
    **{
        packet.default: partial(_call_softmax_transposed, packet.default)
        for packet in (aten._log_softmax, aten._log_softmax_backward_data)
    },
    # Gradient clipping.
    aten._foreach_norm.Scalar: _call_norm_for_each,
    aten._foreach_mul_.Tensor: _multiply_each,
    **{
        packet.default: partial(_call_norm_in_float32, packet.default)
        for name in ("native_batch_norm", "native_layer_norm", "native_group_norm")
        for packet in (getattr(aten, name), getattr(aten, f"{name}_backward"))
    },
    # torch 2.9 traces BatchNorm in eval mode as this operator, which has no batching rule.
    aten._native_batch_norm_legit_no_training.default: _call_frozen_batch_norm,
}


def _is_identity_restride(node: Any) -> bool:
    """Global pooling calls `as_strided_` only to change the strides of dimensions of size 1."""
    if node.target is not aten.as_strided_.default:
        return False
    (shape, strides), (new_shape, new_strides) = get_geometry(node.args[0]), get_geometry(node)
    dimensions = zip(shape, strides, new_strides, strict=False)
    return shape == new_shape and all(size == 1 or old == new for size, old, new in dimensions)


def _may_be_written(node: fx.Node) -> bool:
    schemas = (get_schema(user.target) for user in node.users)
    return any(schema and schema.returns and schema.returns[0].alias_info for schema in schemas)


class _BatchingInterpreter(fx.Interpreter):
    def run_node(self, node: Any) -> Any:
        if _is_identity_restride(node):
            return self.env[node.args[0]]
        result = super().run_node(node)
        if node.op == "placeholder":
            self._batched_input = result
        elif node.op == "call_function" and not node.all_input_nodes and _may_be_written(node):
            # The output of a factory such as `zeros` is not batched, but each member needs its own.
            return self._batched_input.new_empty(result.shape, dtype=result.dtype).copy_(result)
        return result

    def call_function(self, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if can_group_channels(target, args):
            return GroupedChannels.apply(target, *args)
        if kwargs.get("memory_format") is torch.channels_last:
            kwargs = {**kwargs, "memory_format": torch.contiguous_format}
        return _REPLACEMENTS.get(target, target)(*args, **kwargs)
