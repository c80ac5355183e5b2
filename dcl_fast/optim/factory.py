"""Calls the user's optimizer and scheduler factories, and validates their results."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dcl_fast.optim.containers import (
    OptimizerList,
    SchedulerList,
    list_optimizers,
    list_required_arguments,
    list_schedulers,
)
from dcl_fast.optim.member import MemberOptimizer


def create_default_optimizer(parameters: list[Tensor], model: nn.Module) -> Optimizer:
    """SGD, with neither momentum nor weight decay for sparse gradients, which would become dense.

    It is not fused: the fused kernel takes no sparse gradient and no parameter that is unfrozen
    later, and before torch 2.14 it skips most 16-bit weights on a CPU.
    """
    embeddings = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = {embedding.weight: None for embedding in embeddings if embedding.sparse}
    groups: list[dict[str, Any]] = [{"params": [p for p in parameters if p not in sparse]}]
    if sparse:
        groups.append({"params": list(sparse), "momentum": 0, "nesterov": False, "weight_decay": 0})
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9, nesterov=True, weight_decay=1e-4)


def call_factory(factory: Callable[..., Any], *arguments: Any, **optional: Any) -> Any:
    """Call `factory(*arguments)`, with those of `optional` that it has parameters for.

    If its first parameter is one of `optional`, as in `lambda model: ...`, then `arguments` go to
    its other required parameters, if there are any.
    """
    names = list(inspect.signature(factory).parameters)
    keywords = {name: optional[name] for name in names if name in optional}
    if names and names[0] in optional:
        required = [name for name in list_required_arguments(factory) if name not in optional]
        return factory(**keywords, **dict(zip(required, arguments, strict=False)))
    return factory(*arguments, **keywords)


def depends_on_member(factory: Callable[..., Any] | None) -> bool:
    names = inspect.signature(factory).parameters if factory else ()
    return "member" in names or "model" in names


def create_member_optimizer(
    model: nn.Module,
    index: int,
    optimizer_factory: Callable[..., Any],
    scheduler_factory: Callable[..., Any] | None,
    metric_names: Collection[str],
) -> MemberOptimizer:
    optimizer = call_factory(optimizer_factory, list(model.parameters()), member=index, model=model)
    is_list = isinstance(optimizer, list | tuple)
    _check_optimizers(list(optimizer) if is_list else [optimizer], model)
    member = MemberOptimizer(model, OptimizerList(optimizer) if is_list else optimizer)
    if scheduler_factory is None:
        return member
    results = (
        call_factory(scheduler_factory, part, member=index, model=model)
        for part in list_optimizers(member.optimizer)
    )
    if schedulers := [scheduler for scheduler in results if scheduler is not None]:
        scheduler = SchedulerList(schedulers) if is_list else schedulers[0]
        for part in list_schedulers(scheduler):
            _check_scheduler(part, metric_names)
        member.set_scheduler(scheduler)
    return member


def _check_optimizers(optimizers: list[Any], model: nn.Module) -> None:
    optimized: set[Tensor] = set()
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if not all(hasattr(optimizer, method) for method in ("step", "zero_grad", "param_groups")):
            raise TypeError(f"optimizer= must return an optimizer or a list of them, got a {name}")
        if all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval")):
            raise TypeError(
                f"the optimizer {name} swaps its own copy of the weights in train() and eval(), "
                "which an exchange would not reach; use one without those modes"
            )
        parameters = {p for group in optimizer.param_groups for p in group["params"]}
        if not optimized.isdisjoint(parameters):
            raise ValueError(
                f"optimizer= returned a list in which {name} has a parameter of an earlier "
                "optimizer; give each parameter to one of them"
            )
        optimized |= parameters
    if optimized.isdisjoint(model.parameters()):
        raise ValueError("optimizer= must make an optimizer of the parameters that it is given")


def _check_scheduler(scheduler: Any, metric_names: Collection[str]) -> None:
    name = type(scheduler).__name__
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict")):
        raise TypeError(f"scheduler= must return one scheduler, got a {name}")
    if not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        if required := list_required_arguments(scheduler.step):
            raise TypeError(
                f"the scheduler {name} needs `{required[0]}` for its step(), as timm's do; use "
                "one of torch.optim.lr_scheduler's"
            )
    elif scheduler.mode == "max" and "accuracy" not in metric_names:
        raise ValueError(
            f"{name} in max mode follows the metric named 'accuracy', and there is none; in "
            "min mode it follows the loss"
        )
