"""Saves and loads the checkpoints of a fit. Only rank 0 accesses the disk."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from dcl_fast.checkpoint.compatibility import describe_differences
from dcl_fast.checkpoint.files import save_checkpoint
from dcl_fast.checkpoint.run_directory import RunDirectory
from dcl_fast.checkpoint.schema import FORMAT, KIND, Checkpoint, MemberState, TrainerState
from dcl_fast.distributed import DistributedContext
from dcl_fast.serialization import to_json_values

_MAX_TIME_SHARE = 0.05  # of the run
_MIN_SECONDS_WITHOUT_RECORD = 60.0  # between checkpoints that come with no log record


class CheckpointManager:
    """A resumed run must have the `settings` and `metadata` of the stored one."""

    def __init__(
        self,
        directory: RunDirectory,
        distributed: DistributedContext,
        settings: dict[str, Any],
        metadata: Mapping[str, Any],
    ) -> None:
        self.directory, self._distributed, self.settings = directory, distributed, settings
        try:
            self._metadata = to_json_values(dict(metadata))
        except TypeError as error:
            raise TypeError(f"in metadata, {error}") from None
        self.start_timer()

    def load(self, validate: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """Return the last checkpoint, if there is one, with only this rank's members.

        `validate` is called on every rank, before the members are sent to their ranks.
        """
        members: list[MemberState] = []

        def load_without_members() -> Checkpoint | None:
            if checkpoint := self.directory.load_checkpoint():
                members.extend(checkpoint["members"])
                checkpoint["members"] = []
            return checkpoint

        if checkpoint := self._distributed.run_on_main(load_without_members):
            validate(checkpoint)
            checkpoint["members"] = self._distributed.scatter_from_main(members)
        return checkpoint

    def check_settings(self, checkpoint: Checkpoint) -> None:
        self.refuse_differences(
            describe_differences(checkpoint["settings"], self.settings),
            describe_differences(checkpoint["metadata"], self._metadata),
        )

    def refuse_differences(self, *descriptions: str) -> None:
        if message := "; ".join(filter(None, descriptions)):
            raise ValueError(f"cannot resume {self.directory.path}: {message}")

    def start_timer(self) -> None:
        self._last_save_time, self._save_seconds = monotonic(), 0.0

    def is_due(self, has_record: bool) -> bool:
        interval = self._save_seconds / _MAX_TIME_SHARE
        if not has_record:
            interval = max(interval, _MIN_SECONDS_WITHOUT_RECORD)
        return monotonic() - self._last_save_time >= interval

    def save(
        self,
        get_state: Callable[[], TrainerState],
        get_average: Callable[[], dict[str, Any] | None],
        precision: str,
    ) -> None:
        """The two functions are called here, so that their time counts as the checkpoint's."""
        start_time = monotonic()
        checkpoint: Checkpoint = {
            "kind": KIND,
            "format": FORMAT,
            "settings": self.settings,
            "metadata": self._metadata,
            "precision": precision,
            "average": get_average(),
            **get_state(),
        }
        path = self.directory.checkpoint_path
        self._distributed.run_on_main(lambda: save_checkpoint(checkpoint, path))
        self._last_save_time = monotonic()
        self._save_seconds = self._last_save_time - start_time
