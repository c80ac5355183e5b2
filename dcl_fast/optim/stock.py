"""Recognizes stock optimizers and schedulers, which touch only parameters and their own state.

Anything else is user code: it may change what the next forward pass computes.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from dcl_fast.torch_internals import get_child_schedulers, has_step_hooks, is_scheduler_wrapper


def is_stock_optimizer(optimizer: Any) -> bool:
    """Return whether it is exactly a class of torch.optim, with no hook and no patched method."""
    optimizer_class, attributes = type(optimizer), getattr(optimizer, "__dict__", {})
    if getattr(torch.optim, optimizer_class.__name__, None) is not optimizer_class:
        return False
    if "step" in attributes and not is_scheduler_wrapper(attributes["step"], optimizer_class):
        return False
    return "zero_grad" not in attributes and not has_step_hooks(optimizer)


def is_stock_scheduler(scheduler: Any) -> bool:
    """Return whether it consists of classes of torch or dcl_fast, with no patched method."""
    return all(
        type(part).__module__.startswith((lr_scheduler.__name__, "dcl_fast."))
        and vars(part).keys().isdisjoint(("step", "get_lr"))
        for part in iterate_scheduler_tree(scheduler)
    )


def iterate_scheduler_tree(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for child in get_child_schedulers(scheduler):
        yield from iterate_scheduler_tree(child)


def list_scheduler_functions(scheduler: Any) -> list[Any]:
    """Return the functions that a stock scheduler was given, such as those of a LambdaLR."""
    return [
        function
        for part in iterate_scheduler_tree(scheduler)
        for value in vars(part).values()
        for function in (value if isinstance(value, list) else [value])
        if callable(function)
    ]
