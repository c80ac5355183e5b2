"""Deep Communication Learning: K networks that blend toward a weighted average as they train."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dcl_fast.exchange.communicator import Communicator
from dcl_fast.exchange.functional import communicate, communicate_flat, consensus

if TYPE_CHECKING:
    from dcl_fast.comparing.library import compare
    from dcl_fast.training.averaging import average
    from dcl_fast.training.callbacks.base import Callback
    from dcl_fast.training.callbacks.early_stopping import EarlyStopping, KeepBest
    from dcl_fast.training.trainer import Trainer
    from dcl_fast.vision.exported import load

__version__ = "0.2.0"
__all__ = [
    "Callback",
    "Communicator",
    "EarlyStopping",
    "KeepBest",
    "Trainer",
    "average",
    "communicate",
    "communicate_flat",
    "compare",
    "consensus",
    "load",
]

# These load further packages, so they are imported on first use.
_LAZY_MODULES = {
    "Callback": "training.callbacks.base",
    "EarlyStopping": "training.callbacks.early_stopping",
    "KeepBest": "training.callbacks.early_stopping",
    "Trainer": "training.trainer",
    "average": "training.averaging",
    "compare": "comparing.library",
    "load": "vision.exported",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'dcl_fast' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"dcl_fast.{_LAZY_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
