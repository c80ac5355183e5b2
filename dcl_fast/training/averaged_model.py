"""The network that a Trainer returns: the members' average, and the best one so far."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dcl_fast.checkpoint.files import to_storable
from dcl_fast.data.batches import map_tensors
from dcl_fast.data.factory import BatchFactory, LoaderConfig, create_batch_source
from dcl_fast.data.source import BatchSource, IndexedSource
from dcl_fast.data.stream import StreamSource
from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.average import average_modules, norm_layers
from dcl_fast.exchange.communicator import Communicator
from dcl_fast.exchange.copies import plain_copy
from dcl_fast.objective.objective import Objective
from dcl_fast.population.members import MemberSet
from dcl_fast.runs.records import Record, select_entries
from dcl_fast.seeding import derive_seed, fork_generators, seed_generators
from dcl_fast.training import inference
from dcl_fast.training.inference import Forward

_REFIT_SAMPLE_COUNT, _MAX_REFIT_BATCH_COUNT = 4096, 256
# Statistics refitted on fewer samples fit new data worse than their mean with the members' does.
_MIN_REFIT_SAMPLE_COUNT, _MEMBER_STATISTICS_SHARE = 256, 0.5


def are_far_apart(distance: float, started_apart: bool) -> bool:
    """Return whether an average should not be used without scoring it.

    Members that started together differ by noise, which averaging removes. Others may still differ
    by their initial weights.
    """
    return distance > (0.05 if started_apart else 0.25)


class AveragedModel:
    """Averages the members on demand.

    Attributes:
        objective: Scores validation data, and sets the precision of predictions.
        input_count: The entries of a training tuple that are the model's arguments, if known.
        cached: The average that has been scored, while its log record is handled.
        best: The state dict of the best average as "model", and its scores as "record".
        create_substitute: Returns a network to use in place of the members, if it is set.
    """

    def __init__(
        self,
        members: MemberSet,
        communicator: Communicator,
        distributed: DistributedContext,
        objective: Objective,
        batch_size: int,
    ) -> None:
        self._members, self._communicator, self._distributed = members, communicator, distributed
        self.objective = replace(objective, is_compiled=False)
        self.loader_config = LoaderConfig(batch_size, objective.device)
        self.input_count: int | None = None
        self.has_validation_data = self.started_apart = False
        self.cached: nn.Module | None = None
        self.best: dict[str, Any] | None = None
        self.create_substitute: Callable[[], nn.Module] | None = None
        self._refit_batches: BatchFactory | None = None
        self._has_few_samples = self._has_failed = False

    @property
    def is_single_member(self) -> bool:
        """Whether the average is just the only member."""
        member_count = len(self._members) * self._distributed.world_size
        return member_count == 1 and not self.create_substitute

    def start_fit(
        self,
        train_data: Any,
        config: LoaderConfig,
        source: BatchSource,
        has_validation_data: bool,
        exit_stack: ExitStack,
    ) -> None:
        """Choose the samples that refit BatchNorm. Call this before `source` is read."""
        self.loader_config = config.override_from(train_data)
        self.has_validation_data = has_validation_data
        self._refit_batches, self._has_failed = None, False
        self._has_few_samples = (source.dataset_size or math.inf) < _MIN_REFIT_SAMPLE_COUNT
        exit_stack.callback(self.clear_cache)
        if not norm_layers(self._members.models[0]):
            return
        if isinstance(source, StreamSource):
            source.keeps_sample, self._refit_batches = True, source.iterate_sample
        elif isinstance(source, IndexedSource):
            count = min(_REFIT_SAMPLE_COUNT, _MAX_REFIT_BATCH_COUNT * source.order.batch_size)
            rank, world_size = self._distributed.rank, self._distributed.world_size
            requests = inference.sample_requests(source.order, count)[rank::world_size]
            sharding = source.sharding

            def fetch_after_fit() -> Iterator[Any]:
                """The fit's own source has released its memory and workers by then."""
                new_source = create_batch_source(train_data, config, sharding)
                assert isinstance(new_source, IndexedSource)
                return new_source.fetch_batches(requests)

            self._refit_batches = partial(source.fetch_batches, requests)
            exit_stack.callback(setattr, self, "_refit_batches", fetch_after_fit)

    def set_objective(self, objective: Objective, example_batch: Any) -> None:
        is_tuple = objective.step is None and isinstance(example_batch, tuple | list)
        self.objective, self.input_count = objective, len(example_batch) - 1 if is_tuple else None

    def compute(self, data: Any = None, shares_frozen: bool = False) -> nn.Module:
        """Return a new average, with BatchNorm refitted on `data` or else on training samples.

        With `shares_frozen`, parameters that all members share are not copied.
        """
        with self.inference_context():
            if data is not None:
                batches: Any = inference.create_shuffled_batches(data, self.loader_config)
            else:
                batches = None if self.is_single_member else self._refit_batches
            step = self._run_step if self.objective.step and not isinstance(data, Tensor) else None
            refit = batches and partial(
                inference.run_refit_batches, batches=batches, forward=partial(self.forward, step)
            )
            keeps_statistics = (
                self._has_few_samples
                and data is None
                and refit is not None
                and not are_far_apart(self._communicator.distance, self.started_apart)
            )
            models, excluded = self._members.models, self._members.diverged_mask.tolist()
            if self.create_substitute:
                models, excluded = [self.create_substitute()], [False]
            share = _MEMBER_STATISTICS_SHARE if keeps_statistics else 0
            group = self._distributed.group
            return average_modules(models, refit, group, shares_frozen, share, excluded)

    def try_compute(self) -> nn.Module | None:
        """For use within a fit: members that cannot be averaged can still be trained."""
        if self._has_failed or self.is_single_member:
            return None
        try:
            return self.compute(shares_frozen=True)
        except Exception as error:
            self.disable(error)
            return None

    def disable(self, cause: object) -> None:
        """Stop averaging for the rest of this fit."""
        self._has_failed, self.cached = True, None
        warnings.warn(f"the averaged network is not scored or saved: {cause}", stacklevel=2)

    def clear_cache(self) -> None:
        self.cached = None

    def save_best(self, record: Record) -> None:
        """Keep the average that `record` describes."""
        position = {"epoch": record["epoch"], "steps": record["steps"]}
        model = self.compute() if self.cached is None else self.cached
        scores = position | select_entries(record, "average_")
        self.best = to_storable({"model": model.state_dict(), "record": scores})

    def load_best(self) -> nn.Module:
        if self.best is None:
            raise ValueError(
                "no best network has been kept; fit with callbacks=[dcl.EarlyStopping()] or "
                "[dcl.KeepBest()]"
            )
        model = plain_copy(self._members.models[0]).eval()
        model.load_state_dict(self.best["model"])
        return model

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "started_apart": self.started_apart}

    def load_state_dict(self, state: Any) -> None:
        self.best = copy.deepcopy(state["best"])  # it is mapped from a file that will be replaced
        self.started_apart = state["started_apart"]

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        device = self.objective.device
        with fork_generators(device), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            seed_generators(derive_seed("final"), device)
            yield

    def forward(self, function: Forward | None, model: nn.Module, batch: Any) -> Any:
        """Call `function`, or else `model`, in the precision and memory format of evaluation."""
        function = function or partial(inference.call_model, input_count=self.input_count)
        batch = map_tensors(self.objective.apply_memory_format, batch)
        return self.objective.call_with_autocast(function, model, batch)

    def _run_step(self, model: nn.Module, batch: Any) -> None:
        assert self.objective.step is not None
        # Only validation data shows that a step can handle eval mode. Without it, the step sees
        # the flag of training mode on the root of this copy, whose layers stay as they are.
        model.training = not self.has_validation_data
        self.objective.step(model, batch)
