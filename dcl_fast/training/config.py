"""The validated arguments of a Trainer, and the length and intervals of a fit."""

from dataclasses import dataclass

import torch

from dcl_fast.exchange.options import check_choice, check_int

PRECISIONS = ("auto", "float32", "bfloat16")
MAX_MEMBER_COUNT = 4096
_STREAM_LOG_INTERVAL = 1000  # steps, unless log_every or eval_every is given


@dataclass
class TrainerConfig:
    member_count: int
    device: torch.device
    batch_size: int
    batches_per_step: int
    shares_batches: bool
    seed: int
    worker_count: int | None
    precision: str
    channels_last: bool | None
    shows_progress: bool

    def __post_init__(self) -> None:
        """Errors use the names of the Trainer's arguments."""
        if self.member_count > MAX_MEMBER_COUNT:
            raise ValueError(f"members must be at most {MAX_MEMBER_COUNT}, got {self.member_count}")
        self.batch_size = check_int("batch_size", self.batch_size, 1)
        self.batches_per_step = check_int("accumulate", self.batches_per_step, 1)
        self.seed = check_int("seed", self.seed, 0)
        if self.worker_count is not None:
            self.worker_count = check_int("lanes", self.worker_count, 1)
        check_choice("precision", self.precision, PRECISIONS)


@dataclass(frozen=True)
class TrainingIntervals:
    """All values count in `unit`."""

    unit: str  # "epochs" or "steps"
    end: int
    log_every: int | None
    eval_every: int | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        for name in ("log_every", "eval_every", "checkpoint_every"):
            if (value := getattr(self, name)) is not None:
                check_int(name, value, 1)

    @property
    def counts_steps(self) -> bool:
        return self.unit == "steps"

    def count_steps_until_event(self, step: int, is_stream: bool) -> int | None:
        """Return the steps until the next record, checkpoint or the end, if those count steps."""
        if not self.counts_steps:
            return None
        periods = filter(None, (*self._list_log_periods(is_stream), self.checkpoint_every))
        return min([self.end - step, *(period - step % period for period in periods)])

    def is_record_due(self, step: int, is_epoch_end: bool, is_stream: bool) -> bool:
        if not self.counts_steps:
            return is_epoch_end
        if is_epoch_end and not (self.log_every or self.eval_every):
            return True
        return any(step % period == 0 for period in self._list_log_periods(is_stream))

    def is_evaluation_due(self, count: int) -> bool:
        """This applies only together with a record."""
        return count % (self.eval_every or 1) == 0

    def is_checkpoint_due(self, count: int, is_epoch_end: bool) -> bool:
        has_advanced = is_epoch_end or self.counts_steps
        return bool(self.checkpoint_every and has_advanced and count % self.checkpoint_every == 0)

    def _list_log_periods(self, is_stream: bool) -> list[int]:
        periods = [period for period in (self.log_every, self.eval_every) if period]
        return [_STREAM_LOG_INTERVAL] if is_stream and not periods else periods
