"""Runs each member's own code and optimizer: serially, on threads, or on CUDA streams."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor

from dcl_fast.data.batches import map_tensors
from dcl_fast.data.steps import StepBatches
from dcl_fast.execution.base import Executor
from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.workers import Task, ThreadWorkers, Workers
from dcl_fast.objective.metrics import compute_joint_loss
from dcl_fast.seeding import (
    fork_generators,
    get_host_generator_state,
)

_EVALUATION_CHUNK = 32  # members whose outputs are held at once, to be summed in a fixed order


class EagerExecutor(Executor):
    def __init__(self, context: ExecutionContext, workers: Workers) -> None:
        self.context, self.workers = context, workers
        self._generator_lock = threading.Lock()
        self._is_probing = self._draws_random = False
        self.notify_change(by_user_code=True)

    def notify_change(self, by_user_code: bool) -> None:
        if by_user_code:
            self._needs_serial_step = True
            self._has_user_updates = self.context.optimizers.runs_user_code_in_step()

    def train(
        self, batches: StepBatches, first_step: int, is_full_round: bool, first_row: int = 0
    ) -> None:
        """Members before `first_row` are skipped."""
        rows = range(first_row, batches.member_count)
        self._losses = {row: deque[Tensor | None](maxlen=2) for row in rows}
        steps = range(first_step, first_step + batches.step_count)
        positions = product(steps, range(batches.member_count))
        tasks = (
            (row, partial(self._train_member, partial(batches.load, handle), row, step))
            for (step, row), handle in zip(positions, batches.iterate_handles(), strict=True)
            if row >= first_row
        )
        if self._uses_threads:
            self._run_on_threads(tasks)
        else:
            self.workers.run(tasks)
        self._record_losses(rows)

    def evaluate(self, batch: Any, batch_index: int, is_alive: Tensor) -> Tensor | None:
        context, objective = self.context, self.context.evaluation_objective
        terms: dict[int, Tensor | None] = {}

        @torch.no_grad()
        def evaluate_member(row: int) -> None:
            if not self._uses_threads:
                self.context.seed_member("evaluate", row, batch_index)
            batch_copy = map_tensors(Tensor.clone, batch)  # a model may modify its input
            _, scores, output = objective.forward(context.members.models[row], batch_copy)
            terms[row] = objective.to_ensemble_term(output)
            context.validation_metrics.update(range(row, row + 1), scores)

        total = None
        for start in range(0, len(is_alive), _EVALUATION_CHUNK):
            rows = range(start, min(start + _EVALUATION_CHUNK, len(is_alive)))
            self.workers.run((row, partial(evaluate_member, row)) for row in rows)
            for row in rows:
                if (term := terms.pop(row)) is not None:
                    term = torch.where(is_alive[row], term, 0)
                    total = term if total is None else total + term
        return total

    @property
    def _uses_threads(self) -> bool:
        """Threads share the global generators, so they can run only steps that draw nothing."""
        return isinstance(self.workers, ThreadWorkers) and self.workers.count > 1

    def _run_on_threads(self, tasks: Iterator[Task]) -> None:
        if self._needs_serial_step:
            # One step runs alone: it shows whether a callback has made the step draw random
            # numbers, and it keeps every thread from compiling the same model.
            self._needs_serial_step, self._is_probing = False, True
            try:
                self.workers.run(islice(tasks, 1))
            finally:
                self._is_probing = False
            if self._draws_random:
                self.workers = Workers()
        generator_state = get_host_generator_state()
        self.workers.run(self._fetch_under_lock(tasks))
        if self._uses_threads and get_host_generator_state() != generator_state:
            self.workers = Workers()
            warnings.warn(
                "the model began to draw random numbers, which threads would share, so members "
                "now run serially; pass schedule='sequential' for a run that repeats exactly",
                stacklevel=2,
            )

    def _fetch_under_lock(self, tasks: Iterator[Task]) -> Iterator[Task]:
        """Fetching a batch seeds the global generators, as `_isolate_update` does."""
        while True:
            with self._generator_lock:
                task = next(tasks, None)
            if task is None:
                return
            yield task

    def _train_member(self, load_batches: Callable[[], list[Any]], row: int, step: int) -> None:
        if self._is_probing or not self._uses_threads:
            self.context.seed_member("step", row, step)
        generator_state = self._is_probing and get_host_generator_state()
        context, model = self.context, self.context.members.models[row]
        optimizer, batches = context.optimizers[row], load_batches()
        pending_scores = context.objective.backward(model, batches) if batches else []
        for scores in pending_scores:
            context.train_metrics.update(range(row, row + 1), scores)
        self._losses[row].append(pending_scores[-1].table if batches else None)

        def compute_loss() -> Tensor:
            """The closure of an optimizer such as LBFGS. Its first result is already known."""
            nonlocal pending_scores
            batch_scores, pending_scores = pending_scores, []
            if not batch_scores:
                optimizer.zero_grad()
                batch_scores = context.objective.backward(model, load_batches())
            return compute_joint_loss(batch_scores)

        with self._isolate_update(row, step):
            if batches:
                optimizer.step(compute_loss)
            context.optimizers.end_step(row)
        if self._is_probing:
            self._draws_random = get_host_generator_state() != generator_state

    @contextmanager
    def _isolate_update(self, row: int, step: int) -> Iterator[None]:
        """On threads, a custom optimizer runs alone and under its own seed, as it does serially."""
        if not self._has_user_updates or not self._uses_threads or self._is_probing:
            yield
            return
        with self._generator_lock, fork_generators(self.context.device):
            self.context.seed_member("step", row, step)
            yield

    def _record_losses(self, rows: range) -> None:
        tables = [table for row in rows for table in self._losses[row]]
        if all(table is not None for table in tables):  # a stream may end within a step
            losses = torch.stack([table[0, 0] for table in tables if table is not None])
            self.context.recent_losses.update(rows, losses.view(len(rows), -1).T)
