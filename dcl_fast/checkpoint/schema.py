"""The keys of checkpoint.pt.

They are a stored format, and independent of any name in the code. To change one, increment FORMAT
and add a step to `migrations.py`. All values load with `weights_only=True`.
"""

from typing import Any, Literal, TypedDict

KIND = "dcl_fast checkpoint"
FORMAT = 3

SampleOrder = Literal["computed", "randperm"]


class PositionState(TypedDict):
    step: int  # within the epoch
    sample_count: int  # trained by the members of one process
    sample_order: SampleOrder
    # Since the last log record: its first learning rate, and what counts for throughput.
    interval_learning_rate: float | None
    interval_seconds: float
    interval_sample_count: int


class DivergenceState(TypedDict):
    initial_loss: float | None  # of the whole population
    initial_size: float | None  # None: measure it at the start of the fit
    previous_size: float
    recent_losses: list[float]


class MemberState(TypedDict):
    model: dict[str, Any]
    optimizer: Any  # its own state_dict; of a list of optimizers, {"optimizers": [...]}
    scheduler: Any  # its own state_dict, or None; of a list, {"schedulers": [...]}
    learning_rates: list[Any]  # by parameter group
    # At construction: "optimizer" (class names), "param_groups" and "scheduler". None if unknown.
    initial_config: dict[str, Any] | None
    module_counts: dict[str, int] | None  # of torch's own classes, at construction
    train_metrics: dict[str, Any]  # "sums" and "objects", since the last log record
    divergence: DivergenceState


class RankState(TypedDict):
    # "name", "reason", "job_key", "restart_count", and "options" with any of "block_size",
    # "is_batched" and "traced_shapes".
    executor: dict[str, Any]
    callbacks: dict[str, Any]  # by `Callback.state_key` and a count from 1, as "KeepBest 1"


class CouplingState(TypedDict):
    beta: float | list[float] | str
    every: int
    extrapolate: bool
    is_automatic: bool
    members_are_apart: bool
    generalization_gap: float | None
    reason: str
    probe_steps: list[int]  # the start and stop within the epoch


class TrainerState(TypedDict):
    """What the Trainer's components store and load."""

    epoch: int  # complete ones
    position: PositionState
    members: list[MemberState]
    ranks: list[RankState]
    communicator: dict[str, Any]  # Communicator.state_dict()
    coupling: CouplingState
    diverged: list[int]
    best: dict[str, Any] | None  # "model" and "record"
    keeps_best: bool  # a callback of the last fit kept `best` up to date
    started_apart: bool
    record: dict[str, Any] | None  # the last log record


class Checkpoint(TrainerState):
    kind: str
    format: int
    settings: dict[str, Any]  # what a resumed run must have in common with this one
    metadata: dict[str, Any]  # the user's
    precision: str | None  # None: the fastest of the device
    average: dict[str, Any] | None  # "model", and the indices of its "members"
