"""The training loop of one fit: rounds of steps, with log records and checkpoints between them.

A round is the steps up to the next exchange, or to whatever else is due before it.
"""

import math
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from dcl_fast.checkpoint.files import to_storable
from dcl_fast.checkpoint.manager import CheckpointManager
from dcl_fast.data.factory import BatchFactory
from dcl_fast.data.source import IndexedSource
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.profile import profile_step
from dcl_fast.optim.stock import is_stock_scheduler, list_scheduler_functions
from dcl_fast.runs.records import Record, create_summary
from dcl_fast.seeding import derive_seed, seed_generators
from dcl_fast.training.callbacks.runner import CallbackRunner
from dcl_fast.training.components import Components
from dcl_fast.training.config import TrainingIntervals
from dcl_fast.training.coupling import DISTANCE_TOLERANCE
from dcl_fast.training.evaluation import evaluate, transpose_scores
from dcl_fast.training.generalization import measure_generalization_gap

_MAX_ROUND_STEP_COUNT = 256  # so that `stop` need not wait for a rare exchange
_WARMUP_STEP_COUNT = 3  # these allocate, compile and capture, so they do not count for throughput
_RANK_POLL_INTERVAL = 100  # steps after which the ranks agree on whether to stop or save


class TrainingLoop:
    def __init__(
        self,
        components: Components,
        context: ExecutionContext,
        intervals: TrainingIntervals,
        validation_batches: BatchFactory | None,
        callbacks: CallbackRunner,
        checkpoints: CheckpointManager | None,
    ) -> None:
        self._components, self._context, self._intervals = components, context, intervals
        self._validation_batches, self._callbacks = validation_batches, callbacks
        self._checkpoints = checkpoints
        self._communicator, self._progress = components.communicator, components.progress
        self._distributed, self._source = components.distributed, context.source
        self._executor_stack = ExitStack()
        self._first_step = self._communicator.steps

    def run(self, exit_stack: ExitStack) -> None:
        exit_stack.enter_context(self._executor_stack)
        self._start_fit()
        exit_stack.callback(self._components.coupling.record_versions)
        history, is_last = self._progress.history, self._count >= self._intervals.end
        has_record = bool(history) and history[-1]["steps"] == self._communicator.steps
        if has_record and self._callbacks.has_hook("on_fit_start"):
            is_last |= self._poll_ranks(has_record=False)[0]
        if is_last and not has_record:  # resumed at its end, from a checkpoint without a record
            self._run_due_events(0, is_epoch_end=False)
        while not is_last:
            step_count = self._run_round()
            is_last = self._run_due_events(step_count, self._source.is_epoch_end)
        self._end_fit()

    @property
    def _count(self) -> int:
        """The run's length so far, in the unit of the intervals."""
        return self._communicator.steps if self._intervals.counts_steps else self._progress.epoch

    @property
    def _can_evaluate(self) -> bool:
        """Only validation data shows that a user's step can handle eval mode."""
        return self._context.objective.step is None or self._validation_batches is not None

    def _start_fit(self) -> None:
        components, communicator = self._components, self._communicator
        self._example = self._source.get_example(is_full_size=True)
        self._distributed.run_on_all(self._select_executor)
        self._callbacks.log_collectively("on_fit_start")
        self._call_hook("on_fit_start")
        components.coupling.detect_edits()
        if communicator.steps == 0:
            components.averaged_model.started_apart = communicator.distance > DISTANCE_TOLERANCE
        self._prepare_executor()
        components.divergence.start_fit(self._executor, communicator.layers, self._example.batch)
        if self._checkpoints:
            self._checkpoints.start_timer()
        self._start_time = self._read_clock()

    def _end_fit(self) -> None:
        components, progress = self._components, self._progress
        best = components.averaged_model.best
        progress.summary = create_summary(progress.history, progress.epoch, best and best["record"])
        progress.summary |= {
            "coupling": components.coupling.describe(),
            "device": str(self._context.device),
            "schedule": components.selector.name,
            "precision": self._context.objective.precision,
        }
        self._callbacks.log_collectively("on_fit_end")

    def _select_executor(self, restart_reason: str | None = None) -> None:
        self._executor = self._components.selector.select_executor(
            self._context, self._executor_stack, self._communicator.steps, restart_reason
        )
        self._callbacks.log("on_executor_selected", self._executor)

    def _prepare_executor(self) -> None:
        """Replace the executor if user code has made it invalid."""
        if not (reason := self._executor.prepare()):
            return
        context = self._context
        self._executor_stack.close()
        context.profile = profile_step(
            context.members,
            context.optimizers,
            context.objective,
            self._source.get_example(),
            [context.objective.memory_format],
            self._can_evaluate,
        )
        self._select_executor(reason)

    def _call_hook(self, hook: str, *arguments: Any) -> None:
        if not self._callbacks.has_hook(hook):
            return
        context = self._context
        self._executor.synchronize_members()
        seed_generators(derive_seed(context.seed, hook, self._communicator.steps), context.device)
        self._callbacks.call(hook, *arguments)
        if self._callbacks.has_user_hook(hook):
            context.optimizers.refresh()
            self._executor.notify_change(by_user_code=True)

    def _read_clock(self) -> float:
        if (device := self._context.device).type != "cpu":
            torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def _count_epochs(self) -> int:
        """Return the epochs of the whole run. Of a stream, only the current one is known."""
        intervals, progress = self._intervals, self._progress
        if not intervals.counts_steps:
            return intervals.end
        if not (steps_per_epoch := self._source.steps_per_epoch):
            return progress.epoch + 1
        step_count = progress.step + intervals.end - self._communicator.steps
        return progress.epoch + math.ceil(step_count / steps_per_epoch)

    def _run_round(self) -> int:
        """Return the number of steps."""
        coupling, source, progress = self._components.coupling, self._source, self._progress
        communicator, epoch_count = self._communicator, self._count_epochs()
        if progress.step == 0 and communicator.steps > self._first_step:
            source.seek(progress.epoch, 0)
            if not source.is_resident:  # a dataset's or sampler's set_epoch may have run
                self._executor.notify_change(by_user_code=True)
        self._prepare_executor()
        if progress.interval_learning_rate is None:
            self._executor.synchronize_members()
            group = self._context.optimizers[0].optimizer.param_groups[0]
            progress.interval_learning_rate = (
                math.nan if group.get("lr") is None else float(group["lr"])
            )
        end_step = coupling.start_round(
            progress.epoch + 1, progress.step, epoch_count, source.steps_per_epoch
        )
        self._callbacks.log("on_progress")
        batches = source.take_steps(self._limit_round(end_step))
        step_count = batches.step_count
        self._executor.train(batches, communicator.steps, step_count == communicator.every)
        has_exchanged = self._exchange_if_due(step_count)
        progress.sample_count += batches.sample_count
        progress.interval_sample_count += batches.sample_count
        progress.step = step = progress.step + step_count
        if source.is_epoch_end:
            progress.epoch, progress.step = progress.epoch + 1, 0
        if has_exchanged and self._callbacks.has_hook("on_exchange"):
            with coupling.watch_exchange_callbacks():
                self._call_hook("on_exchange")
        coupling.end_round(step, epoch_count, self._measure_generalization_gap)
        self._callbacks.log("on_progress")
        return step_count

    def _limit_round(self, end_step: int | None) -> int:
        if not self._components.divergence.has_initial_loss:
            return 1
        is_stream = self._source.steps_per_epoch is None
        limits = (
            _MAX_ROUND_STEP_COUNT,
            self._communicator.steps_until_exchange,
            end_step and end_step - self._progress.step,
            self._intervals.count_steps_until_event(self._communicator.steps, is_stream),
        )
        return min(filter(None, limits))

    def _exchange_if_due(self, step_count: int) -> bool:
        communicator, divergence = self._communicator, self._components.divergence
        if not divergence.has_initial_loss:
            divergence.record_initial_loss()
        if step_count < communicator.steps_until_exchange:
            return communicator.advance(step_count, checks_addresses=True)
        if not communicator.is_idle:
            divergence.mask_members(self._executor, communicator.layers)
        return communicator.advance(step_count, self._executor.pop_address_check())

    def _measure_generalization_gap(self, steps: range) -> float:
        context = self._context
        if not isinstance(context.source, IndexedSource) or not self._can_evaluate:
            return math.inf
        seed_generators(derive_seed(context.seed, "evaluate"), context.device)
        self._executor.notify_change(by_user_code=False)
        objective = replace(context.objective, metrics={}, is_compiled=False)
        return measure_generalization_gap(context.members, objective, context.source, steps)

    def _run_due_events(self, step_count: int, is_epoch_end: bool) -> bool:
        """Log, evaluate and save whatever is due after a round. Return whether the fit is over."""
        intervals, progress, step = self._intervals, self._progress, self._communicator.steps
        is_last = self._count >= intervals.end
        if is_epoch_end and not is_last and self._source.is_exhausted(progress.epoch):
            is_last = True
            message = f"the stream ran dry after {step} steps, and gave nothing in another epoch"
            warnings.warn(message, stacklevel=2)
        is_stream = self._source.steps_per_epoch is None
        is_record_due = intervals.is_record_due(step, is_epoch_end, is_stream)
        should_save = intervals.is_checkpoint_due(self._count, is_epoch_end)
        if (
            self._distributed.world_size == 1
            or step % _RANK_POLL_INTERVAL < step_count
            or self._callbacks.has_hook("on_exchange")
        ):
            should_stop, is_save_overdue = self._poll_ranks(has_record=False)
            is_last, should_save = is_last or should_stop, should_save or is_save_overdue
        if is_epoch_end or is_record_due or is_last or should_save:
            progress.interval_seconds += self._read_clock() - self._start_time
            is_last = self._run_events(is_epoch_end, is_record_due, should_save, is_last)
            self._start_time = self._read_clock()
        elif step - step_count < self._first_step + _WARMUP_STEP_COUNT <= step:
            progress.interval_seconds, progress.interval_sample_count = 0, 0
            self._start_time = self._read_clock()
        return is_last

    def _run_events(
        self, is_epoch_end: bool, is_record_due: bool, should_save: bool, is_last: bool
    ) -> bool:
        """Return whether the fit is over, which a callback may decide."""
        optimizers, executor = self._context.optimizers, self._executor
        executor.synchronize_members()
        record, diverged = None, []
        if is_record_due or is_last or should_save:
            # User code ends the steps that this check can cover, so it must come before any.
            is_required = is_last or self._callbacks.has_user_hook("on_epoch_end")
            self._distributed.run_on_all(partial(executor.verify_steps, is_required))
            diverged = self._list_diverged()
        if is_record_due or is_last:
            record = self._create_record(diverged)
            is_evaluation_due = is_record_due and self._intervals.is_evaluation_due(self._count)
            if is_evaluation_due or is_last:
                self._evaluate(record)
            if is_evaluation_due if self._validation_batches else is_record_due:
                prefix = "val" if self._validation_batches else "train"
                indices = self._context.members.indices
                self._notify_schedulers(optimizers.step_plateau_schedulers(record, prefix, indices))
        if is_epoch_end:
            self._notify_schedulers(optimizers.end_epoch())
        if record:
            should_stop, is_save_overdue = self._publish_record(record)
            is_last |= should_stop
            should_save |= is_save_overdue or len(self._progress.history) == 1
        if should_save or is_last:
            self._distributed.run_on_all(
                partial(executor.verify_steps, bool(self._checkpoints) or is_last)
            )
            self._save_checkpoint(diverged, has_record=record is not None)
        self._components.averaged_model.clear_cache()
        return is_last

    def _notify_schedulers(self, schedulers: list[Any]) -> None:
        """Tell the executor that these schedulers have stepped."""
        if schedulers:
            is_user_code = any(
                not is_stock_scheduler(scheduler) or list_scheduler_functions(scheduler)
                for scheduler in schedulers
            )
            self._executor.notify_change(is_user_code)

    def _poll_ranks(self, has_record: bool) -> tuple[bool, bool]:
        """Return whether any rank should stop, and whether rank 0 finds a checkpoint due."""
        checkpoints = None if self._intervals.checkpoint_every else self._checkpoints
        is_overdue = checkpoints is not None and checkpoints.is_due(has_record)
        answers = self._distributed.all_gather(lambda: (self._progress.should_stop, is_overdue))
        return any(should_stop for should_stop, _ in answers), answers[0][1]

    def _list_diverged(self) -> list[int]:
        communicator = self._communicator
        diverged = self._components.divergence.list_diverged(self._executor, communicator.layers)
        if len(diverged) == self._source.sharding.member_count:
            raise FloatingPointError(
                f"every member reached NaN or Inf in epoch {self._progress.started_epoch_count}, "
                f"by step {communicator.steps}; try a lower learning rate, or clip the gradients. "
                "Any earlier checkpoint is kept"
            )
        return diverged

    def _create_record(self, diverged: list[int]) -> Record:
        communicator, progress, context = self._communicator, self._progress, self._context
        concatenate, beta = self._distributed.concatenate, communicator.beta
        scores = concatenate(context.train_metrics.compute_and_reset())
        sample_count = progress.interval_sample_count / len(context.members) * len(scores)
        record = {
            "epoch": progress.started_epoch_count,
            "steps": communicator.steps,
            "lr": progress.interval_learning_rate,
            "beta": beta if isinstance(beta, float) else concatenate(list(beta)),
            "every": communicator.every,
            "extrapolate": communicator.extrapolate,
            "seconds": progress.interval_seconds,
            "images_per_second": sample_count / progress.interval_seconds,
            "diverged": diverged,
            "distance": communicator.distance,
            **transpose_scores("train", scores, diverged),
        }
        progress.interval_learning_rate = None
        progress.interval_seconds, progress.interval_sample_count = 0.0, 0
        if (alpha := communicator.alpha) is not None:
            by_layer = zip(*concatenate(alpha.T.tolist()), strict=True)
            record["alpha"] = {
                name: [float(f"{share:.5g}") for share in shares]
                for name, shares in zip(communicator.layer_names, by_layer, strict=True)
            }
        return record

    def _evaluate(self, record: Record) -> None:
        if self._validation_batches and "val_loss" not in record:
            self._executor.prepare()  # an invalid executor evaluates eagerly
            batches, averaged_model = self._validation_batches, self._components.averaged_model
            record |= evaluate(self._executor, batches, record["diverged"], averaged_model)

    def _publish_record(self, record: Record) -> tuple[bool, bool]:
        """Pass `record` to the callbacks and loggers. Return the result of `_poll_ranks`."""
        components = self._components
        self._progress.append_record(record)
        components.coupling.record_distance(record["distance"])
        if self._callbacks.has_hook("on_epoch_end"):
            self._call_hook("on_epoch_end", record)
            components.averaged_model.clear_cache()  # a callback may have changed the members
            components.coupling.detect_edits()
            record |= {name: x.tolist() for name, x in record.items() if hasattr(x, "tolist")}
        should_stop, is_save_overdue = self._poll_ranks(has_record=True)
        if should_stop:
            self._evaluate(record)
        self._callbacks.log_collectively("on_record", record)
        return should_stop, is_save_overdue

    def _save_checkpoint(self, diverged: list[int], has_record: bool) -> None:
        averaged_model = self._components.averaged_model

        def get_average() -> dict[str, Any] | None:
            model = averaged_model.cached
            if model is None and has_record:
                model = averaged_model.try_compute()
            if model is None:
                return None
            indices = [i for i in range(self._source.sharding.member_count) if i not in diverged]
            return to_storable({"model": model.state_dict(), "members": indices})

        if self._checkpoints:
            get_state = partial(self._components.state_dict, diverged)
            self._checkpoints.save(get_state, get_average, self._context.objective.precision)
