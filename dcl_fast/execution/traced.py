"""Trains the members by replaying one member's traced step on their stacked tensors."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from dcl_fast.data.steps import StackedBatches, StepBatches
from dcl_fast.execution.base import Executor
from dcl_fast.execution.blocks import BlockRunner
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.cuda_graph import CudaGraphCache
from dcl_fast.execution.eager import EagerExecutor
from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.execution.trace_store import INITIAL_VERIFICATION_COUNT, TraceStore, TracingConfig
from dcl_fast.execution.verification import Trace, TraceVerifier
from dcl_fast.execution.workers import Workers
from dcl_fast.optim.stacked import StackedOptimizer, match_strides
from dcl_fast.population.modes import overrides_mode_switch
from dcl_fast.population.stack import TensorStack, compute_row_norms
from dcl_fast.torch_internals import tree_leaves

_MAX_STACKED_BATCH_BYTES = 1 << 30  # of all members' batches for one step
_MAX_REPLAYS_PER_GRAPH = 4096  # unless one step has more


class TracedExecutor(Executor):
    """The members' parameters stay views of the stacks, so any step can also run eagerly.

    The constructor raises UnsupportedScheduleError for a job that cannot be traced, and registers
    its cleanup with `exit_stack`. `create_workers` takes the number of blocks and their size.
    """

    def __init__(
        self,
        context: ExecutionContext,
        config: TracingConfig,
        max_block_size: int,
        create_workers: Callable[[int, int], Workers],
        exit_stack: ExitStack,
    ) -> None:
        self.context, self._config = context, config
        _check_job(context)
        examples = _peek_examples(context, is_resumed=bool(config.traced_shapes))
        self._verifier = TraceVerifier(context)
        self._stack = stack = TensorStack(context.members.models, self._verifier.member_tensors)
        exit_stack.callback(stack.close)
        self._runner = BlockRunner(context, stack, max_block_size, create_workers)
        self.workers = self._runner.workers
        exit_stack.callback(self.workers.close)
        self._traces = TraceStore(context, config, self._verifier, stack, self._runner)
        if examples:
            self._traces.trace_first_step(examples)
        self._optimizer = StackedOptimizer.create(context.optimizers, stack, config.is_captured)
        if self._optimizer:
            exit_stack.callback(self._optimizer.close)
        self._graphs = CudaGraphCache(context.device) if config.is_captured else None
        if self._graphs:
            exit_stack.callback(self._graphs.close)
        self._overrides_mode_switch = overrides_mode_switch(context.members.models[0])
        self._invalid_reason: str | None = None
        self._may_have_changed = self._has_run_user_code = False
        self._needs_address_check = True
        self._read_update_state()
        runs_serially = context.profile.draws_random or self._has_user_updates
        self._eager = EagerExecutor(context, Workers() if runs_serially else self.workers)

    def train(self, batches: StepBatches, first_step: int, is_full_round: bool) -> None:
        for part in batches.split(partial(self._limit_step_count, is_full_round)):
            if not self._replay(part, first_step):
                self._train_eagerly(part, first_step)
            first_step += part.step_count
        if self._may_have_changed:  # the exchange and the divergence check read the stacks next
            self._refresh()

    def evaluate(self, batch: Any, batch_index: int, is_alive: Tensor) -> Tensor | None:
        if self._overrides_mode_switch and batch_index == 0:
            self.notify_change(by_user_code=True)
            self._traces.mark_unverified(has_state_changed=True, only_evaluation=True)
            self._check_tensors(may_be_replaced=True)
        if self._invalid_reason or not (trace := self._traces.get_evaluation_trace(batch)):
            self.notify_change(by_user_code=False)
            return self._get_eager_executor().evaluate(batch, batch_index, is_alive)
        seed = self._runner.derive_seeds("evaluate", range(batch_index, batch_index + 1))
        function = partial(self._runner.evaluate, trace)
        total: Tensor | None = self.launch(trace, function, [seed, is_alive, *tree_leaves(batch)])
        return total

    def launch(self, key: Hashable, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        if self._graphs is None or self._invalid_reason:
            return function(*inputs)
        return self._graphs.launch(key, function, inputs)

    def compute_layer_norms(self, layers: Sequence[Sequence[Tensor]]) -> Tensor:
        stacks = [s for layer in layers if (s := self._stack.get_stack(layer[0])) is not None]
        if self._invalid_reason or len(stacks) < len(layers):
            return super().compute_layer_norms(layers)
        return compute_row_norms(stacks)

    def list_finite(self) -> list[bool]:
        return super().list_finite() if self._invalid_reason else self._stack.list_finite()

    def synchronize_members(self) -> None:
        if self._optimizer:
            self._optimizer.synchronize()

    def notify_change(self, by_user_code: bool) -> None:
        self._may_have_changed = self._needs_address_check = True
        self._has_run_user_code |= by_user_code

    def prepare(self) -> str | None:
        self._refresh()
        self._invalid_reason = self._invalid_reason or self._traces.verify_main_trace()
        return self._invalid_reason

    def verify_steps(self, is_required: bool) -> None:
        self._refresh()
        if not self._invalid_reason and (is_required or self._verifier.has_time_budget()):
            self._traces.verify_replays()

    def pop_address_check(self) -> bool:
        needs_check = self._needs_address_check or bool(self._invalid_reason)
        self._needs_address_check = False
        return needs_check

    def _refresh(self) -> None:
        """Compare the members with their snapshots, if anything may have changed them."""
        guard = self._verifier.guard
        if self._invalid_reason or not (self._may_have_changed or guard.has_changed(0)):
            return
        self._needs_address_check = True
        has_changed = guard.refresh()
        self._check_tensors(may_be_replaced=has_changed)
        self.synchronize_members()
        if self._optimizer and not self._invalid_reason and not self._optimizer.refresh():
            self._invalid_reason = "an optimizer has changed"
        if has_changed or self._has_run_user_code:
            self._traces.mark_unverified(has_changed)
        self._eager.notify_change(self._has_run_user_code)
        self._read_update_state()
        self._may_have_changed = self._has_run_user_code = False

    def _check_tensors(self, may_be_replaced: bool) -> None:
        if may_be_replaced and not self._verifier.has_same_tensors():
            self._invalid_reason = "a parameter or buffer was added or replaced"
        elif not self._stack.reclaim_tensors():
            self._invalid_reason = "a parameter or buffer was reallocated"

    def _read_update_state(self) -> None:
        self._has_user_updates = self.context.optimizers.runs_user_code_in_step()
        # A backward pass adds to existing gradients, which a trace does not.
        self._has_gradients = any(
            tensor.grad is not None for tensors in self._stack.member_tensors for tensor in tensors
        )

    def _limit_step_count(self, is_full_round: bool, remaining_count: int) -> int:
        """A full round is one CUDA graph. Any other length is split into powers of two."""
        if self._optimizer is None or self._has_gradients:
            return 1
        if self._graphs is None:
            return remaining_count
        replay_count = len(self._runner.blocks if self._config.is_batched else self.context.members)
        count = min(remaining_count, max(1, _MAX_REPLAYS_PER_GRAPH // replay_count))
        return count if is_full_round else 1 << (count.bit_length() - 1)

    def _get_eager_executor(self) -> EagerExecutor:
        """What has made the trace invalid may also be unsafe to run concurrently."""
        return EagerExecutor(self.context, Workers()) if self._invalid_reason else self._eager

    def _train_eagerly(self, batches: StepBatches, first_step: int, first_row: int = 0) -> None:
        self.synchronize_members()
        self._get_eager_executor().train(batches, first_step, False, first_row)
        self.notify_change(self._has_user_updates)

    def _replay(self, batches: StepBatches, first_step: int) -> bool:
        """Return False, with nothing trained, if these steps must run eagerly."""
        if self.prepare() or self._has_gradients or not (stacked := batches.stack()):
            return False
        if not (trace := self._traces.get_training_trace(stacked)):
            return False
        steps = range(first_step, first_step + batches.step_count)
        seeds = self._runner.derive_seeds("step", steps)
        if self._optimizer is None:
            self._replay_with_own_optimizers(trace, batches, stacked, seeds, first_step)
        elif plan := self._optimizer.plan_steps(len(steps)):
            function = partial(self._runner.train, trace, stacked, self._optimizer, plan)
            inputs = [seeds, plan.table, *stacked.tensors]
            self.launch((trace, len(steps), plan.cache_key), function, inputs)
        else:
            self._invalid_reason = "a scheduler's function has side effects"
            return False
        trace.has_unverified_replays = True
        return True

    def _replay_with_own_optimizers(
        self, trace: Trace, batches: StepBatches, stacked: StackedBatches, seeds: Tensor, step: int
    ) -> None:
        """Replay one forward and backward pass, and then run each member's optimizer in order."""
        stacks, runner = self._stack.tensors, self._runner
        positions = trace.step.written_positions if self._has_user_updates else []
        backups = {position: stacks[position].clone() for position in positions}
        function = partial(runner.compute_gradients, trace, stacked)
        outputs = self.launch(trace, function, [seeds, *stacked.tensors])
        for (rows, _), (tables, gradients) in zip(runner.blocks, outputs, strict=True):
            if count := self._update_members(rows, gradients, step):
                runner.record_scores(trace, rows[:count], [table[None, :count] for table in tables])
            if count < len(rows):
                # In a plain loop, the remaining members would see the change in this very step.
                self._invalid_reason = "an optimizer changes state that other members read"
                for position, backup in backups.items():
                    stacks[position][rows[count] :] = backup[rows[count] :]
                self._train_eagerly(batches, step, first_row=rows[count])
                return
        if self._has_user_updates:
            self.notify_change(by_user_code=True)

    def _update_members(self, rows: range, gradients: dict[int, Tensor], step: int) -> int:
        """Return how many members were updated before one whose gradient had become outdated."""
        optimizers = self.context.optimizers
        for offset, row in enumerate(rows):
            if self._has_user_updates and row > 0 and self._verifier.guard.has_changed(row):
                return offset
            if self._has_user_updates or optimizers[row].scheduler:
                self.context.seed_member("step", row, step)
            tensors = self._stack.member_tensors[row]
            for position, gradient in gradients.items():
                tensors[position].grad = match_strides(gradient[offset], tensors[position])
            optimizers[row].step()
            optimizers.end_step(row)
        return len(rows)


def _check_job(context: ExecutionContext) -> None:
    if context.profile.side_effect:
        raise UnsupportedScheduleError(context.profile.side_effect)
    if context.objective.stateful_metrics:
        raise UnsupportedScheduleError("a metric object needs each member's own outputs")
    if any(optimizer.requires_closure for optimizer in context.optimizers):
        raise UnsupportedScheduleError("the optimizer needs a closure")
    batch_bytes = context.profile.batch_bytes * len(context.members)
    if batch_bytes > _MAX_STACKED_BATCH_BYTES and not context.source.is_resident:
        raise UnsupportedScheduleError("the members' batches are too large to hold at once")


def _peek_examples(context: ExecutionContext, is_resumed: bool) -> list[StackedBatches]:
    """Return the next steps of one shape, enough for several different batches."""
    source = context.source
    step_count = math.ceil(INITIAL_VERIFICATION_COUNT / len(source.sharding.fetched_indices))
    first, *others = (part.stack() for part in source.peek_steps(step_count).split(lambda _: 1))
    if first:
        return [first, *(step for step in others if step and step.signature == first.signature)]
    if is_resumed:  # only its next step runs eagerly
        return []
    raise UnsupportedScheduleError(
        "the members' batches differ in shape, or hold more than tensors"
    )
