"""Steps stock schedulers ahead of a round, to read the hyperparameters of all its steps at once."""

import copy
from collections.abc import Hashable
from typing import Any

from dcl_fast.optim.member import MemberOptimizer, OptimizerSet
from dcl_fast.optim.stock import iterate_scheduler_tree, list_scheduler_functions
from dcl_fast.python_state import PythonStateGuard
from dcl_fast.seeding import get_host_generator_state
from dcl_fast.torch_internals import mark_optimizer_stepped

# For each parameter group, in the order that `update_rules` takes them.
Hyperparameters = tuple[tuple[Any, ...], ...]


def read_hyperparameters(member: MemberOptimizer) -> Hyperparameters:
    return tuple(
        (group["lr"], group["weight_decay"], *group["betas"], group["eps"])
        if "betas" in group
        else (group["lr"], group["weight_decay"], group["momentum"])
        for group in member.optimizer.param_groups
    )


class HyperparameterSchedule:
    """Members with equal hyperparameters and schedulers form a group, and only the scheduler of
    its first member, the leader, is stepped. `synchronize` updates the others."""

    def __init__(self, optimizers: OptimizerSet) -> None:
        self._optimizers = optimizers
        leader_indices: dict[Hashable, int] = {}
        self.leaders: list[MemberOptimizer] = []
        self.leader_indices: list[int] = []  # into `leaders`, by row
        for row, member in enumerate(optimizers):
            mark_optimizer_stepped(member.optimizer)
            key = read_hyperparameters(member), self._identify_scheduler(row)
            if key not in leader_indices:
                leader_indices[key] = len(self.leaders)
                self.leaders.append(member)
            self.leader_indices.append(leader_indices[key])
        self._scheduled = [leader for leader in self.leaders if self._is_scheduled(leader)]
        self._functions = [
            f for m in self._scheduled for f in list_scheduler_functions(m.scheduler)
        ]
        self._function_guard = PythonStateGuard(self._functions, follows_globals=True)
        self._is_synchronized = True

    def advance(self, step_count: int) -> list[list[Hyperparameters]] | None:
        """Return each leader's hyperparameters for each of the next steps.

        If a scheduler's function changes other state or draws random numbers, nothing is advanced
        and the result is None: that function must run between the steps, once for each member.
        """
        if not self._functions:
            return self._step_leaders(step_count)
        if self._function_guard.has_changed():
            self._function_guard = PythonStateGuard(self._functions, follows_globals=True)
        if not self._function_guard.iterators:
            self._function_guard.save()
            generator_state, copies = get_host_generator_state(), self._copy_scheduler_state()
            result = self._step_leaders(step_count)
            if not self._function_guard.revert() and get_host_generator_state() == generator_state:
                return result
            for table, contents in copies:
                table.update(contents)
        self._optimizers.has_scheduler_side_effects = True
        return None

    def synchronize(self) -> None:
        """Bring every member's scheduler and parameter groups up to date."""
        if self._is_synchronized:
            return
        self._is_synchronized = True
        for member, leader_index in zip(self._optimizers, self.leader_indices, strict=True):
            leader = self.leaders[leader_index]
            if leader is member or not self._is_scheduled(member):
                continue
            member.scheduler.load_state_dict(copy.deepcopy(leader.scheduler.state_dict()))
            groups = zip(member.optimizer.param_groups, leader.optimizer.param_groups, strict=True)
            for group, leader_group in groups:
                group.update(leader_group, params=group["params"])

    def _is_scheduled(self, member: MemberOptimizer) -> bool:
        return self._optimizers.schedules_by_step and bool(member.interval_schedulers)

    def _identify_scheduler(self, row: int) -> Hashable:
        member = self._optimizers[row]
        if not self._is_scheduled(member):
            return None
        if not self._optimizers.has_uniform_schedulers:
            return row
        # Even one factory can return different schedulers, and a callback can modify one.
        groups = [{**group, "params": None} for group in member.optimizer.param_groups]
        return PythonStateGuard([member.scheduler, groups], {id(member.optimizer)}).signature

    def _step_leaders(self, step_count: int) -> list[list[Hyperparameters]]:
        self._is_synchronized, steps = False, []
        for _ in range(step_count):
            steps.append([read_hyperparameters(leader) for leader in self.leaders])
            for leader in self._scheduled:
                leader.scheduler.step()
        return steps

    def _copy_scheduler_state(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """Stock schedulers rebind their attributes, so shallow copies are enough."""
        tables: list[dict[str, Any]] = []
        for leader in self._scheduled:
            tables += map(vars, iterate_scheduler_tree(leader.scheduler))
            tables += leader.optimizer.param_groups
        return [(table, dict(table)) for table in tables]
