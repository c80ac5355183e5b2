"""The Trainer: validates its arguments, creates its components, and sets up each fit."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dcl_fast.checkpoint.compatibility import describe_differences, describe_function
from dcl_fast.checkpoint.manager import CheckpointManager
from dcl_fast.checkpoint.run_directory import RunDirectory
from dcl_fast.data.factory import LoaderConfig, create_batch_source, create_evaluation_batches
from dcl_fast.data.order import RandpermOrder, ShuffledOrder
from dcl_fast.data.source import BatchSource, IndexedSource, ShardingConfig
from dcl_fast.devices import get_fastest_precision, resolve_device
from dcl_fast.distributed import DistributedContext, MemberShard
from dcl_fast.exchange.beta import Beta, Betas, GivenBeta
from dcl_fast.exchange.members import Include
from dcl_fast.exchange.options import WEIGHTINGS, check_choice, check_int
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.profile import StepProfile, list_memory_formats, profile_step
from dcl_fast.execution.selection import ExecutorSelector
from dcl_fast.objective.metrics import MetricAccumulator
from dcl_fast.objective.objective import ScoreFunction, StepFunction
from dcl_fast.optim.factory import create_default_optimizer, depends_on_member
from dcl_fast.optim.member import OptimizerSet
from dcl_fast.runs.records import Record
from dcl_fast.seeding import fork_generators
from dcl_fast.training.averaged_model import AveragedModel, are_far_apart
from dcl_fast.training.callbacks.base import Callback, FunctionCallback
from dcl_fast.training.callbacks.logging import (
    LoggingCallback,
    PlotWriter,
    ProgressLogger,
    RunDirectoryWriter,
    TensorBoardLogger,
)
from dcl_fast.training.callbacks.runner import CallbackRunner
from dcl_fast.training.communicator import ExchangeConfig, TrainerCommunicator
from dcl_fast.training.components import Components, Progress
from dcl_fast.training.config import TrainerConfig, TrainingIntervals
from dcl_fast.training.construction import create_members, create_objective, has_cuda_float32_rnn
from dcl_fast.training.coupling import CouplingController
from dcl_fast.training.divergence import DivergenceDetector
from dcl_fast.training.inference import Forward
from dcl_fast.training.loop import TrainingLoop
from dcl_fast.training.prediction import Predictor
from dcl_fast.training.resume import check_states_storable, resume_run

_DEFAULT_EPOCH_COUNT = 20


class Trainer:
    """Trains K members side by side, with an exchange every few steps.

    Unless it is given `beta`, `every` or `extrapolate`, it chooses how tightly to couple them.

    `make_model`, `optimizer` and `scheduler` are also given `member=` (its index) if they have a
    parameter of that name, and the last two `model=`. `optimizer` may take `model` alone.

    Args:
        make_model: Returns a new network. It is called under each member's seed.
        members: K, over all processes.
        beta, every, extrapolate: The Communicator's. If only some are given, the others are the
            paper's (beta 0.1, every 10), or with `extrapolate=True` beta 1 and every 2.
        shared_init: Call `make_model` under one seed for all members. Default: yes, unless beta is
            0, or is below 1 and the members share their batches.
        optimizer: Parameters -> an optimizer, or a list of them for disjoint parameters. Default:
            SGD with learning rate 0.05, Nesterov momentum 0.9 and weight decay 1e-4.
        scheduler: Optimizer -> learning-rate scheduler. It is called for each optimizer of a list.
        scheduler_interval: When the scheduler steps: "epoch" or "step". Default: "step" if the
            first fit is given `steps`.
        loss: (output, target) -> mean loss. Default: cross-entropy.
        metrics: Names -> (output, target) -> batch mean, or torchmetrics objects. Default:
            accuracy, with cross-entropy.
        step: (model, batch) -> loss, or a dict of scalars with "loss". Replaces loss and metrics.
        accumulate: Batches in one step, whose gradient is that of their joint mean loss.
        callbacks: Callback objects, or functions (trainer, record) to call with each record.
        schedule: "auto", "sequential", "threads", "traced", "vmap", "streams" or "graphs".
        lanes: The number of threads or CUDA streams. Default: one a core up to 16, or 8 streams.
        precision: "float32", or "bfloat16" (autocast over float32 weights). "auto" is float32,
            or on a resume the run's own.
        channels_last: Default: on for convolutional networks that a trial pass shows accept it.
        compile: Run the step through torch's compiler, once for all members.
        group: A torch.distributed group to spread the members over.

    `weighting`, `include` and `backend` are the Communicator's.
    """

    def __init__(
        self,
        make_model: Callable[..., nn.Module],
        members: int = 8,
        beta: GivenBeta | None = None,
        every: int | None = None,
        weighting: str = "layer",
        *,
        extrapolate: bool | None = None,
        optimizer: Callable[..., Optimizer | Sequence[Optimizer]] = create_default_optimizer,
        scheduler: Callable[..., Any] | None = None,
        scheduler_interval: str | None = None,
        loss: ScoreFunction = F.cross_entropy,
        metrics: Mapping[str, ScoreFunction] | None = None,
        step: StepFunction | None = None,
        clip_grad_norm: float | None = None,
        accumulate: int = 1,
        callbacks: Iterable[Callback | Callable[["Trainer", Record], None]] = (),
        batch_size: int = 128,
        shared_batches: bool = False,
        shared_init: bool | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        schedule: str = "auto",
        lanes: int | None = None,
        precision: str = "auto",
        channels_last: bool | None = None,
        compile: bool = False,
        include: Include = None,
        backend: str = "auto",
        group: Any = None,
        progress: bool = True,
    ) -> None:
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError("make_model must be a function or class that returns a new network")
        device = resolve_device(device)
        distributed = DistributedContext(group, device)
        self.config = config = TrainerConfig(
            member_count=check_int("members", members, distributed.world_size),
            device=device,
            batch_size=batch_size,
            batches_per_step=accumulate,
            shares_batches=shared_batches,
            seed=seed,
            worker_count=lanes,
            precision=precision,
            channels_last=channels_last,
            shows_progress=progress,
        )
        exchange = ExchangeConfig.from_arguments(beta, every, extrapolate)
        exchange.validate(check_choice("weighting", weighting, WEIGHTINGS))
        betas = Beta(exchange.beta)
        betas.at(1, MemberShard(range(members), members))  # raises before any member is built
        if shared_init is None:
            # Members with equal weights and batches would stay equal. At beta 1 they do anyway.
            shared_init = betas.is_always(1) or not (shared_batches or betas.is_always(0))
        if scheduler_interval is not None:
            check_choice("scheduler_interval", scheduler_interval, ("epoch", "step"))
        selector = ExecutorSelector(schedule, device)
        callback_list = [c if isinstance(c, Callback) else FunctionCallback(c) for c in callbacks]
        objective = create_objective(config, loss, metrics, step, clip_grad_norm, compile)
        member_set, member_optimizers = create_members(
            config, distributed, make_model, shared_init, optimizer, scheduler, objective.metrics
        )
        self._objective = replace(objective, keeps_rnns_in_float32=has_cuda_float32_rnn(member_set))
        options = {"weighting": weighting, "include": include, "group": group, "backend": backend}
        communicator = TrainerCommunicator(member_set, exchange, seed=seed, **options)
        communicator.is_automatic = config.member_count > 1 and beta is every is extrapolate is None
        self.components = Components(
            distributed,
            member_set,
            OptimizerSet(member_optimizers, scheduler_interval, not depends_on_member(scheduler)),
            MetricAccumulator(len(member_set), objective.stateful_metrics),
            communicator,
            CouplingController(communicator, member_set.models, distributed),
            DivergenceDetector(member_set, distributed),
            selector,
            AveragedModel(
                member_set, communicator, distributed, self._objective, config.batch_size
            ),
            callback_list,
            Progress(),
        )
        self._last_source: BatchSource | None = None
        self._directory_fingerprint: tuple[Path, Any] | None = None  # as the last fit left it

    @property
    def models(self) -> list[nn.Module]:
        """This process's members."""
        return list(self.components.members.models)

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        """One for each of `models`. A list of optimizers is wrapped in one, and can be indexed."""
        return [member.optimizer for member in self.components.optimizers]

    @property
    def communicator(self) -> TrainerCommunicator:
        return self.components.communicator

    @property
    def callbacks(self) -> list[Callback]:
        return self.components.callbacks

    @property
    def members(self) -> int:
        """K, over all processes."""
        return self.config.member_count

    @property
    def device(self) -> torch.device:
        return self.config.device

    @property
    def precision(self) -> str:
        return self._objective.precision

    @property
    def epoch(self) -> int:
        """Complete epochs so far."""
        return self.components.progress.epoch

    @property
    def steps(self) -> int:
        """Steps so far."""
        return self.communicator.steps

    @property
    def history(self) -> list[Record]:
        """All log records so far."""
        return self.components.progress.history

    @property
    def summary(self) -> Record:
        """The results of the last fit, as in summary.json."""
        return self.components.progress.summary

    @property
    def beta(self) -> Betas:
        """The communicator's."""
        return self.communicator.beta

    @beta.setter
    def beta(self, value: GivenBeta) -> None:
        self.communicator.beta = value

    def stop(self) -> None:
        """End the fit after this round, with a last record, evaluation and checkpoint."""
        self.components.progress.should_stop = True

    def average(self, data: Any = None, *, best: bool = False) -> nn.Module:
        """Return the mean of the members that have not diverged, as a new network in eval mode.

        Args:
            data: Refits BatchNorm, in place of a sample of the last fit's training data.
            best: Return the average that `EarlyStopping` or `KeepBest` has kept instead.
        """
        averaged_model = self.components.averaged_model
        if best:
            if data is not None:
                raise ValueError("the best network has its statistics already; pass no data")
            return averaged_model.load_best()
        if are_far_apart(distance := self.communicator.distance, averaged_model.started_apart):
            warnings.warn(
                f"the members are far apart (distance {distance:.2f}), so their average may be "
                "much worse than each of them",
                stacklevel=2,
            )
        return averaged_model.compute(data)

    def predict(self, data: Any, of: str = "average", *, forward: Forward | None = None) -> Any:
        """Return the outputs for all samples in their order, on the CPU.

        Args:
            data: A tensor of inputs, or what `fit` takes, with or without targets.
            of: "average", "best", "ensemble", or "members" for [members, samples, ...].
            forward: (model, batch) -> output, where a batch is not just the model's arguments.
        """
        check_choice("of", of, ("average", "best", "ensemble", "members"))
        predictor = Predictor(self.components, data, forward)
        if of == "members":
            return predictor.predict_members()
        if of == "ensemble":
            return predictor.predict_ensemble()
        return predictor.predict_model(self.average(best=of == "best"))

    def fit(
        self,
        train_data: Any,
        val_data: Any = None,
        epochs: int | None = None,
        *,
        steps: int | None = None,
        batch_size: int | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        checkpoint_every: int | None = None,
        eval_every: int | None = None,
        log_every: int | None = None,
        workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        tensorboard: bool = False,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, str] | None = None,
    ) -> list[Record]:
        """Train for `epochs` more epochs or `steps` more steps, and return all records so far.

        Args:
            train_data, val_data: A Dataset, an IterableDataset or a DataLoader, of
                (input, ..., target) tuples or of dicts.
            epochs: Default: 20, unless `steps` is given.
            steps: In place of `epochs`. The intervals below then count steps too.
            out: A run directory for metrics, checkpoints, plots and the summary.
            resume: Continue from the checkpoint in `out`, if there is one, to that length in all.
            checkpoint_every: Default: as often as costs under 5%, inside a long epoch too.
            eval_every: Default: with every record. The last record always has an evaluation.
            log_every: Steps between records. Default: `eval_every`, or else an epoch.
            batch_size, workers, collate_fn: For data that is not a DataLoader already.
            tensorboard: Also log to `out`/tensorboard.
            metadata: Plain values to keep in the checkpoint. A resumed run must pass the same.
            files: Texts by file name, to put in the run directory once training can start.
        """
        if epochs is not None and steps is not None:
            raise ValueError("give epochs or steps, not both")
        if steps is None and log_every is not None:
            raise ValueError("log_every counts steps, so it needs steps= in place of epochs")
        if out is None and (resume or tensorboard or checkpoint_every):
            raise ValueError(
                "resume, checkpoint_every and tensorboard need a run directory: pass out="
            )
        if isinstance(train_data, DataLoader) and (batch_size or workers or collate_fn):
            raise ValueError("a DataLoader has its own batch_size, workers and collate_fn")
        unit, length = ("epochs", epochs) if steps is None else ("steps", steps)
        end = check_int(unit, _DEFAULT_EPOCH_COUNT if length is None else length, 1)
        intervals = TrainingIntervals(unit, end, log_every, eval_every, checkpoint_every)
        config, components = self.config, self.components
        batch_size = check_int(
            "batch_size", config.batch_size if batch_size is None else batch_size, 1
        )
        loader_config = LoaderConfig(
            batch_size, config.device, check_int("workers", workers, 0), collate_fn
        )
        source = create_batch_source(train_data, loader_config, self._get_sharding())
        validation_batches = None
        if val_data is not None:
            validation_config = loader_config.override_from(train_data)
            validation_batches = create_evaluation_batches(val_data, validation_config)
        if length is None and source.steps_per_epoch is None:
            raise ValueError("train_data has no length; pass steps=, or epochs= if it is finite")
        directory = None if out is None else RunDirectory(out)
        loggers = _create_file_loggers(directory, intervals, tensorboard, files or {})
        components.progress.should_stop = False
        if components.optimizers.scheduler_interval is None:
            components.optimizers.scheduler_interval = "epoch" if steps is None else "step"

        with ExitStack() as exit_stack:
            if config.device.type == "cuda":
                exit_stack.enter_context(torch.cuda.device(config.device))
            exit_stack.enter_context(fork_generators(config.device))
            exit_stack.enter_context(torch.enable_grad())
            settings, checkpoints = self._agree_on_settings(source, intervals), None
            if directory:
                components.distributed.run_on_main(
                    lambda: self._lock(directory, resume, exit_stack)
                )
                checkpoints = CheckpointManager(
                    directory, components.distributed, settings, metadata or {}
                )
                check_states_storable(components)
            if not (checkpoints and resume and self._resume(checkpoints, intervals)):
                source = self._continue_source(source)
            if not resume:
                intervals = replace(
                    intervals, end=end + (self.epoch if steps is None else self.steps)
                )
            has_validation_data = validation_batches is not None
            components.averaged_model.start_fit(
                train_data, loader_config, source, has_validation_data, exit_stack
            )
            context = self._create_context(source, has_validation_data, exit_stack)
            if config.shows_progress and components.distributed.rank == 0:
                total_steps = self._count_total_steps(source, intervals)
                loggers.insert(0, ProgressLogger(intervals, self.steps, total_steps))
            for logger in loggers:
                exit_stack.callback(logger.close)
            runner = CallbackRunner(self, components.callbacks, loggers, components.distributed)
            loop = TrainingLoop(
                components, context, intervals, validation_batches, runner, checkpoints
            )
            loop.run(exit_stack)
        runner.call("on_fit_end")
        return self.history

    def _get_sharding(self) -> ShardingConfig:
        config = self.config
        return ShardingConfig(
            config.member_count,
            self.components.distributed,
            config.shares_batches,
            config.batches_per_step,
            config.seed,
            config.device,
        )

    def _agree_on_settings(
        self, source: BatchSource, intervals: TrainingIntervals
    ) -> dict[str, Any]:
        """Return the settings that define the job, which must be equal on all ranks."""
        config, components, objective = self.config, self.components, self._objective
        settings = {
            "members": config.member_count,
            **components.coupling.get_settings(),
            "weighting": self.communicator.weighting,
            "seed": config.seed,
            "batch_size": source.batch_size,
            "accumulate": config.batches_per_step,
            "shared_batches": config.shares_batches,
            "training samples": source.dataset_size,
            "loss": describe_function(objective.step or objective.loss),
        }
        if components.optimizers[0].scheduler is not None:
            settings["scheduler_interval"] = components.optimizers.scheduler_interval
        arguments = settings | {intervals.unit: intervals.end} | asdict(intervals)
        first, *others = components.distributed.all_gather(lambda: arguments)
        for other in others:
            if differences := describe_differences(first, other, "{} ({} and {})"):
                raise ValueError(f"ranks disagree on {differences}")
        return settings

    def _lock(self, directory: RunDirectory, resume: bool, exit_stack: ExitStack) -> None:
        """A later fit may continue in a directory to which nothing else has written since."""

        def record_fingerprint() -> None:
            is_started = directory.is_started
            self._directory_fingerprint = directory.get_fingerprint() if is_started else None

        may_exist = resume or self._directory_fingerprint == directory.get_fingerprint()
        exit_stack.enter_context(directory.lock(may_exist))
        exit_stack.callback(record_fingerprint)

    def _resume(self, checkpoints: CheckpointManager, intervals: TrainingIntervals) -> bool:
        """Return False if there is no checkpoint yet."""
        if (checkpoint := resume_run(self.components, checkpoints, intervals)) is None:
            return False
        if self.config.precision == "auto":
            precision = checkpoint["precision"] or get_fastest_precision(self.config.device)
            self._objective = replace(self._objective, uses_bfloat16=precision == "bfloat16")
        return True

    def _continue_source(self, source: BatchSource) -> BatchSource:
        """Continue the last fit's epoch if this is the same data, and otherwise start a new one."""
        if self._last_source and (continuation := source.get_continuation(self._last_source)):
            return continuation
        progress = self.components.progress
        progress.epoch, progress.step = progress.started_epoch_count, 0
        return source

    def _count_total_steps(self, source: BatchSource, intervals: TrainingIntervals) -> int | None:
        if intervals.counts_steps:
            return intervals.end
        if source.steps_per_epoch is None:
            return None
        epoch_start = self.steps - self.components.progress.step
        return epoch_start + (intervals.end - self.epoch) * source.steps_per_epoch

    def _create_context(
        self, source: BatchSource, has_validation_data: bool, exit_stack: ExitStack
    ) -> ExecutionContext:
        """Position `source`, and prepare the members for training on it."""
        config, components = self.config, self.components
        members, optimizers = components.members, components.optimizers
        progress = components.progress
        self._last_source = source
        if (
            progress.sample_order == "randperm"
            and isinstance(source, IndexedSource)
            and type(source.order) is ShuffledOrder
        ):
            source.order = RandpermOrder.from_order(source.order)
        exit_stack.callback(source.close)

        def profile_members() -> StepProfile:
            source.seek(progress.epoch, progress.step)
            members.enter_training_mode()
            optimizers.refresh()
            example = source.get_example()
            formats = list_memory_formats(members.models[0], example.batch, config.channels_last)
            # Only validation data shows that a user's step can handle eval mode.
            can_evaluate = self._objective.step is None or has_validation_data
            return profile_step(
                members, optimizers, self._objective, example, formats, can_evaluate
            )

        profile = components.distributed.run_on_all(profile_members)
        # Only the network's own code is known to accept channels-last weights.
        is_private = not (optimizers.list_user_objects() or components.callbacks)
        if config.channels_last or (profile.memory_format is torch.channels_last and is_private):
            exit_stack.callback(self._set_memory_format, torch.contiguous_format)
            self._set_memory_format(torch.channels_last)
        context = ExecutionContext(
            members,
            optimizers,
            replace(self._objective, memory_format=profile.memory_format),
            source,
            profile,
            components.train_metrics,
            MetricAccumulator(len(members), self._objective.stateful_metrics),
            components.divergence.recent_losses,
            components.callbacks,
            config.worker_count,
            config.seed,
        )
        example_batch = source.get_example().batch
        components.averaged_model.set_objective(context.evaluation_objective, example_batch)
        return context

    def _set_memory_format(self, memory_format: torch.memory_format) -> None:
        self.components.members.set_memory_format(memory_format)
        self.components.optimizers.match_state_strides()


def _create_file_loggers(
    directory: RunDirectory | None,
    intervals: TrainingIntervals,
    uses_tensorboard: bool,
    files: Mapping[str, str],
) -> list[LoggingCallback]:
    if directory is None:
        return []
    axis = "steps" if intervals.counts_steps else "epoch"
    loggers: list[LoggingCallback] = [PlotWriter(directory.path, axis)]
    if uses_tensorboard:
        loggers.append(TensorBoardLogger(directory.path, axis))
    return [*loggers, RunDirectoryWriter(directory, files)]
