"""Each member's own optimizer and scheduler, run as the user wrote them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from dcl_fast.optim.containers import list_optimizers, list_schedulers, requires_closure
from dcl_fast.optim.stock import is_stock_optimizer, is_stock_scheduler
from dcl_fast.serialization import describe_values
from dcl_fast.torch_internals import mark_optimizer_stepped, tree_map_only

# These keys of a parameter group select an implementation, and do not change the update.
_IMPLEMENTATION_KEYS = "params", "param_names", "fused", "foreach", "capturable"


class MemberOptimizer:
    """`optimizer` may be an OptimizerList, and `scheduler` a SchedulerList or None."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        self._model, self.optimizer = model, optimizer
        self.scheduler: Any = None
        parts = list_optimizers(optimizer)
        self.requires_closure = any(map(requires_closure, parts))
        groups = [
            {key: value for key, value in group.items() if key not in _IMPLEMENTATION_KEYS}
            for group in optimizer.param_groups
        ]
        # What a resumed run is compared with.
        self.initial_config: dict[str, Any] = {
            "optimizer": ", ".join(type(part).__name__ for part in parts),
            "param_groups": describe_values(groups),
            "scheduler": None,
        }
        self.refresh()

    def set_scheduler(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.initial_config["scheduler"] = [
            entry
            for part in list_schedulers(scheduler)
            for entry in (type(part).__name__, describe_values(part.state_dict()))
        ]

    def refresh(self) -> None:
        """Call this after user code may have added parameters or parameter groups."""
        optimized = set(self.list_parameters())
        self._other_parameters = [p for p in self._model.parameters() if p not in optimized]

    def list_parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    @property
    def plateau_schedulers(self) -> list[ReduceLROnPlateau]:
        return [s for s in list_schedulers(self.scheduler) if isinstance(s, ReduceLROnPlateau)]

    @property
    def interval_schedulers(self) -> list[Any]:
        """The schedulers that step at every step or epoch, without a score."""
        return [s for s in list_schedulers(self.scheduler) if not isinstance(s, ReduceLROnPlateau)]

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.requires_closure:
            self.optimizer.step(closure)
        else:
            self.optimizer.step()
        self.zero_grad()

    def zero_grad(self) -> None:
        """Also clear the gradients that no optimizer uses, which would count in a clipped norm."""
        self.optimizer.zero_grad()
        for parameter in self._other_parameters:
            parameter.grad = None

    def step_schedulers(self) -> None:
        for scheduler in self.interval_schedulers:
            scheduler.step()

    def match_state_strides(self) -> None:
        """Give state tensors their parameter's strides: fused kernels pair values by address."""
        for optimizer in list_optimizers(self.optimizer):
            if not isinstance(optimizer, torch.optim.Optimizer):
                continue
            for parameter, state in getattr(optimizer, "state", {}).items():
                if isinstance(parameter, Tensor) and isinstance(state, dict):
                    state.update({key: _match_strides(state[key], parameter) for key in state})

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            # An optimizer with its own state_dict may leave them out.
            "learning_rates": [group.get("lr") for group in self.optimizer.param_groups],
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "initial_config": self.initial_config,
        }

    def load_state_dict(self, state: Mapping[str, Any], scheduler_step_count: int) -> None:
        """A scheduler other than the stored one is stepped `scheduler_step_count` times instead."""
        stored_config = state["initial_config"] or self.initial_config
        is_new_scheduler = stored_config["scheduler"] != self.initial_config["scheduler"]
        initial_groups = [dict(group) for group in self.optimizer.param_groups]
        self._load_optimizer(state)
        if is_new_scheduler:
            for group, initial in zip(self.optimizer.param_groups, initial_groups, strict=False):
                group.clear()
                group.update(initial)
        if self.scheduler is None:
            return
        for optimizer in list_optimizers(self.optimizer):
            mark_optimizer_stepped(optimizer)
        if is_new_scheduler or state["scheduler"] is None:
            for _ in range(scheduler_step_count):
                self.step_schedulers()
            return
        self.scheduler.load_state_dict(state["scheduler"])
        for scheduler in self.interval_schedulers:
            if isinstance(scheduler, LambdaLR):
                _reapply_lambdas(scheduler)

    def _load_optimizer(self, state: Mapping[str, Any]) -> None:
        optimizer_state = state["optimizer"]
        if not all(map(is_stock_optimizer, list_optimizers(self.optimizer))):
            # A checkpoint is on the CPU, and only torch's own load_state_dict is known to move it.
            device = next(self._model.parameters()).device
            optimizer_state = tree_map_only(
                Tensor, lambda x: x.to(device if x.ndim else "cpu", copy=True), optimizer_state
            )
        self.optimizer.load_state_dict(optimizer_state)
        self.match_state_strides()
        for group, value in zip(self.optimizer.param_groups, state["learning_rates"], strict=False):
            if isinstance(value, float):
                group["lr"] = value


class OptimizerSet:
    """The optimizers of this process's members, by row.

    Attributes:
        scheduler_interval: "step" or "epoch"; None until the first fit sets it.
        has_uniform_schedulers: One factory made all schedulers, without `member` or `model`.
        has_scheduler_side_effects: A function of a stock scheduler was seen to change other state.
    """

    def __init__(
        self,
        members: Sequence[MemberOptimizer],
        scheduler_interval: str | None,
        has_uniform_schedulers: bool,
    ) -> None:
        self._members, self.scheduler_interval = members, scheduler_interval
        self.has_uniform_schedulers = has_uniform_schedulers
        self.has_scheduler_side_effects = False

    def __getitem__(self, row: int) -> MemberOptimizer:
        return self._members[row]

    def __iter__(self) -> Iterator[MemberOptimizer]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @property
    def schedules_by_step(self) -> bool:
        return self.scheduler_interval == "step"

    def list_user_objects(self) -> list[Any]:
        """Return the optimizers and schedulers that are not stock."""
        optimizers = [o for member in self for o in list_optimizers(member.optimizer)]
        schedulers = [s for member in self for s in list_schedulers(member.scheduler)]
        return [o for o in optimizers if not is_stock_optimizer(o)] + [
            s for s in schedulers if not is_stock_scheduler(s)
        ]

    def runs_user_code_in_step(self) -> bool:
        """Return whether an update may do more than change the parameters and learning rates."""
        for member in self:
            if not all(map(is_stock_optimizer, list_optimizers(member.optimizer))):
                return True
            schedulers = member.interval_schedulers if self.schedules_by_step else []
            if not all(map(is_stock_scheduler, schedulers)):
                return True
        return self.schedules_by_step and self.has_scheduler_side_effects

    def refresh(self) -> None:
        for member in self:
            member.refresh()

    def match_state_strides(self) -> None:
        for member in self:
            member.match_state_strides()

    def end_step(self, row: int) -> None:
        if self.schedules_by_step:
            self[row].step_schedulers()

    def end_epoch(self) -> list[Any]:
        """Step the schedulers that count epochs, and return them."""
        if self.schedules_by_step:
            return []
        for member in self:
            member.step_schedulers()
        return [scheduler for member in self for scheduler in member.interval_schedulers]

    def step_plateau_schedulers(
        self, record: Mapping[str, Any], prefix: str, indices: range
    ) -> list[Any]:
        """Pass each member's score in `record` to its plateau schedulers, and return those."""
        for member, index in zip(self, indices, strict=True):
            for scheduler in member.plateau_schedulers:
                name = "accuracy" if scheduler.mode == "max" else "loss"
                scheduler.step(record[f"{prefix}_{name}"][index])
        return [scheduler for member in self for scheduler in member.plateau_schedulers]


def _match_strides(value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor) or value.is_sparse or value.shape != parameter.shape:
        return value
    if parameter.is_contiguous() and value.is_contiguous():
        return value
    result = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
    return value if value.stride() == result.stride() else result.copy_(value)


def _reapply_lambdas(scheduler: LambdaLR) -> None:
    """The functions are not in the checkpoint, so they may have changed."""
    for i, group in enumerate(scheduler.optimizer.param_groups):
        learning_rate = scheduler.base_lrs[i] * scheduler.lr_lambdas[i](scheduler.last_epoch)
        if learning_rate != scheduler.get_last_lr()[i]:
            group["lr"] = learning_rate
