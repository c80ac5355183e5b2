"""Checks on the hyperparameters of an exchange, shared by every entry point."""

import operator
from collections.abc import Collection
from typing import Any

WEIGHTINGS = ("layer", "element", "uniform")
BACKENDS = ("auto", "native", "torch")


def check_int(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return operator.index(value)


def check_seed(seed: Any) -> int:
    """The kernel's key has 63 bits here, so that it also fits an op's `int` argument."""
    return check_int("seed", seed, 0) % 2**63


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return str(value)
