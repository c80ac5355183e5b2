"""Hooks into a fit."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from dcl_fast.runs.records import Record


class Callback:
    """Override the hooks that you need. They run between rounds, on the caller's thread and stream.

    Attributes:
        state_key: Identifies this callback's state in a checkpoint. A class that does not set it
            gets its own name; set it to the old name when you rename the class.
    """

    state_key = "Callback"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "state_key" not in vars(cls):
            cls.state_key = cls.__name__

    def on_fit_start(self, trainer: Any) -> None:
        """Called before the first step of each fit."""

    def on_exchange(self, trainer: Any) -> None:
        """Called after each exchange."""

    def on_epoch_end(self, trainer: Any, record: Record) -> None:
        """Called with each log record before it is stored, so entries may be added to it."""

    def on_fit_end(self, trainer: Any) -> None:
        """Called after a fit that has not raised an error."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to keep in the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, before `on_fit_start`."""


class FunctionCallback(Callback):
    """Calls a function (trainer, record) with each log record."""

    state_key = "function"

    def __init__(self, function: Callable[[Any, Record], None]) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(
                f"a callback must be a dcl.Callback object or a function, got {function!r}"
            )
        self.on_epoch_end = function  # type: ignore[method-assign,assignment]


def overrides_hook(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def is_user_hook(callback: Callback, hook: str) -> bool:
    """Return whether the hook is defined outside dcl_fast, whose own hooks change no member."""
    return not str(getattr(getattr(callback, hook), "__module__", "")).startswith("dcl_fast.")


def index_by_state_key(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Count equal keys from 1, so that a state finds its callback when others are added."""
    counts, result = Counter[str](), {}
    for callback in callbacks:
        counts[callback.state_key] += 1
        result[f"{callback.state_key} {counts[callback.state_key]}"] = callback
    return result
