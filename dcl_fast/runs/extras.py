"""Packages that only some features need."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def optional(package: str, purpose: str) -> Any:
    if not find_spec(package):
        raise ModuleNotFoundError(f"{purpose} needs another package: pip install {package}")
    return import_module(package)
