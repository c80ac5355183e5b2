"""Every private or experimental PyTorch API that dcl_fast calls.

All of them are tested on torch 2.9 and 2.14; a comment marks each one that differs between those.
When a torch release breaks dcl_fast, look here first. ATen operators whose names start with an
underscore, such as `aten._log_softmax`, belong to the traced IR and are named where they are used.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils import _python_dispatch, _pytree

# Nested containers of tensors.
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
tree_unflatten = _pytree.tree_unflatten

# One launch for a list of tensors.
foreach_abs = torch._foreach_abs
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_norm = torch._foreach_norm
foreach_reciprocal_ = torch._foreach_reciprocal_
foreach_sub_ = torch._foreach_sub_
foreach_zero_ = torch._foreach_zero_

# Tensors.
get_version: Callable[[Tensor], int] = attrgetter("_version")
get_tensor_impl_address: Callable[[Tensor], int] = attrgetter("_cdata")
TENSOR_HOOK_ATTRIBUTES = "_backward_hooks", "_post_accumulate_grad_hooks"
# Describes a tensor's memory in one C call. torch 2.9 lacks it.
DLPACK_EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)


def count_storage_references(tensor: Tensor) -> int:
    """Return the number of tensors that use the storage of `tensor`, itself included."""
    storage = tensor.untyped_storage()  # this Python object holds one more reference
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


# Modules. The tables also hold the None entries and duplicates that public iterators skip.
NormBase = _NormBase  # of BatchNorm and InstanceNorm
MODULE_TABLE_ATTRIBUTES = "_parameters", "_modules"
get_parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
get_buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
get_submodule_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
get_forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
get_state_dict_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_state_dict_hooks")


def list_global_module_hooks() -> list[Any]:
    """Return the dicts that `register_module_forward_hook` and its relatives fill."""
    return [table for name, table in vars(nn.modules.module).items() if "_global_" in name]


def get_state_dict_metadata(state: Mapping[str, Any]) -> Any:
    """Return the module versions that `load_state_dict` reads, or None."""
    return getattr(state, "_metadata", None)


def set_state_dict_metadata(state: Any, metadata: Any) -> None:
    state._metadata = metadata


# Optimizers and learning-rate schedulers.
def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `optimizer.step` runs a hook of its own or a global one."""
    module = import_module("torch.optim.optimizer")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or module._global_optimizer_pre_hooks
        or module._global_optimizer_post_hooks
    )


def is_scheduler_wrapper(step: Any, optimizer_class: Any) -> bool:
    """Return whether `step` is the class's own, as an LRScheduler wraps it to count its calls."""
    is_wrapper = hasattr(step, "_wrapped_by_lr_sched")
    return is_wrapper and getattr(step, "__wrapped__", None) is optimizer_class.step


def mark_optimizer_stepped(optimizer: Any) -> None:
    """Prevent the warning that a scheduler was stepped before `optimizer`."""
    optimizer._opt_called = True


def get_child_schedulers(scheduler: Any) -> Sequence[Any]:
    """Return the schedulers inside a SequentialLR or a ChainedScheduler."""
    return getattr(scheduler, "_schedulers", ())


# Tracing and compilation.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
disable_dispatch_modes = _python_dispatch._disable_current_modes
is_batched_tensor = torch._C._functorch.is_batchedtensor


def get_schema(operator: Any) -> Any:
    """Return the schema of an ATen operator, or None for any other callable."""
    return getattr(operator, "_schema", None)


def trace_operators(function: Callable[..., Any], inputs: Sequence[Tensor]) -> fx.GraphModule:
    """Run `function` once under make_fx. Reads of tensor values stay in the graph as nodes."""
    from torch.fx.experimental.proxy_tensor import make_fx

    graph: fx.GraphModule = make_fx(function, _error_on_data_dependent_ops=False)(*inputs)
    return graph


def compile_graph(graph: fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    """Compile a graph of ATen operators with Inductor, without Dynamo."""
    from torch import _inductor

    return _inductor.compile(graph, inputs, options)


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


@contextmanager
def _disable_flag(get_flag: Callable[[], bool], set_flag: Callable[[bool], Any]) -> Iterator[None]:
    was_enabled = get_flag()
    set_flag(False)
    try:
        yield
    finally:
        set_flag(was_enabled)


@contextmanager
def disable_vendor_kernels() -> Iterator[None]:
    """Make LSTM and BatchNorm dispatch to torch's own operators, not to oneDNN's or cuDNN's."""
    with (
        _disable_flag(torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        _disable_flag(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    ):
        yield


@contextmanager
def disable_vmap_fallback() -> Iterator[None]:
    """Make vmap raise for an operator with no batching rule, instead of looping over the batch."""
    functorch: Any = torch._C._functorch
    with _disable_flag(functorch._is_vmap_fallback_enabled, functorch._set_vmap_fallback_enabled):
        yield


def cpu_supports_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported())
