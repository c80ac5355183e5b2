"""Detects, while a step runs, what it does that a trace of its operators would omit.

Only code that is executed counts: a log call in a branch that is not taken has no effect here.
"""

import gc
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.python_state import PythonStateGuard, is_library_module
from dcl_fast.torch_internals import tree_leaves

# They read a tensor's values without dispatching an operator.
_VALUE_READS = frozenset(("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__"))
_TENSOR_CONSTRUCTORS = frozenset(("tensor", "as_tensor", "asarray", "new_tensor"))
_OUTPUT_FUNCTIONS = frozenset(("print", "write", "writelines"))
# These write as a part of importing or logging, or to report a warning once.
_MODULES_THAT_MAY_WRITE = ("importlib", "logging", "warnings", "_py_warnings")
# A call from user code into these reads or changes state that no snapshot covers.
_STATEFUL_MODULES = (
    *("dcl_fast.exchange", "dcl_fast.training"),
    *("multiprocessing", "queue", "socket"),
)


class _TrialAborted(BaseException):
    """Not an Exception, so that a handler in the user's code does not swallow it."""


class UntracedAccessMode(TorchFunctionMode):
    """Raises UnsupportedScheduleError for tensor operations that bypass the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _VALUE_READS:
            raise UnsupportedScheduleError(f"the step reads a tensor's values with {name}()")
        if name in _TENSOR_CONSTRUCTORS and _has_nested_tensor([*args, *kwargs.values()]):
            raise UnsupportedScheduleError(f"the step calls {name}() on a list of tensors")
        if name == "__set__" and func.__self__ is Tensor.data and args[1] is not args[0]:
            raise UnsupportedScheduleError("the step assigns to a tensor's .data")
        if name in ("as_strided", "as_strided_", "as_strided_copy"):
            offset = args[3] if len(args) > 3 else kwargs.get("storage_offset")
            if offset is not None:
                raise UnsupportedScheduleError(
                    f"cannot trace {name}(storage_offset={offset}): members share one storage"
                )
        return func(*args, **kwargs)


def _has_nested_tensor(arguments: list[Any]) -> bool:
    sequences = [argument for argument in arguments if isinstance(argument, list | tuple)]
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(sequences))


@contextmanager
def revert_python_state(guards: Sequence[PythonStateGuard]) -> Iterator[None]:
    """Undo what the block changes in `guards`, and then raise UnsupportedScheduleError."""
    for guard in guards:
        if guard.iterators:
            name = type(guard.iterators[0]).__name__
            raise UnsupportedScheduleError(f"a trial step could advance an iterator ({name})")
        guard.save()
    try:
        yield
    finally:
        changes = [guard.revert() for guard in guards]
    if any(changes):
        raise UnsupportedScheduleError("the step modifies Python state")


@contextmanager
def forbid_side_effects(allows_logging: bool = False) -> Iterator[None]:
    """Raise UnsupportedScheduleError in place of a call that prints, writes, logs, reads a clock
    or uses the Trainer. It watches the calls of this thread only.

    With `allows_logging`, a library can emit the warnings that it logs once.
    """
    reasons: list[str] = []

    def check_call(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            reason = _check_builtin_call(frame, function)
        elif event == "call":
            reason = _check_python_call(frame, allows_logging)
        else:
            return
        if reason:
            reasons.append(reason)
            raise _TrialAborted

    outer_profiler: Any = sys.getprofile()
    was_collecting = gc.isenabled()
    gc.disable()  # finalizers and gc.callbacks would be taken for a part of the step
    sys.setprofile(check_call)
    try:
        yield
    except _TrialAborted:
        pass
    finally:
        if outer_profiler is None or callable(outer_profiler):
            sys.setprofile(outer_profiler)
        else:  # cProfile before Python 3.12
            outer_profiler.enable()
        if was_collecting:
            gc.enable()
    if reasons:
        raise UnsupportedScheduleError(reasons[0])


def _get_module_name(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def _check_builtin_call(caller: FrameType, function: Any) -> str | None:
    name = function.__name__
    if name in _OUTPUT_FUNCTIONS:
        is_output = not _get_module_name(caller).startswith(_MODULES_THAT_MAY_WRITE)
        return f"the step calls {name}()" if is_output else None
    if function.__module__ == "time" and not is_library_module(_get_module_name(caller)):
        return f"the step calls time.{name}()"
    return None


def _check_python_call(frame: FrameType, allows_logging: bool) -> str | None:
    if frame.f_code is logging.Logger.handle.__code__:
        return None if allows_logging else "the step writes to a logger"
    module_name = _get_module_name(frame)
    if not module_name.startswith(_STATEFUL_MODULES):
        return None
    if is_library_module(_get_module_name(frame.f_back)):
        return None
    return f"the step uses {frame.f_code.co_name} of {module_name}"
