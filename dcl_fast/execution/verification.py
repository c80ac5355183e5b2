"""Decides when a trace is compared with the members' own code, and on which members."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dcl_fast.execution.context import ExecutionContext
from dcl_fast.execution.errors import UnsupportedScheduleError
from dcl_fast.execution.tracing.guards import PopulationGuard
from dcl_fast.execution.tracing.traced_step import Replay, TracedStep, TrialMember
from dcl_fast.optim.containers import list_optimizers, list_schedulers
from dcl_fast.population.members import get_storage_address, list_movable_tensors
from dcl_fast.population.stack import list_private_tensors
from dcl_fast.python_state import PythonStateGuard
from dcl_fast.torch_internals import tree_leaves

_MAX_TIME_SHARE = 0.02  # of the fit; optional checks wait while all checks have taken more


@dataclass(eq=False)
class Trace:
    """A TracedStep as one executor uses it."""

    step: TracedStep
    replays: dict[int, Replay]  # by the size of a block
    load_rows: Callable[[range], list[Any]]  # the most recent batches, as [rows, ...]
    needs_verification: bool = True  # before its next replay
    needs_full_verification: bool = True  # a snapshot has changed since the last one
    has_unverified_replays: bool = False


class TraceVerifier:
    """Raises UnsupportedScheduleError if one member's trace could not stand for the others."""

    def __init__(self, context: ExecutionContext) -> None:
        self._start_time = time.perf_counter()
        self._models = context.members.models
        self.member_tensors = list_private_tensors(self._models)
        self._check_tensors()
        self.guard = PopulationGuard(
            self._models, self.member_tensors, context.objective.user_functions
        )
        self._check_references(context)
        self._row = 0
        self._check_seconds = time.perf_counter() - self._start_time

    def get_trial_member(self, row: int) -> TrialMember:
        guards = self.guard.get_current_guards(row)
        return TrialMember(self._models[row], self.member_tensors[row], guards)

    def has_same_tensors(self) -> bool:
        """Return whether no parameter or buffer has been added, removed or replaced."""
        tensor_lists = zip(list_private_tensors(self._models), self.member_tensors, strict=True)
        return all(list(map(id, now)) == list(map(id, before)) for now, before in tensor_lists)

    def verify(self, trace: Trace) -> str | None:
        """Return how a member's own code differs from `trace`, or None.

        Each call runs the next member in rotation. A full verification also runs one member of
        each distinct state, and watches for side effects.
        """
        start_time = time.perf_counter()
        self._row = (self._row + 1) % len(self._models)
        is_full = trace.needs_full_verification
        for row in dict.fromkeys([*(self.guard.distinct_rows if is_full else ()), self._row]):
            leaves = [leaf[0] for leaf in tree_leaves(trace.load_rows(range(row, row + 1)))]
            difference = trace.step.find_difference(self.get_trial_member(row), leaves, is_full)
            if difference:
                return difference
        trace.needs_verification = trace.needs_full_verification = False
        trace.has_unverified_replays = False
        self._check_seconds += time.perf_counter() - start_time
        return None

    def has_time_budget(self) -> bool:
        return self._check_seconds <= _MAX_TIME_SHARE * (time.perf_counter() - self._start_time)

    def _check_tensors(self) -> None:
        tensors = [tensor for tensors in self.member_tensors for tensor in tensors]
        if len(list_movable_tensors(tensors)) < len(tensors):
            raise UnsupportedScheduleError(
                "some parameters or buffers share storage, are sparse, or are tensor subclasses"
            )
        if len(set(map(_describe_tensors, self.member_tensors))) > 1:
            raise UnsupportedScheduleError("the members' parameters or buffers differ in shape")

    def _check_references(self, context: ExecutionContext) -> None:
        if self.guard.reaches(
            part
            for member in context.optimizers
            for part in (*list_optimizers(member.optimizer), *list_schedulers(member.scheduler))
        ):
            raise UnsupportedScheduleError("the step can read an optimizer or a scheduler")
        # Stacking moves the tensors, so a view of one would no longer follow it.
        user_objects = [*context.optimizers.list_user_objects(), *context.callbacks]
        user_guard = PythonStateGuard(user_objects, self.guard.boundary_ids)
        others = (t for t in (*user_guard.tensors, *self.guard.list_other_tensors()) if t.numel())
        if not self.list_storage_addresses().isdisjoint(map(get_storage_address, others)):
            raise UnsupportedScheduleError("user code holds a view of a parameter or buffer")

    def list_storage_addresses(self) -> set[int | None]:
        return {get_storage_address(t) for tensors in self.member_tensors for t in tensors}


def _describe_tensors(tensors: list[Tensor]) -> tuple[Any, ...]:
    return tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in tensors)
