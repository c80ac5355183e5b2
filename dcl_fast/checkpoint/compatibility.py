"""Compares the settings of two runs, to tell whether they are the same job."""

import textwrap
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from dcl_fast.checkpoint.schema import MemberState
from dcl_fast.optim.member import MemberOptimizer
from dcl_fast.serialization import describe_values

_CHANGE_TEMPLATE = "{} was {} and is now {}"


def describe_function(function: Any) -> Any:
    """Describe a loss or step by its name and options. An edit of its body does not show."""
    if isinstance(function, partial):
        return [describe_function(function.func), describe_values(function.keywords)]
    if not isinstance(function, nn.Module):
        return getattr(function, "__name__", type(function).__name__)
    options = {name: value for name, value in vars(function).items() if not name.startswith("_")}
    options |= dict(function.named_buffers(recurse=False)) | {"training": None}
    return [type(function).__name__, describe_values(options)]


def describe_differences(
    stored: Mapping[str, Any], current: Mapping[str, Any], template: str = _CHANGE_TEMPLATE
) -> str:
    """Return "" if there are none. A key that `stored` lacks is not a difference."""
    old, new = describe_values(dict(stored)), describe_values(dict(current))
    # Also by repr, because NaN is not equal to itself.
    names = (n for n in new if n in old and old[n] != new[n] and repr(old[n]) != repr(new[n]))
    return "; ".join(
        template.format(*_find_difference(name, old[name], new[name])) for name in names
    )


def describe_member_differences(
    state: MemberState,
    index: int,
    model: nn.Module,
    module_counts: dict[str, int],
    optimizer: MemberOptimizer,
) -> str:
    """A changed scheduler is no difference, unless it is one that follows the scores."""
    current = dict(optimizer.initial_config)
    stored = dict(state["initial_config"] or current)
    if not optimizer.plateau_schedulers:
        stored["scheduler"] = current["scheduler"] = None
    for name in ("param_groups", "scheduler"):  # other versions of torch have other keys
        stored[name], current[name] = _keep_common_keys(stored[name], current[name])
    stored["modules"], current["modules"] = state["module_counts"] or module_counts, module_counts
    parameter_names = dict(model.named_parameters()).keys()
    for description, tensors in ((stored, state["model"]), (current, model.state_dict())):
        description["network"] = {  # a buffer may change its shape
            name: tensor.shape if name in parameter_names else "present"
            for name, tensor in tensors.items()
        }
    return describe_differences(stored, current, f"member {index}'s {_CHANGE_TEMPLATE}")


def _keep_common_keys(stored: Any, current: Any) -> tuple[Any, Any]:
    """For two lists, drop from each dict the keys that its counterpart lacks."""
    if not stored or not current or len(stored) != len(current):
        return stored, current
    stored, current = list(stored), list(current)
    for i, (old, new) in enumerate(zip(stored, current, strict=True)):
        if isinstance(old, dict) and isinstance(new, dict):
            keys = [key for key in old if key in new]
            stored[i], current[i] = {key: old[key] for key in keys}, {key: new[key] for key in keys}
    return stored, current


def _format_value(value: Any) -> str:
    return textwrap.shorten(repr(value), 120, placeholder=" ...")


def _find_difference(name: str, old: Any, new: Any) -> tuple[str, str, str]:
    """Return the name of the first entry that differs, and its two values."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pair = next(pair for pair in zip(old, new, strict=True) if pair[0] != pair[1])
        if all(isinstance(element, dict) for element in pair):
            return _find_difference(name, *pair)
    if isinstance(old, dict) and isinstance(new, dict):
        key = next(key for key in (*new, *old) if old.get(key, ...) != new.get(key, ...))
        return _find_difference(f"{name}: {key}", old.get(key), new.get(key))
    return name, _format_value(old), _format_value(new)
