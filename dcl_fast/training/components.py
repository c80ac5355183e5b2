"""The stateful parts of a Trainer, and the checkpoint entries that each one owns."""

from dataclasses import dataclass, field
from typing import Any

import torch

from dcl_fast.checkpoint.files import to_storable
from dcl_fast.checkpoint.schema import (
    MemberState,
    PositionState,
    RankState,
    SampleOrder,
    TrainerState,
)
from dcl_fast.distributed import DistributedContext
from dcl_fast.execution.selection import ExecutorSelector
from dcl_fast.objective.metrics import MetricAccumulator
from dcl_fast.optim.member import OptimizerSet
from dcl_fast.population.members import MemberSet
from dcl_fast.runs.records import Record
from dcl_fast.serialization import to_json_values
from dcl_fast.training.averaged_model import AveragedModel
from dcl_fast.training.callbacks.base import Callback, index_by_state_key
from dcl_fast.training.callbacks.early_stopping import count_best_keepers
from dcl_fast.training.communicator import TrainerCommunicator
from dcl_fast.training.coupling import CouplingController
from dcl_fast.training.divergence import DivergenceDetector


@dataclass
class Progress:
    """The run's position in its data, and its log. The Communicator counts the steps."""

    epoch: int = 0  # complete ones
    step: int = 0  # within the epoch
    sample_count: int = 0  # trained by this process's members
    sample_order: SampleOrder = "computed"
    # Since the last record: its first learning rate, and what counts for throughput.
    interval_learning_rate: float | None = None
    interval_seconds: float = 0.0
    interval_sample_count: int = 0
    history: list[Record] = field(default_factory=list)
    summary: Record = field(default_factory=dict)
    should_stop: bool = False

    @property
    def started_epoch_count(self) -> int:
        return self.epoch + 1 if self.step else self.epoch

    def append_record(self, record: Record) -> None:
        if self.history:  # alpha is large, and metrics.jsonl keeps it
            self.history[-1].pop("alpha", None)
        self.history.append(record)

    def state_dict(self) -> PositionState:
        return {
            "step": self.step,
            "sample_count": self.sample_count,
            "sample_order": self.sample_order,
            "interval_learning_rate": self.interval_learning_rate,
            "interval_seconds": self.interval_seconds,
            "interval_sample_count": self.interval_sample_count,
        }

    def load_state_dict(self, epoch: int, state: PositionState) -> None:
        self.epoch, self.step = epoch, state["step"]
        self.sample_count, self.sample_order = state["sample_count"], state["sample_order"]
        self.interval_learning_rate = state["interval_learning_rate"]
        self.interval_seconds = state["interval_seconds"]
        self.interval_sample_count = state["interval_sample_count"]


@dataclass(frozen=True, eq=False, repr=False)
class Components:
    distributed: DistributedContext
    members: MemberSet
    optimizers: OptimizerSet
    train_metrics: MetricAccumulator
    communicator: TrainerCommunicator
    coupling: CouplingController
    divergence: DivergenceDetector
    selector: ExecutorSelector
    averaged_model: AveragedModel
    callbacks: list[Callback]
    progress: Progress

    def state_dict(self, diverged: list[int]) -> TrainerState:
        """All ranks must call this. Only rank 0's result has the members."""
        progress, averaged_state = self.progress, self.averaged_model.state_dict()
        callbacks = index_by_state_key(self.callbacks)
        rank_state: RankState = {
            "executor": self.selector.state_dict(),
            "callbacks": {key: callback.state_dict() for key, callback in callbacks.items()},
        }
        return {
            "epoch": progress.epoch,
            "position": progress.state_dict(),
            "members": self.distributed.gather_to_main(self._get_member_states()),
            "ranks": self.distributed.gather_to_main([to_storable(rank_state)]),
            "communicator": to_storable(self.communicator.state_dict()),
            "coupling": self.coupling.state_dict(),
            "diverged": diverged,
            "best": averaged_state["best"],
            "keeps_best": count_best_keepers(self.callbacks) > 0,
            "started_apart": averaged_state["started_apart"],
            "record": to_json_values(progress.history[-1]) if progress.history else None,
        }

    def load_state_dict(self, state: TrainerState) -> None:
        """`state["members"]` must be those of this rank."""
        members, step = state["members"], state["communicator"]["steps"]
        rank_state = state["ranks"][self.distributed.rank % len(state["ranks"])]
        self.distributed.run_on_all(lambda: self._load_user_objects(state, rank_state))
        metric_states = [member["train_metrics"] for member in members]
        self.train_metrics.load_state_dict(metric_states, self.members.device)
        self.divergence.load_state_dict([member["divergence"] for member in members])
        is_diverged = [index in state["diverged"] for index in self.members.indices]
        self.members.diverged_mask.copy_(torch.tensor(is_diverged))
        self.averaged_model.load_state_dict(state)
        self.communicator.load_state_dict(state["communicator"])
        self.selector.load_state_dict(rank_state["executor"])
        self.progress.load_state_dict(state["epoch"], state["position"])
        record = state["record"]
        self.coupling.record_distance(
            record["distance"] if record and record["steps"] == step else None
        )

    def _get_member_states(self) -> list[MemberState]:
        metric_states, divergence_states = (
            self.train_metrics.state_dict(),
            self.divergence.state_dict(),
        )
        states: list[Any] = [
            {
                "model": model.state_dict(),
                **self.optimizers[row].state_dict(),
                "module_counts": self.members.initial_module_counts[row],
                "train_metrics": metric_states[row],
                "divergence": divergence_states[row],
            }
            for row, model in enumerate(self.members.models)
        ]
        return [to_storable(state) for state in states]

    def _load_user_objects(self, state: TrainerState, rank_state: RankState) -> None:
        self.coupling.load_state_dict(state["coupling"])
        by_step = self.optimizers.schedules_by_step
        scheduler_step_count = state["communicator"]["steps"] if by_step else state["epoch"]
        for row, member in enumerate(state["members"]):
            self.members.models[row].load_state_dict(member["model"])
            self.optimizers[row].load_state_dict(member, scheduler_step_count)
        for key, callback in index_by_state_key(self.callbacks).items():
            if callback_state := rank_state["callbacks"].get(key):
                callback.load_state_dict(callback_state)
