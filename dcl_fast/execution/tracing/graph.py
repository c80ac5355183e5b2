"""Creates, checks and optimizes an FX graph of ATen operators."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.torch_internals import get_schema, trace_operators

aten = torch.ops.aten
# Views with the storage offset of their input.
_RESHAPING_VIEWS = {
    *(aten.alias, aten.detach, aten.view, aten._unsafe_view, aten.expand),
    *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze),
}
# The users of a ReLU that is followed by max pooling.
_POOLING_USERS = (
    aten.max_pool2d_with_indices,
    aten.max_pool2d_with_indices_backward,
    aten.threshold_backward,
)


def trace_function(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]
) -> fx.GraphModule:
    """Run `function` once. The graph takes and returns plain lists of tensors."""
    graph = trace_operators(function, inputs)
    graph.graph.set_codegen(fx.graph.CodeGen())
    graph.recompile()
    return graph


def copy_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """Copy the nodes, and share the constants."""
    nodes = fx.Graph()
    nodes.output(nodes.graph_copy(graph.graph, {}))
    return fx.GraphModule(graph, nodes)


def check_operators(graph: fx.GraphModule) -> None:
    """Raise UnsupportedScheduleError for an operator that cannot be replayed."""
    for node in _list_operator_nodes(graph):
        if getattr(node.target, "namespace", None) not in ("aten", "prims", "prim", "profiler"):
            raise UnsupportedScheduleError(f"the step calls {node.target}, which may keep state")
        if _has_dynamic_shape(node):
            name = node.target.overloadpacket.__name__
            raise UnsupportedScheduleError(f"the output shape of {name} depends on the data")


def remove_value_reads(graph: fx.GraphModule) -> set[int]:
    """Remove operators such as `item`, and return the indices of the inputs that they depend on."""
    nodes = list(graph.graph.nodes)
    sources = {node: {i} if node.op == "placeholder" else set() for i, node in enumerate(nodes)}
    read_nodes, read_inputs = [], set()
    for node in nodes:
        inputs, schema = node.all_input_nodes, get_schema(node.target)
        # A view shares the set of its base, so that a write through either shows in both.
        if inputs and (schema is None or any(result.alias_info for result in schema.returns)):
            sources[node] = sources[inputs[0]]
        if node.op == "call_function":
            sources[node].update(*(sources[input_node] for input_node in inputs))
        if schema and torch.Tag.data_dependent_output in node.target.tags:
            read_nodes.append(node)
            read_inputs |= sources[node]
    for node in read_nodes:
        graph.graph.erase_node(node)
    graph.recompile()
    return read_inputs


def optimize_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """Remove unused operators and most views, which are half of a trace. This modifies `graph`."""
    if not any(torch.Tag.inplace_view in node.target.tags for node in _list_operator_nodes(graph)):
        _collapse_views(graph)
        graph.graph.eliminate_dead_code(_has_side_effect)
        _move_relu_after_pooling(graph)
    graph.graph.eliminate_dead_code(_has_side_effect)
    graph.recompile()
    return graph


def get_geometry(node: fx.Node) -> Any:
    """Return the shape and strides of the output of `node`, or None if it is not one tensor."""
    value = node.meta.get("val")
    return (value.shape, value.stride()) if isinstance(value, Tensor) else None


def _list_operator_nodes(graph: fx.GraphModule) -> list[Any]:
    calls = (node for node in graph.graph.nodes if node.op == "call_function")
    return [node for node in calls if node.target is not operator.getitem]


def _has_dynamic_shape(node: Any) -> bool:
    if node.target is aten.index.Tensor:
        mask_dtypes = torch.bool, torch.uint8
        return any(index and index.meta["val"].dtype in mask_dtypes for index in node.args[1])
    return torch.Tag.dynamic_output_shape in node.target.tags


def _has_side_effect(node: fx.Node) -> bool:
    # BatchNorm writes its running statistics, although its schema does not say so.
    return node.is_impure() or "batch_norm" in str(node.target)


def _collapse_views(graph: fx.GraphModule) -> None:
    """Replace each chain of views by one `as_strided`, and reuse equal views."""
    bases: dict[fx.Node, fx.Node] = {}
    views: dict[tuple[fx.Node, Any], fx.Node] = {}
    for node in _list_operator_nodes(graph):
        if node.target.overloadpacket not in _RESHAPING_VIEWS or not get_geometry(node):
            continue
        base = bases[node] = bases.get(node.args[0], node.args[0])
        views.setdefault((base, get_geometry(base)), base)
        if (equal_view := views.setdefault((base, get_geometry(node)), node)) is not node:
            node.replace_all_uses_with(equal_view)
        elif node.args[0] is not base:
            shape, strides = get_geometry(node)
            node.target, node.kwargs = aten.as_strided.default, {}
            node.args = base, list(shape), list(strides)


def _move_relu_after_pooling(graph: fx.GraphModule) -> None:
    """ReLU and max pooling commute, and after the pooling there are a quarter as many values."""
    insert_call = graph.graph.call_function
    for relu in _list_operator_nodes(graph):
        users = {getattr(user.target, "overloadpacket", None): user for user in relu.users}
        is_relu = relu.target.overloadpacket in (aten.relu, aten.relu_)
        if not is_relu or users.keys() != set(_POOLING_USERS):
            continue
        pool, pool_backward, relu_backward = (users[target] for target in _POOLING_USERS)
        source = relu.args[0]
        if (
            source.target not in (aten.convolution.default, operator.getitem)
            or len(relu.users) + len(source.users) > 4
            or list(pool_backward.users) != [relu_backward]
        ):
            continue
        pooled = next(user for user in pool.users if user.args[1] == 0)
        with graph.graph.inserting_after(pooled):
            activated = insert_call(aten.relu.default, (pooled,))
        pooled.replace_all_uses_with(activated, partial(operator.is_not, activated))
        with graph.graph.inserting_before(pool_backward):
            # The gradient needs the memory format of the pooled values.
            buffer = insert_call(aten.empty_like.default, (pooled,))
            gradient = insert_call(aten.copy_.default, (buffer, pool_backward.args[0]))
            pool_backward.update_arg(0, insert_call(relu_backward.target, (gradient, pooled, 0)))
        relu_backward.replace_all_uses_with(pool_backward)
        relu.replace_all_uses_with(source)
        graph.graph.erase_node(relu)
