"""Beta as users give it: one number, one for each member, or a function that returns either."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from dcl_fast.distributed import MemberShard

Betas = float | tuple[float, ...]  # for all members, or one for each
GivenBeta = float | Sequence[float] | Tensor | Callable[..., Any]


def _is_list(beta: Any) -> bool:
    return isinstance(beta, list | tuple) or getattr(beta, "ndim", 0) > 0


def _number(beta: Any, label: str) -> float:
    if isinstance(beta, bool) or not hasattr(beta, "__float__") or _is_list(beta):
        raise TypeError(f"{label} must be a number from 0 to 1, got {beta!r}")
    if not 0 <= float(beta) <= 1:
        raise ValueError(f"{label} must be from 0 to 1, got {beta!r}")
    return float(beta)


def _numbers(beta: Any, label: str) -> Betas:
    if _is_list(beta):
        return tuple(_number(each, f"{label}[{member}]") for member, each in enumerate(beta))
    return _number(beta, label)


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # a built-in, such as a dict's __getitem__
        return []


class Beta:
    """A function is given the steps so far. If it has a parameter named `member`, it is called for
    each member with that one's index, and gets the steps only if it has another parameter."""

    def __init__(self, given: GivenBeta) -> None:
        self.given = given if callable(given) else _numbers(given, "beta")
        self._names = _parameters(given) if callable(given) else []

    @property
    def is_function(self) -> bool:
        return callable(self.given)

    def is_always(self, value: float) -> bool:
        """Whether every member is known to have this beta at every step."""
        return set(self.given) == {value} if isinstance(self.given, tuple) else self.given == value

    def describe(self) -> float | list[float] | str:
        """A plain value, for comparing two runs."""
        if callable(self.given):
            return "a function"
        return list(self.given) if isinstance(self.given, tuple) else self.given

    def at(self, steps: int, shard: MemberShard) -> Betas:
        """For this process's members. A list may cover those, or the members of all processes."""
        betas = self._call(self.given, steps, shard) if callable(self.given) else self.given
        if isinstance(betas, float) or len(betas) == len(shard.local_indices):
            return betas
        if len(betas) != shard.member_count:
            here = (
                f", {len(shard.local_indices)} of them here"
                if len(shard.local_indices) < shard.member_count
                else ""
            )
            raise ValueError(
                f"beta has {len(betas)} values, but there are {shard.member_count} members{here}"
            )
        return betas[shard.local_indices.start : shard.local_indices.stop]

    def _call(self, function: Callable[..., Any], steps: int, shard: MemberShard) -> Betas:
        if "member" not in self._names:
            return _numbers(function(steps), f"beta({steps})")
        others = [name for name in self._names if name != "member"]
        # A parameter with a default, as in `lambda member, base=base`, is not for the steps.
        signature = inspect.signature(function).parameters
        wanted = [n for n in others if n == "steps" or signature[n].default is signature[n].empty]
        offer = dict.fromkeys(wanted[:1], steps)
        return tuple(
            _number(function(member=member, **offer), f"beta(member={member})")
            for member in shard.local_indices
        )


def check_extrapolation(beta: Beta, weighting: str) -> None:
    if weighting == "element":
        raise ValueError(
            "extrapolate cannot serve weighting='element': that consensus leans toward zero, and "
            "the lean would be stretched at every exchange. Use 'layer' or 'uniform'"
        )
    if not beta.is_always(1):
        raise ValueError(
            f"extrapolate needs beta=1, got {beta.describe()}: it measures the members' moves "
            "from common weights, which they have only after a full blend"
        )
