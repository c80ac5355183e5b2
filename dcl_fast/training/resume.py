"""Checks that a checkpoint is of the same job, and loads it into a Trainer's components."""

from dcl_fast.checkpoint.compatibility import describe_member_differences
from dcl_fast.checkpoint.files import check_storable
from dcl_fast.checkpoint.manager import CheckpointManager
from dcl_fast.checkpoint.schema import Checkpoint
from dcl_fast.optim.containers import list_optimizers
from dcl_fast.optim.stock import is_stock_optimizer
from dcl_fast.training.callbacks.base import index_by_state_key
from dcl_fast.training.components import Components
from dcl_fast.training.config import TrainingIntervals


def check_states_storable(components: Components) -> None:
    """Raise before training for a user's object whose state a checkpoint could not hold."""
    member, callbacks = components.optimizers[0], index_by_state_key(components.callbacks)
    objects = {f"the callback {key}": callback for key, callback in callbacks.items()}
    if member.scheduler is not None:
        objects["the scheduler"] = member.scheduler
    for optimizer in list_optimizers(member.optimizer):
        if not is_stock_optimizer(optimizer):
            objects[f"the optimizer {type(optimizer).__name__}"] = optimizer
    for subject, value in objects.items():
        if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
            raise TypeError(f"{subject} needs state_dict() and load_state_dict() for out=")
        check_storable(value.state_dict(), f"the state_dict of {subject}")


def resume_run(
    components: Components, manager: CheckpointManager, intervals: TrainingIntervals
) -> Checkpoint | None:
    """Return the loaded checkpoint, or None if there is none yet."""

    def validate(checkpoint: Checkpoint) -> None:
        if components.coupling.accepts(checkpoint["coupling"]):
            for name in ("beta", "every", "extrapolate"):
                manager.settings[name] = checkpoint["settings"][name]
        manager.check_settings(checkpoint)
        count = checkpoint["communicator"]["steps"]
        if not intervals.counts_steps:
            count = checkpoint["epoch"] + (1 if checkpoint["position"]["step"] else 0)
        if count > intervals.end:
            length = f"{intervals.end} {intervals.unit}"
            raise ValueError(f"cannot resume {manager.directory.path} to {length}: it has {count}")

    if (checkpoint := manager.load(validate)) is None:
        return None
    components.distributed.run_on_all(lambda: _check_members(components, manager, checkpoint))
    components.load_state_dict(checkpoint)
    step, progress = components.communicator.steps, components.progress
    records = components.distributed.run_on_main(lambda: manager.directory.read_records(step))
    progress.history = []
    for record in records or filter(None, [checkpoint["record"]]):
        progress.append_record(record)
    return checkpoint


def _check_members(
    components: Components, manager: CheckpointManager, checkpoint: Checkpoint
) -> None:
    members = components.members
    for row, state in enumerate(checkpoint["members"]):
        manager.refuse_differences(
            describe_member_differences(
                state,
                members.indices[row],
                members.models[row],
                members.initial_module_counts[row],
                components.optimizers[row],
            )
        )
