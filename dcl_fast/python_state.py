"""Snapshots of the Python objects that some code can reach.

A snapshot shows cheaply that attributes, containers, closures or globals have changed, and can undo
the change. It does not see inside C extensions, library modules or very large containers, so an
unchanged snapshot proves nothing: `execution/tracing/operator_log.py` does the verification.
"""

import gc
import io
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import cache
from itertools import chain, repeat
from operator import is_
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcl_fast.torch_internals import TENSOR_HOOK_ATTRIBUTES, get_version

_VALUE_TYPES = (
    *(NoneType, int, float, complex, str, bytes, range, Enum, PurePath, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
)
_CONTAINER_TYPES = dict, list, set, deque
_GENERATOR_TYPES = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
# The globals and class attributes of these packages and of the standard library are not followed.
_LIBRARIES = frozenset(
    ("dcl_fast", "einops", "numpy", "peft", "timm", "torch", "torchvision", "transformers")
)
# Instances from these modules are not entered: other threads, the Trainer or the compiler
# modify them.
_OPAQUE_MODULES = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "queue", "socket", "threading"),
    *("dcl_fast.exchange", "dcl_fast.training", "torch._dynamo"),
)
_MAX_OBJECT_COUNT = 200_000
_MAX_CONTAINER_LENGTH = 4096  # of a longer container, only the length is recorded
_MAX_ARRAY_BYTES = 1 << 20
_MISSING = object()


def is_library_module(name: Any) -> bool:
    package = str(name).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


class PythonStateGuard:
    """A snapshot of everything reachable from `roots`.

    Args:
        boundary_ids: The ids of objects that are entered only as roots, such as other members. Of
            a tensor among them, the hooks, attributes and `requires_grad` are still recorded.
        follows_globals: Also follow the globals that users' functions name, and users' classes and
            modules. Otherwise those are only listed, in `definitions`.

    Attributes:
        signature: Equal for two snapshots of equal values in the same structure.
        definitions: The users' functions, classes and modules that were reached.
        tensors: The tensors outside `boundary` that were reached.
        iterators: The iterators that were reached. Advancing one cannot be seen or undone.
    """

    def __init__(
        self, roots: Sequence[Any], boundary_ids: Container[int] = (), follows_globals: bool = False
    ) -> None:
        self._root_ids, self._boundary_ids = set(map(id, roots)), boundary_ids
        self._follows_globals = follows_globals
        self.definitions: list[Any] = []
        self.tensors: list[Tensor] = []
        self.iterators: list[Any] = []
        self._containers: list[Any] = []
        self._large_containers: list[Any] = []
        self._cells: list[CellType] = []
        # Parallel lists: an owner and the name of one of its attributes or globals.
        self._attribute_owners: list[Any] = []
        self._attribute_names: list[str] = []
        self._global_owners: list[dict[str, Any]] = []
        self._global_names: list[str] = []
        self._arrays: list[tuple[Any, Any]] = []  # each with a copy
        self._generators: list[tuple[Any, Any]] = []  # each with its state
        self._saved_state: _SavedState | None = None
        self.signature = self._traverse(list(roots))
        self._counters, self._references = self._read_counters(), self._read_references()

    def reaches(self, object_ids: Collection[int]) -> bool:
        """Return whether any of these objects, or its id as an int, was reached."""
        integers = (value for value in self.signature if type(value) is int)
        return any(value in object_ids for value in chain(self._visit_order, integers))

    def has_changed(self) -> bool:
        if self._read_counters() != self._counters:
            return True
        if any(array.tobytes() != copy.tobytes() for array, copy in self._arrays):
            return True
        if any(repr(_get_generator_state(g)) != repr(state) for g, state in self._generators):
            return True
        references = self._read_references()
        if len(references) != len(self._references):
            return True
        if all(map(is_, references, self._references)):
            return False
        return not all(map(_is_same_value, references, self._references))

    def save(self) -> None:
        """Copy what `revert` needs. `has_changed` must be False."""
        self._saved_state = self._saved_state or _SavedState(self)

    def revert(self) -> bool:
        """Undo any change, except one to a tensor's values. Return whether there was one."""
        assert self._saved_state is not None
        if not self.has_changed():
            return False
        self._saved_state.restore()
        self._counters, self._references = self._read_counters(), self._read_references()
        return True

    def _read_counters(self) -> list[Any]:
        counters: list[Any] = [*map(len, self._containers), *map(len, self._large_containers)]
        return counters + [(get_version(tensor), tensor.data_ptr()) for tensor in self.tensors]

    def _read_references(self) -> list[Any]:
        return [
            *gc.get_referents(*self._containers, *self._cells),
            *map(getattr, self._attribute_owners, self._attribute_names, repeat(_MISSING)),
            *map(dict.get, self._global_owners, self._global_names, repeat(_MISSING)),
        ]

    def _traverse(self, queue: list[Any]) -> tuple[Any, ...]:
        signature: list[Any] = []
        self._visit_order: dict[int, int] = {}
        for value in queue:  # it grows, and keeps the visited objects alive so that ids stay unique
            if issubclass(type(value), _VALUE_TYPES):
                signature.append(value)
            elif id(value) in self._visit_order:
                signature.append(("visited", self._visit_order[id(value)]))
            elif len(self._visit_order) < _MAX_OBJECT_COUNT:
                self._visit_order[id(value)] = len(self._visit_order)
                signature.append(self._visit(value, queue))
        return tuple(signature)

    def _visit(self, value: Any, queue: list[Any]) -> Any:
        """Record `value`, add what it holds to `queue`, and return its entry in the signature."""
        value_type = type(value)
        if issubclass(value_type, Tensor):
            return self._visit_tensor(value, queue)
        is_boundary = id(value) in self._boundary_ids and id(value) not in self._root_ids
        if is_boundary or _is_opaque(value_type):
            return value_type
        if issubclass(value_type, _CONTAINER_TYPES):
            return self._visit_container(value, queue)
        if value_type is FunctionType:
            return self._visit_function(value, queue)
        if issubclass(value_type, type | ModuleType):
            return self._visit_namespace(value, queue)
        if issubclass(value_type, np.ndarray):
            if value.nbytes > _MAX_ARRAY_BYTES:
                return id(value)
            self._arrays.append((value, value.copy()))
            return value.shape, value.tobytes()
        if issubclass(value_type, _GENERATOR_TYPES):
            self._generators.append((value, state := _get_generator_state(value)))
            return repr(state)
        if issubclass(value_type, Iterator):
            self.iterators.append(value)
            return id(value)
        if value_type is BuiltinFunctionType:
            queue.append(value.__self__)
            return value.__qualname__
        if value_type is CellType:
            self._cells.append(value)
        for name in _list_slots(value_type):
            self._record_attribute(value, name)
        queue += _list_instance_dict(value)
        if len(referents := gc.get_referents(value)) <= _MAX_CONTAINER_LENGTH:
            queue += referents
        return _describe_type(value_type), len(referents)

    def _visit_tensor(self, tensor: Tensor, queue: list[Any]) -> Any:
        if id(tensor) in self._boundary_ids:
            for name in ("requires_grad", *TENSOR_HOOK_ATTRIBUTES):
                queue.append(self._record_attribute(tensor, name))
            queue.append(vars(tensor))
            return type(tensor), tensor.shape, tensor.dtype, tensor.device
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        if not is_plain or tensor.is_inference() or tensor.is_meta:
            return id(tensor)
        self.tensors.append(tensor)
        return _TensorValue(tensor)

    def _visit_container(self, container: Any, queue: list[Any]) -> Any:
        container_type = type(container)
        if container_type not in _CONTAINER_TYPES and container_type is not OrderedDict:
            queue += [container_type, *_list_instance_dict(container)]
        if len(container) > _MAX_CONTAINER_LENGTH:
            self._large_containers.append(container)
            return id(container)
        self._containers.append(container)
        if not isinstance(container, dict):
            queue += container
        elif container_type is OrderedDict:  # torch keys its hooks by ints that differ by member
            queue += [*(key for key in container if type(key) is not int), *container.values()]
        else:
            queue += [*dict.keys(container), *dict.values(container)]
        return container_type, len(container)

    def _visit_function(self, function: FunctionType, queue: list[Any]) -> Any:
        queue += function.__closure__, function.__defaults__, function.__kwdefaults__
        if not is_library_module(function.__globals__.get("__name__")):
            self.definitions.append(function)
            queue.append(vars(function))
            if self._follows_globals:
                self._record_globals(function.__globals__, _list_names(function.__code__), queue)
        return function.__code__

    def _visit_namespace(self, namespace: Any, queue: list[Any]) -> Any:
        is_class = isinstance(namespace, type)
        module_name = namespace.__module__ if is_class else vars(namespace).get("__name__")
        if is_class:
            queue += namespace.__bases__
        if not is_library_module(module_name):
            self.definitions.append(namespace)
            if self._follows_globals and is_class:
                self._record_class(namespace, queue)
            elif self._follows_globals:
                entries = vars(namespace)
                names = [name for name in entries if isinstance(entries[name], _VALUE_TYPES)]
                self._record_globals(entries, names, queue)
        return _describe_type(namespace) if is_class else namespace

    def _record_class(self, owner: type, queue: list[Any]) -> None:
        for name, value in vars(owner).items():
            is_descriptor = hasattr(type(value), "__get__")
            if name in ("__init__", "__post_init__") or (
                name.startswith("__") and not is_descriptor
            ):
                continue
            queue.append(value)
            if not is_descriptor or isinstance(value, FunctionType):
                self._record_attribute(owner, name)

    def _record_globals(
        self, namespace: dict[str, Any], names: Collection[str], queue: list[Any], depth: int = 0
    ) -> None:
        """Record the entries in `names`, also those of users' modules, as in `config.scale`."""
        for name in names:
            if depth > 0 and name not in namespace:
                continue
            self._global_owners.append(namespace)
            self._global_names.append(name)
            queue.append(value := namespace.get(name))
            is_module = type(value) is ModuleType and not is_library_module(value.__name__)
            if is_module and depth < 2:
                self._record_globals(vars(value), names, queue, depth + 1)

    def _record_attribute(self, owner: Any, name: str) -> Any:
        self._attribute_owners.append(owner)
        self._attribute_names.append(name)
        return getattr(owner, name, None)


class _SavedState:
    """Shallow copies of what a guard has recorded."""

    def __init__(self, guard: PythonStateGuard) -> None:
        self._guard = guard
        self._contents = [_copy_contents(container) for container in guard._containers]
        self._lengths = list(map(len, guard._large_containers))
        self._cell_contents = [gc.get_referents(cell) for cell in guard._cells]
        attributes = zip(guard._attribute_owners, guard._attribute_names, strict=True)
        self._attributes = [(o, name, getattr(o, name, _MISSING)) for o, name in attributes]
        entries = zip(guard._global_owners, guard._global_names, strict=True)
        self._globals = [(owner, name, owner.get(name, _MISSING)) for owner, name in entries]

    def restore(self) -> None:
        guard = self._guard
        for container, contents in zip(guard._containers, self._contents, strict=True):
            _restore_contents(container, contents)
        for container, length in zip(guard._large_containers, self._lengths, strict=True):
            if isinstance(container, list):
                del container[length:]
        for cell, contents in zip(guard._cells, self._cell_contents, strict=True):
            if contents:
                cell.cell_contents = contents[0]
        for owner, name, value in self._attributes:
            if getattr(owner, name, _MISSING) is not value:
                delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
        for namespace, name, value in self._globals:
            if value is _MISSING:
                namespace.pop(name, None)
            else:
                namespace[name] = value
        for array, copy in guard._arrays:
            if array.flags.writeable:
                array[...] = copy
        for generator, state in guard._generators:
            _set_generator_state(generator, state)


class _TensorValue:
    """A tensor in a signature, compared by value."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __eq__(self, other: Any) -> bool:
        if not isinstance(other, _TensorValue) or self.tensor.device != other.tensor.device:
            return False
        return self.tensor is other.tensor or torch.equal(self.tensor, other.tensor)

    def __hash__(self) -> int:
        return hash(self.tensor.shape)


def _is_same_value(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return type(first) is type(second) and isinstance(first, _VALUE_TYPES) and bool(first == second)


def _is_opaque(value_type: type) -> bool:
    if issubclass(value_type, torch.nn.Module):  # torch.compile's wrapper too
        return False
    return issubclass(value_type, io.IOBase) or str(value_type.__module__).startswith(
        _OPAQUE_MODULES
    )


def _describe_type(value_type: type) -> Any:
    """torch creates a class for each module that has a parametrization."""
    if value_type.__module__ == torch.nn.utils.parametrize.__name__:
        return value_type.__name__, value_type.__bases__
    return value_type


@cache
def _list_names(code: CodeType) -> tuple[str, ...]:
    """Return the global and attribute names in `code` and in the functions that it defines."""
    nested = (_list_names(value) for value in code.co_consts if isinstance(value, CodeType))
    return tuple(dict.fromkeys(chain(code.co_names, *nested)))


def _list_slots(value_type: type) -> list[str]:
    return [
        name
        for base in value_type.__mro__
        if "__slots__" in vars(base)
        for name, value in vars(base).items()
        if isinstance(value, MemberDescriptorType)
    ]


def _list_instance_dict(value: Any) -> list[Any]:
    """Return `[vars(value)]`, or `[]`, without running a user's `__getattr__`."""
    with suppress(AttributeError, TypeError):
        return [object.__getattribute__(value, "__dict__")]
    return []


def _copy_contents(container: Any) -> list[Any]:
    return list(dict.items(container) if isinstance(container, dict) else container)


def _restore_contents(container: Any, contents: list[Any]) -> None:
    current = _copy_contents(container)
    if isinstance(container, dict):
        current, saved = list(chain(*current)), list(chain(*contents))
    else:
        saved = contents
    if len(current) == len(saved) and all(map(is_, current, saved)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in contents:
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _get_generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        name, key, *position = generator.get_state()
        return name, np.asarray(key).tolist(), *position
    return None if isinstance(generator, random.SystemRandom) else generator.getstate()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)
