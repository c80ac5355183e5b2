"""DCL for a LightningModule that holds the K members."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch.optim import Optimizer

from dcl_fast.exchange.communicator import Communicator
from dcl_fast.integrations.members import DISTANCE, Where, find_members, refuse_sharding, remade

_PATIENCE = 16  # steps of the other optimizers


class DCLCallback(Callback):
    """Counts a step when all the members' weights that are in training have been updated once, and
    logs the members' distance as "dcl_distance".

    Args:
        members: The name of the module's ModuleList of members, or a function that returns them.
        options: The Communicator's, such as beta, every and extrapolate.
    """

    def __init__(self, members: Where, **options: Any) -> None:
        self._where, self._options = members, options
        self.communicator: Communicator | None = None
        self._saved: dict[str, Any] = {}
        self._updates: Counter[Optimizer] = Counter()
        self._hooks: list[Any] = []
        self._resting: set[int] = set()

    @property
    def state_key(self) -> str:
        return self._generate_state_key(members=self._where if isinstance(self._where, str) else "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy):
            refuse_sharding(type(trainer.strategy).__name__)
        members = list(find_members(pl_module, self._where))
        self.communicator = remade(self.communicator, members, self._options)
        if self._saved:
            self.communicator.load_state_dict(self._saved)
        tensors = [
            t for m in members for t in (m.values() if isinstance(m, Mapping) else m.parameters())
        ]
        # By storage, because a mapping may hold detached views of the parameters.
        self._storages = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self._watch(trainer.optimizers)
        if not self._hooks:
            raise ValueError("no optimizer holds the members' parameters")

    def _watch(self, optimizers: list[Optimizer]) -> None:
        """Optimizers that hold the same weights are alternatives, and form one team."""
        self._unwatch()
        self._watched = list(optimizers)
        teams: list[tuple[set[int], list[Optimizer]]] = []
        for optimizer in optimizers:
            held = (p for group in optimizer.param_groups for p in group["params"])
            if own := {p.untyped_storage().data_ptr() for p in held} & self._storages:
                self._hooks.append(optimizer.register_step_post_hook(self._count))
                team = [optimizer]
                for storages, others in [each for each in teams if each[0] & own]:
                    teams.remove((storages, others))
                    own, team = own | storages, team + others
                teams.append((own, team))
        self._teams = [team for _, team in teams]

    def _unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._updates.clear()
        self._resting.clear()

    def _count(self, optimizer: Optimizer, *_: Any) -> None:
        self._updates[optimizer] += 1

    def _steps(self) -> int:
        """Since the last call that found any. A team that has long been idle is not waited for."""
        counts = [max(self._updates[optimizer] for optimizer in team) for team in self._teams]
        idle = {i for i, count in enumerate(counts) if not count}
        self._resting = idle if max(counts, default=0) >= _PATIENCE else idle & self._resting
        steps = min((n for i, n in enumerate(counts) if i not in self._resting), default=0)
        if steps:
            self._updates.clear()
        return steps

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.optimizers != self._watched:
            self._watch(trainer.optimizers)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        assert self.communicator is not None
        steps = self._steps()
        for _step in range(steps):
            # Before the exchange, after which tightly coupled members are always equal.
            taken, period = self.communicator.steps, trainer.log_every_n_steps  # type: ignore[attr-defined]
            if trainer.loggers and period and (taken + 1) % period == 0:
                metrics = {DISTANCE: self.communicator.distance}
                for logger in trainer.loggers:
                    logger.log_metrics(metrics, taken)
            self.communicator.step()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self.communicator is not None
        pl_module.log(DISTANCE, self.communicator.distance, sync_dist=True)

    def on_train_end(self, *_: Any) -> None:
        self._saved = self.state_dict()
        self._unwatch()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def state_dict(self) -> dict[str, Any]:
        return self.communicator.state_dict() if self.communicator else self._saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self.communicator = state_dict, None
