"""Several optimizers, or their schedulers, behind the interface of one."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any


def list_required_arguments(method: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(method).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def requires_closure(optimizer: Any) -> bool:
    return "closure" in list_required_arguments(optimizer.step)


class OptimizerList:
    """Optimizers of disjoint parameters, such as Muon with AdamW, stepped in order."""

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = list(optimizers)
        self._requires_closure = [requires_closure(optimizer) for optimizer in optimizers]

    def __getitem__(self, index: int) -> Any:
        return self.optimizers[index]

    def __len__(self) -> int:
        return len(self.optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def state(self) -> ChainMap[Any, Any]:
        # A copy of each table, because a lookup in a defaultdict would add an entry.
        return ChainMap(*(dict(getattr(optimizer, "state", {})) for optimizer in self.optimizers))

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        """`closure` goes to the optimizers that require one."""
        for optimizer, takes_closure in zip(self.optimizers, self._requires_closure, strict=True):
            if takes_closure:
                optimizer.step(closure)
            else:
                optimizer.step()

    def zero_grad(self, *arguments: Any, **options: Any) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(*arguments, **options)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)


class SchedulerList:
    """A scheduler for each optimizer of an OptimizerList.

    One scheduler over all their groups would not work for OneCycleLR, which sets `momentum` or
    `betas` according to the optimizer's class.
    """

    def __init__(self, schedulers: Sequence[Any]) -> None:
        self.schedulers = list(schedulers)

    def state_dict(self) -> dict[str, Any]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for scheduler, scheduler_state in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(scheduler_state)


def list_optimizers(optimizer: Any) -> list[Any]:
    return optimizer.optimizers if isinstance(optimizer, OptimizerList) else [optimizer]


def list_schedulers(scheduler: Any) -> list[Any]:
    if scheduler is None:
        return []
    return scheduler.schedulers if isinstance(scheduler, SchedulerList) else [scheduler]
