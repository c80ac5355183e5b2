"""The callbacks that a fit adds for its output: progress lines, files, plots and TensorBoard."""

import sys
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from dcl_fast.checkpoint.run_directory import RunDirectory
from dcl_fast.devices import uses_tf32_convolutions
from dcl_fast.execution.base import Executor
from dcl_fast.runs.extras import optional
from dcl_fast.runs.files import write_text
from dcl_fast.runs.records import Record, filter_finite, format_score, select_entries
from dcl_fast.serialization import to_json_values
from dcl_fast.training.callbacks.base import Callback
from dcl_fast.training.config import TrainingIntervals


class LoggingCallback(Callback):
    """Reads the run and never changes it. It is called on rank 0 only.

    `on_fit_start` comes before the user's callbacks, and `on_fit_end` while the run directory is
    still locked.
    """

    def on_executor_selected(self, trainer: Any, executor: Executor) -> None:
        pass

    def on_progress(self, trainer: Any) -> None:
        """Called before and after each round."""

    def on_record(self, trainer: Any, record: Record) -> None:
        """Called with each log record, once the user's callbacks have added their entries."""

    def close(self) -> None:
        """Called at the end of a fit, also after an error."""


class ProgressLogger(LoggingCallback):
    """Prints a progress bar on a terminal, and plain lines anywhere."""

    def __init__(self, intervals: TrainingIntervals, step: int, total_steps: int | None) -> None:
        self._intervals, self._step = intervals, step
        self._bar = tqdm(total=total_steps, initial=step, unit="step", leave=False, disable=None)
        self._schedule = self._coupling = ""

    def on_executor_selected(self, trainer: Any, executor: Executor) -> None:
        context, selector = executor.context, trainer.components.selector
        if selector.name == self._schedule:
            return
        self._schedule, sharding = selector.name, context.source.sharding
        members = "1 member" if sharding.member_count == 1 else f"{sharding.member_count} members"
        if sharding.distributed.world_size > 1:
            members += f" in {sharding.distributed.world_size} processes"
        precision, schedule = context.objective.precision, selector.name
        is_float32_cnn = precision == "float32" and context.profile.has_convolution
        if is_float32_cnn and uses_tf32_convolutions(context.device):
            precision += " with TF32 convolutions"
        if executor.workers.count > 1:
            schedule += f" with {executor.workers.count} lanes"
        self._print(
            f"{members} on {context.device}, {precision}, schedule {schedule}: {selector.reason}"
        )

    def on_progress(self, trainer: Any) -> None:
        components = trainer.components
        self._bar.update(trainer.steps - self._step)
        self._step, coupling = trainer.steps, components.coupling
        if trainer.members == 1 or coupling.is_probing:
            return
        if (description := coupling.describe_config()) == self._coupling:
            return
        prefix = "now " if self._coupling else ""
        if trainer.steps == 0:
            prefix = (
                f"start {'apart' if components.averaged_model.started_apart else 'together'} and "
            )
        self._print(f"Members {prefix}{coupling.describe()}")
        self._coupling = description

    def on_record(self, trainer: Any, record: Record) -> None:
        self._print(format_record(record, self._intervals))

    def close(self) -> None:
        self._bar.close()

    def _print(self, line: str) -> None:
        tqdm.write(line)
        sys.stdout.flush()


class RunDirectoryWriter(LoggingCallback):
    """Writes `files`, metrics.jsonl and summary.json. It must be the last callback, because the
    summary marks a finished run."""

    def __init__(self, directory: RunDirectory, files: Mapping[str, str]) -> None:
        self._directory, self._files = directory, files

    def on_fit_start(self, trainer: Any) -> None:
        self._directory.start_run(trainer.steps)
        for name, text in self._files.items():
            write_text(self._directory.path / name, text)

    def on_record(self, trainer: Any, record: Record) -> None:
        self._directory.append_record(record)

    def on_fit_end(self, trainer: Any) -> None:
        self._directory.write_summary(trainer.summary)


class PlotWriter(LoggingCallback):
    """Writes curves.png and alpha.png. `axis` is the entry of a record on the x axis."""

    def __init__(self, directory: Path, axis: str) -> None:
        self._directory, self._axis = directory, axis

    def on_fit_end(self, trainer: Any) -> None:
        from dcl_fast.runs.plots import plot_run  # matplotlib is slow to import

        plot_run(trainer.history, self._directory, self._axis)


class TensorBoardLogger(LoggingCallback):
    """`axis` is the entry of a record that becomes TensorBoard's step."""

    def __init__(self, directory: Path, axis: str) -> None:
        optional("tensorboard", "logging to TensorBoard")
        self._directory, self._axis = directory, axis
        self._writer: Any = None

    def on_fit_start(self, trainer: Any) -> None:
        from torch.utils.tensorboard import SummaryWriter

        count = trainer.steps if self._axis == "steps" else trainer.epoch
        self._writer = SummaryWriter(self._directory / "tensorboard", purge_step=count + 1)

    def on_record(self, trainer: Any, record: Record) -> None:
        record = to_json_values(record)
        scalars = {name: value for name, value in record.items() if isinstance(value, float)}
        for name, value in record.items():
            if name.startswith(("train_", "val_")) and isinstance(value, list):
                scalars[name] = fmean(filter_finite(value))
        for layer, shares in record.get("alpha", {}).items():
            scalars[f"largest_alpha/{layer}"] = max(shares)
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, record[self._axis])
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def format_record(record: Record, intervals: TrainingIntervals) -> str:
    position = f"step {record['steps']}" if intervals.counts_steps else f"epoch {record['epoch']}"
    parts = [f"{position}/{intervals.end}"]
    if "val_loss" in record:
        parts.append(f"held out: {_format_validation(record)}")
    parts.append(f"training: {_format_means(_read_scores(record, 'train_'))}")
    parts.append(f"{record['images_per_second']:,.0f} samples/s")
    if record["diverged"]:
        parts.append(f"diverged and left out: members {record['diverged']}")
    return " | ".join(parts)


def _format_validation(record: Record) -> str:
    """Show all scores of the average, and the first score of the members and the ensemble."""
    average, members = _read_scores(record, "average_"), _read_scores(record, "val_")
    if not average:
        return f"members {_format_means(members)}"
    parts = [f"average {_format_means(average)}"]
    if len(record["val_loss"]) > 1:
        name, values = next(iter(members.items()))
        low, high = format_score(name, min(values)), format_score(name, max(values))
        spread = "" if low == high else f" ({low} to {high})"
        parts.append(f"members {_format_means({name: values})}{spread}")
        for value in _read_scores(record, "ensemble_").get(name, ()):
            parts.append(f"ensemble {format_score(name, value)}")
    return "; ".join(parts)


def _read_scores(record: Record, prefix: str) -> dict[str, list[float]]:
    """Return finite values by name, with the loss last. A callback may have added any entries."""
    scores = {}
    for name, value in select_entries(record, prefix).items():
        values = value if isinstance(value, list) else [value]
        if all(isinstance(element, float) for element in values):
            scores[name.removeprefix(prefix)] = filter_finite(values)
    return dict(sorted(scores.items(), key=lambda item: item[0] == "loss"))


def _format_means(scores: dict[str, list[float]]) -> str:
    return ", ".join(
        f"{name if name.isprintable() else ascii(name)} {format_score(name, fmean(values))}"
        for name, values in scores.items()
    )
