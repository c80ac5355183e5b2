"""A log of the ATen operators that a step dispatches, with all of their non-tensor arguments.

Two runs with equal logs apply the same function to their inputs. Comparing logs therefore detects
any change in what a step computes, however it was made, and needs no numerical tolerance.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.population.members import get_storage_address
from dcl_fast.torch_internals import TorchDispatchMode, disable_dispatch_modes, get_schema

_MAX_COPIED_BYTES = 1 << 20  # a larger constant is compared by reference


class _TensorReference(NamedTuple):
    """The n-th tensor that the run has used or produced."""

    number: int

    def __repr__(self) -> str:
        return f"%{self.number}"


@dataclass
class Constant:
    """A tensor that is neither an input nor computed from one, such as a loss's class weights."""

    tensor: Tensor
    value: Tensor  # a copy from the time of the run, or `tensor` itself if that is large
    operator: Any  # the first one that used it

    def equals(self, other: "Constant") -> bool:
        """A trace reads `tensor` when it is replayed, so that must be unchanged too."""
        return _has_same_bits(self.value, other.value) and _has_same_bits(self.value, self.tensor)


class OperatorLog(TorchDispatchMode):
    """Records a run of a step on `inputs`.

    It raises UnsupportedScheduleError before an operator would write to a constant, so the run
    modifies no tensor other than its inputs.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.entries: list[tuple[Any, ...]] = [
            ("input", tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs
        ]
        self.constants: list[Constant] = []
        self.has_constant_gradients = False  # the backward pass reached a constant
        # Weak, so that the run frees its activations as usual.
        self._references: dict[int, tuple[weakref.ref[Tensor], _TensorReference]] = {}
        self._tensor_count = 0
        self._constant_addresses: set[int | None] = set()
        self._constant_gradients: list[tuple[Tensor, Tensor | None]] = []
        self._input_addresses = set(map(get_storage_address, inputs))
        for tensor in inputs:
            self._register(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operator = func
        keywords = self._describe(list(kwargs.items())) if kwargs else ()
        self.entries.append((func, self._describe(args), keywords))
        if self._constant_addresses:
            self._check_writes(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self._register(result)
        elif isinstance(result, list | tuple):
            for value in result:
                if isinstance(value, Tensor):
                    self._register(value)
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for tensor, gradient in self._constant_gradients:
            tensor.grad, new_gradient = gradient, tensor.grad
            self.has_constant_gradients |= new_gradient is not gradient

    def record_outputs(self, outputs: Sequence[Any]) -> None:
        self._operator = "output"
        self.entries.append(("output", self._describe(outputs), ()))

    def find_difference(self, other: "OperatorLog") -> str | None:
        """Describe the first difference from this log to `other`, or return None."""
        if self.entries != other.entries:
            pairs = zip_longest(self.entries, other.entries)
            expected, actual = next(pair for pair in pairs if pair[0] != pair[1])
            return f"{_format_entry(expected)} became {_format_entry(actual)}"
        for constant, other_constant in zip(self.constants, other.constants, strict=True):
            if not constant.equals(other_constant):
                return f"a constant tensor argument of {constant.operator} has other values"
        return None

    def _register(self, tensor: Tensor) -> _TensorReference:
        reference = _TensorReference(self._tensor_count)
        self._references[id(tensor)] = weakref.ref(tensor), reference
        self._tensor_count += 1
        return reference

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            entry = self._references.get(id(value))
            if entry is not None and entry[0]() is value:
                return entry[1]
            return "constant", self._add_constant(value)
        if isinstance(value, list | tuple):
            return tuple([self._describe(element) for element in value])
        if isinstance(value, float | complex | bool):
            return repr(value)  # NaN then equals itself, and 1.0 and True differ from 1
        if isinstance(value, torch.ScriptObject | torch.Generator):
            return type(value).__name__
        return value

    def _add_constant(self, tensor: Tensor) -> _TensorReference:
        address = get_storage_address(tensor)
        is_small = address is not None and tensor.nbytes <= _MAX_COPIED_BYTES
        with disable_dispatch_modes():
            value = tensor.detach().clone() if is_small else tensor
        self.constants.append(Constant(tensor, value, self._operator))
        # `torch.tensor(...)` passes a new tensor to lift_fresh, and the step may write to that.
        is_fresh = self._operator is torch.ops.aten.lift_fresh.default
        if address and not is_fresh and address not in self._input_addresses:
            self._constant_addresses.add(address)
        if tensor.requires_grad and tensor.is_leaf:
            self._constant_gradients.append((tensor, tensor.grad))
        return self._register(tensor)

    def _check_writes(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for index, name in _list_written_arguments(operator):
            value = args[index] if index < len(args) else kwargs.get(name)
            if name.startswith("running_") and not _is_training_call(operator, args):
                continue
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if tensor is not None and get_storage_address(tensor) in self._constant_addresses:
                    raise UnsupportedScheduleError(
                        f"the step calls {operator} on a tensor that is not one of the member's "
                        "parameters or buffers"
                    )


@cache
def _list_written_arguments(operator: Any) -> list[tuple[int, str]]:
    """BatchNorm writes its running statistics, although its schema does not say so."""
    return [
        (index, argument.name)
        for index, argument in enumerate(get_schema(operator).arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or argument.name.startswith("running_")
    ]


def _is_training_call(operator: Any, args: Sequence[Any]) -> bool:
    names = (argument.name for argument in get_schema(operator).arguments)
    return bool(dict(zip(names, args, strict=False)).get("training"))


def _has_same_bits(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if get_storage_address(first) is None or get_storage_address(second) is None:
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _format_entry(entry: tuple[Any, ...] | None) -> str:
    if entry is None:
        return "the end of the step"
    name, *arguments = entry
    return f"{name}{tuple(filter(None, arguments))}".replace("'", "")[:200]
