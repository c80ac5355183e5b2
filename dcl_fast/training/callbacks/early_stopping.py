"""Callbacks that monitor a score: to keep the best averaged network, and to stop early."""

import math
import re
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from dcl_fast.exchange.options import check_choice, check_int
from dcl_fast.runs.records import Record, filter_finite
from dcl_fast.training.callbacks.base import Callback

_MODE_PATTERNS = {
    "min": "loss|error|mse|rmse|mae|mape|nll|perplexity|ppl",
    "max": "accuracy|acc|f1|auc|auroc|r2|precision|recall|iou|dice",
}
_SCORE_PREFIXES = "average_", "val_", "ensemble_", "train_"


def resolve_mode(score_name: str, mode: str | None) -> str:
    """Return `mode`, or if that is None the one that `score_name` implies."""
    words = re.split(r"[\W_]+", score_name.lower())
    implied = [
        name
        for name, pattern in _MODE_PATTERNS.items()
        if any(re.fullmatch(pattern, word) for word in words)
    ]
    if mode is None and (len(implied) != 1 or {"neg", "negative"} & set(words)):
        raise ValueError(f"say whether '{score_name}' should fall or rise: mode='min' or 'max'")
    return check_choice("mode", mode or implied[0], tuple(_MODE_PATTERNS))


class KeepBest(Callback):
    """Keeps the averaged network of the best record, for `trainer.average(best=True)`.

    Args:
        monitor: A record's entry, such as "val_loss", where members' scores count by their mean.
            A score's own name, such as "loss", means the averaged network's.
        mode: "min" or "max". It may be omitted if the name implies it, as "loss" and "accuracy" do.
    """

    state_key = "KeepBest"
    keep_best = True

    def __init__(self, monitor: str = "loss", mode: str | None = None) -> None:
        self.monitor, self.mode = monitor, resolve_mode(monitor, mode)
        self.best: float | None = None

    def on_fit_start(self, trainer: Any) -> None:
        if count_best_keepers(trainer.callbacks) > 1:
            raise ValueError(
                "only one callback can keep the best network; pass keep_best=False to EarlyStopping"
            )
        has_validation_data = trainer.components.averaged_model.has_validation_data
        if not has_validation_data and not self.monitor.startswith("train_"):
            raise ValueError(
                f"{type(self).__name__} monitors '{self.monitor}' on validation data; pass "
                "val_data to fit, or monitor='train_loss'"
            )
        if trainer.steps == 0:  # it may have been used with another Trainer
            self.best = None

    def on_epoch_end(self, trainer: Any, record: Record) -> None:
        score = self._read_score(record)
        if score is not None and self._compute_improvement(score, self.best) > 0:
            self.best = score
            if self.keep_best:
                trainer.components.averaged_model.save_best(record)

    def state_dict(self) -> dict[str, Any]:
        return {"follows": [self.monitor, self.mode], "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["follows"] != (current := [self.monitor, self.mode]):
            raise ValueError(
                f"cannot resume: {type(self).__name__} monitored {state['follows']} and now "
                f"{current}"
            )
        self.best = state["best"]

    def _read_score(self, record: Record) -> float | None:
        """Return None for a record without an evaluation."""
        if "val_loss" not in record and not self.monitor.startswith("train_"):
            return None
        value = record.get(f"average_{self.monitor}", record.get(self.monitor))
        if value is None:
            names = ", ".join(name for name in record if name.startswith(_SCORE_PREFIXES))
            raise ValueError(f"there is no score '{self.monitor}' to monitor; there are {names}")
        return fmean(filter_finite(value)) if isinstance(value, list) else float(value)

    def _compute_improvement(self, score: float, baseline: float | None) -> float:
        if not math.isfinite(score):
            return -math.inf
        if baseline is None:
            return math.inf
        return baseline - score if self.mode == "min" else score - baseline


def count_best_keepers(callbacks: Iterable[Callback]) -> int:
    return sum(isinstance(callback, KeepBest) and callback.keep_best for callback in callbacks)


class EarlyStopping(KeepBest):
    """Ends a fit once a score has stopped improving, and keeps the best averaged network.

    Args:
        monitor, mode: As for `KeepBest`.
        patience: Consecutive evaluations without an improvement, after which the fit ends.
        min_delta: An improvement counts if it is larger than this.
        keep_best: Whether to keep the best averaged network.
    """

    state_key = "EarlyStopping"

    def __init__(
        self,
        monitor: str = "loss",
        patience: int = 5,
        *,
        min_delta: float = 0.0,
        mode: str | None = None,
        keep_best: bool = True,
    ) -> None:
        super().__init__(monitor, mode)
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, got {min_delta}")
        self.patience, self.min_delta = check_int("patience", patience, 1), min_delta
        self.keep_best, self._is_resumed = keep_best, False
        self.wait_count = 0
        self._baseline: float | None = None  # the score of the last improvement that counted

    @property
    def stopped(self) -> bool:
        """Whether `patience` evaluations have passed without an improvement."""
        return self.wait_count >= self.patience

    def on_fit_start(self, trainer: Any) -> None:
        super().on_fit_start(trainer)
        if trainer.steps == 0:
            self._baseline, self.wait_count = None, 0
        # A resumed run ends where the unbroken one did. A further fit asks for more steps.
        if self.stopped and self._is_resumed:
            trainer.stop()
        elif self.stopped:
            self.wait_count = 0
        self._is_resumed = False

    def on_epoch_end(self, trainer: Any, record: Record) -> None:
        super().on_epoch_end(trainer, record)
        if (score := self._read_score(record)) is None:
            return
        self.wait_count += 1
        if self._compute_improvement(score, self._baseline) > self.min_delta:
            self._baseline, self.wait_count = score, 0
        if self.stopped:
            trainer.stop()

    def on_fit_end(self, trainer: Any) -> None:
        if (
            self.stopped
            and trainer.config.shows_progress
            and trainer.components.distributed.rank == 0
        ):
            line = f"Stopped early, as {self.monitor!a} gained nothing"
            line += f" in {self.wait_count} evaluations"
            if self.keep_best and (best := trainer.summary.get("best")):
                line += f"; the best average is of epoch {best['epoch']}, step {best['steps']}"
            print(line, flush=True)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"to_beat": self._baseline, "waited": self.wait_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._baseline, self.wait_count, self._is_resumed = state["to_beat"], state["waited"], True
