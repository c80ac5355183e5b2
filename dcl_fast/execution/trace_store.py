"""The traces of one executor, by the shape of their batches. It returns only verified ones."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

from torch import Tensor

from dcl_fast.data.batches import get_batch_signature
from dcl_fast.data.steps import StackedBatches
from dcl_fast.execution.blocks import BlockRunner, repeat_for_rows
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.cuda_graph import forbid_synchronization
from dcl_fast.execution.errors import StaleTraceError, UnsupportedScheduleError
from dcl_fast.execution.tracing.traced_step import CompileOptions, TracedStep
from dcl_fast.execution.verification import Trace, TraceVerifier
from dcl_fast.population.stack import TensorStack
from dcl_fast.torch_internals import tree_leaves, tree_map

# Tracing takes as long as hundreds of steps, so batches of further shapes run eagerly.
_MAX_TRAINING_SHAPES, _MAX_EVALUATION_SHAPES = 8, 4
INITIAL_VERIFICATION_COUNT = 3  # on different batches, before the first replay


@dataclass
class TracingConfig:
    is_batched: bool  # each operator runs once for a block, and not once for each member
    is_captured: bool  # replays run as CUDA graphs
    # The shapes that have been traced, as text. They are checkpointed, so that a resumed run
    # replays the same steps as an unbroken one.
    traced_shapes: list[str]
    cache: dict[Hashable, TracedStep]  # kept from one fit to the next

    @property
    def is_much_faster(self) -> bool:
        """Member by member on a CPU, only the main shape repays the time that tracing takes."""
        return self.is_batched or self.is_captured


class TraceStore:
    """A shape that cannot be traced, or whose trace has failed a verification, maps to None."""

    def __init__(
        self,
        context: ExecutionContext,
        config: TracingConfig,
        verifier: TraceVerifier,
        stack: TensorStack,
        runner: BlockRunner,
    ) -> None:
        self._context, self._config, self._verifier = context, config, verifier
        self._stack, self._runner = stack, runner
        self._training: dict[Hashable, Trace | None] = {}
        self._evaluation: dict[Hashable, Trace | None] = {}

    def trace_first_step(self, examples: list[StackedBatches]) -> None:
        """Raise UnsupportedScheduleError if the run's main shape cannot be traced."""
        is_main_shape = self._config.traced_shapes[:1] in ([], [str(examples[0].signature)])
        if trace := self.get_training_trace(examples[0], is_required=is_main_shape):
            for example in islice(cycle(examples), 1, INITIAL_VERIFICATION_COUNT):
                trace.load_rows = partial(example.load_step, 0)
                if difference := self._verifier.verify(trace):
                    raise UnsupportedScheduleError(f"the step varies between calls: {difference}")

    def get_training_trace(
        self, batches: StackedBatches, is_required: bool = False
    ) -> Trace | None:
        load_rows = partial(batches.load_step, 0)
        if batches.signature not in self._training:
            shapes, shape = self._config.traced_shapes, str(batches.signature)
            if shape not in shapes:
                is_worthwhile = self._config.is_much_faster or self._context.profile.draws_random
                if len(shapes) >= (_MAX_TRAINING_SHAPES if is_worthwhile else 1):
                    return None
                shapes.append(shape)
            self._training[batches.signature] = None
            is_compiled = self._context.objective.is_compiled and shape == shapes[0]
            try:
                self._training[batches.signature] = self._create_trace(load_rows, True, is_compiled)
            except UnsupportedScheduleError:
                if is_required:
                    raise
        return self._get_verified(self._training, batches.signature, load_rows)

    def get_evaluation_trace(self, batch: Any) -> Trace | None:
        def load_rows(rows: range) -> list[Any]:
            return [repeat_for_rows(batch, rows)]

        if not self._config.is_much_faster or (signature := get_batch_signature(batch)) is None:
            return None
        key, traces = (signature, *map(Tensor.stride, tree_leaves(batch))), self._evaluation
        if key not in traces and len(traces) < _MAX_EVALUATION_SHAPES:
            traces[key] = None
            with suppress(UnsupportedScheduleError):
                traces[key] = self._create_trace(load_rows, False, False)
        trace = self._get_verified(traces, key, load_rows)
        # Training may have changed a buffer that evaluation reads in Python.
        return trace if trace and trace.step.matches_buffers(self._stack) else None

    def mark_unverified(self, has_state_changed: bool, only_evaluation: bool = False) -> None:
        training_traces = () if only_evaluation else self._training.values()
        for trace in filter(None, (*training_traces, *self._evaluation.values())):
            trace.needs_verification = True
            trace.needs_full_verification |= has_state_changed

    def verify_main_trace(self) -> str | None:
        """Return how the step differs from the first trace, if that needs a verification."""
        trace = next(iter(self._training.values()), None)
        return self._verify_if_needed(trace) if trace else None

    def verify_replays(self) -> None:
        """Raise StaleTraceError if a trace was outdated when it was last replayed."""
        self.mark_unverified(has_state_changed=False, only_evaluation=True)
        for trace in filter(None, self._training.values()):
            # A change that is known to have come after the last replay has not affected training.
            if trace.needs_verification or not trace.has_unverified_replays:
                continue
            if difference := self._verifier.verify(trace):
                raise StaleTraceError(
                    "the step has changed outside a callback, optimizer or scheduler "
                    f"({difference}), so recent steps were trained on an outdated trace. Any "
                    "earlier checkpoint is kept. Make the change in a callback, or pass "
                    "schedule='sequential'"
                )

    def _get_verified(
        self,
        traces: dict[Hashable, Trace | None],
        key: Hashable,
        load_rows: Callable[[range], list[Any]],
    ) -> Trace | None:
        if trace := traces.get(key):
            trace.load_rows = load_rows
            if self._verify_if_needed(trace):
                traces[key] = None
        return traces.get(key)

    def _verify_if_needed(self, trace: Trace) -> str | None:
        if not trace.needs_verification:
            return None
        if not trace.step.matches_buffers(self._stack):
            return "the step reads a buffer in Python, whose values differ"
        return self._verifier.verify(trace)

    def _create_trace(
        self, load_rows: Callable[[range], list[Any]], is_training: bool, is_compiled: bool
    ) -> Trace:
        trace = self._load_or_trace(load_rows, is_training)
        test_context = forbid_synchronization if self._config.is_captured else None
        options = CompileOptions(is_compiled, test_context)
        last_blocks = {len(block.rows): block for block in self._runner.blocks}
        for size, block in last_blocks.items():
            inputs = [*tree_leaves(load_rows(block.rows)), block.select(self._runner.member_seeds)]
            member = self._verifier.get_trial_member(block.rows[-1])
            trace.replays[size] = trace.step.get_replay(block.weights, inputs, member, options)
        return trace

    def _load_or_trace(self, load_rows: Callable[[range], list[Any]], is_training: bool) -> Trace:
        context, config, verifier = self._context, self._config, self._verifier
        objective = context.objective if is_training else context.evaluation_objective
        objective = replace(objective, is_compiled=False)
        batches = tree_map(lambda tensor: tensor[0], load_rows(range(1)))
        inputs = [*tree_leaves(batches), *self._stack.member_tensors[0]]
        key = (
            *(is_training, config.is_batched, objective.memory_format, objective.uses_bfloat16),
            *(get_batch_signature(batches), *map(Tensor.stride, inputs)),
        )
        if key in config.cache:
            trace = Trace(config.cache[key], {}, load_rows)
            if not self._verify_if_needed(trace):
                return trace
            del config.cache[key]
        member = verifier.get_trial_member(0)
        step = TracedStep(member, batches, objective, is_training, config.is_batched)
        if step.reads_memory(verifier.list_storage_addresses()):
            raise UnsupportedScheduleError("the step uses a parameter through an alias")
        trace = Trace(step, {}, load_rows)
        if difference := self._verify_if_needed(trace):
            raise UnsupportedScheduleError(f"the step varies by member or by call: {difference}")
        config.cache[key] = step
        return trace
