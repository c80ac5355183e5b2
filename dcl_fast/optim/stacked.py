"""Steps stock SGD, Adam or AdamW for a block of members at once, with its state stacked too."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from dcl_fast.optim import update_rules
from dcl_fast.optim.member import MemberOptimizer, OptimizerSet
from dcl_fast.optim.schedules import Hyperparameters, HyperparameterSchedule, read_hyperparameters
from dcl_fast.population.stack import TensorStack, create_empty_stack, split_rows

_UNSUPPORTED_OPTIONS = "dampening", "amsgrad", "maximize", "differentiable"


class _GroupStructure(NamedTuple):
    """Everything about a parameter group except its hyperparameters."""

    variant: bool  # as `update_rules` takes it
    state_names: tuple[str, ...]
    positions: tuple[int, ...]  # of its trainable parameters in the stack


@dataclass
class UpdatePlan:
    """The hyperparameters of consecutive steps."""

    shared: list[Hyperparameters]  # by step; empty if the members' differ
    table: Tensor | None  # on the device: [steps, groups, hyperparameters, members or 1]

    @property
    def cache_key(self) -> Hashable:
        """What a CUDA graph does not read from the table: all but the learning rate."""
        constants = tuple(tuple(group[1:] for group in step) for step in self.shared)
        return constants, None if self.table is None else self.table.shape


class StackedOptimizer:
    """Each member's optimizer state becomes a row of a stack, so it can still step on its own."""

    @classmethod
    def create(
        cls, optimizers: OptimizerSet, stack: TensorStack, is_captured: bool
    ) -> "StackedOptimizer | None":
        """Return None unless the optimizers are stock, elementwise and alike in structure.

        With `is_captured`, the learning rate is read from the device, as a CUDA graph requires.
        """
        groups = _find_common_structure(optimizers, stack)
        return None if groups is None else cls(optimizers, stack, groups, is_captured)

    def __init__(
        self,
        optimizers: OptimizerSet,
        stack: TensorStack,
        groups: tuple[_GroupStructure, ...],
        is_captured: bool,
    ) -> None:
        self._optimizers, self._stack, self._groups = optimizers, stack, groups
        self._is_captured = is_captured
        self._is_sgd = type(optimizers[0].optimizer) is SGD
        self._state = {
            position: {name: self._stack_state(position, name) for name in group.state_names}
            for group in groups
            for position in group.positions
        }
        self._state_rows = self._list_state_rows()
        self._block_views: dict[Hashable, list[list[Tensor]]] = {}
        self._read_schedule()

    def plan_steps(self, step_count: int) -> UpdatePlan | None:
        """Advance the schedulers. None means that they cannot be stepped ahead."""
        if (steps := self._schedule.advance(step_count)) is None:
            return None
        shared = [leaders[0] for leaders in steps] if self._is_fused else []
        if self._is_fused and not self._is_captured:
            return UpdatePlan(shared, None)
        weights = self._stack.tensors[next(iter(self._state))]
        table = torch.tensor(steps, dtype=torch.float32 if self._is_fused else weights.dtype)
        table = table.permute(0, 2, 3, 1)
        if not self._is_fused:
            table = table[..., self._leader_indices]
        return UpdatePlan(shared, table.to(weights.device, non_blocking=True))

    def step(
        self, rows: range, gradients: Mapping[int, Tensor], plan: UpdatePlan, step_index: int
    ) -> None:
        """`gradients` are [rows, ...], by position in the stack."""
        for group_index, group in enumerate(self._groups):
            if not (positions := tuple(i for i in group.positions if i in gradients)):
                continue
            weights, *state = self._get_block_views(rows, positions)
            grads = [
                match_strides(gradients[i], w) for i, w in zip(positions, weights, strict=True)
            ]
            if self._is_fused:
                learning_rate, *constants = plan.shared[step_index][group_index]
                if plan.table is not None:
                    learning_rate = plan.table[step_index, group_index, 0, 0]
                rule = update_rules.step_fused_sgd if self._is_sgd else update_rules.step_fused_adam
                rule(weights, grads, state, (learning_rate, *constants), group.variant)
            else:
                assert plan.table is not None
                table = plan.table[step_index, group_index, :, rows.start : rows.stop]
                self._step_by_member(weights, grads, state, table, group.variant)

    def synchronize(self) -> None:
        """Bring every member's optimizer and scheduler up to date, for other code to use."""
        self._schedule.synchronize()

    def refresh(self) -> bool:
        """Read what other code has changed since `synchronize`. Return False if that makes the
        stacked state invalid."""
        if _find_common_structure(self._optimizers, self._stack) != self._groups:
            return False
        if list(map(id, self._list_state_rows())) != list(map(id, self._state_rows)):
            return False
        self._read_schedule()
        return True

    def close(self) -> None:
        """Give each member's state memory of its own again."""
        self.synchronize()
        for position, stacks in self._state.items():
            for state in self._list_member_states(position):
                state.update({name: state[name].clone() for name in stacks if name in state})

    def _read_schedule(self) -> None:
        self._schedule = schedule = HyperparameterSchedule(self._optimizers)
        self._leader_indices = torch.tensor(schedule.leader_indices)
        counts = [stacks["step"] for stacks in self._state.values() if "step" in stacks]
        has_equal_counts = not counts or bool((torch.stack(counts).diff() == 0).all())
        # The momentum is a constant of a fused kernel, so cycling it would need a graph each step.
        groups = schedule.leaders[0].optimizer.param_groups
        needs_table = self._is_captured and any("max_momentum" in group for group in groups)
        self._is_fused = len(schedule.leaders) == 1 and has_equal_counts and not needs_table

    def _step_by_member(
        self,
        weights: list[Tensor],
        gradients: list[Tensor],
        state: list[list[Tensor]],
        table: Tensor,
        variant: bool,
    ) -> None:
        rule = update_rules.step_sgd_by_member if self._is_sgd else update_rules.step_adam_by_member
        for weight, gradient, *weight_state in zip(weights, gradients, *state, strict=True):
            hyperparameters = table.reshape(*table.shape, *[1] * (weight.ndim - 1)).unbind()
            rule(weight, gradient, weight_state, hyperparameters, variant)

    def _list_member_states(self, position: int) -> list[dict[str, Any]]:
        members = zip(self._optimizers, self._stack.member_tensors, strict=True)
        return [member.optimizer.state[tensors[position]] for member, tensors in members]

    def _list_state_rows(self) -> list[Tensor | None]:
        return [
            state.get(name)
            for position, stacks in self._state.items()
            for state in self._list_member_states(position)
            for name in stacks
        ]

    def _stack_state(self, position: int, name: str) -> Tensor:
        """Missing state starts at zero, which gives the same first step."""
        weights = self._stack.tensors[position]
        template = weights.new_empty((), dtype=torch.float32) if name == "step" else weights[0]
        stack = create_empty_stack(template, len(weights)).zero_()
        for state, row in zip(self._list_member_states(position), split_rows(stack), strict=True):
            state[name] = row if state.get(name) is None else row.copy_(state[name])
        return stack

    def _get_block_views(self, rows: range, positions: tuple[int, ...]) -> list[list[Tensor]]:
        """Return the weights of `rows`, and then a list for each kind of state."""
        if (rows, positions) not in self._block_views:
            stacks = ([self._stack.tensors[i], *self._state[i].values()] for i in positions)
            self._block_views[rows, positions] = [
                [stack[rows.start : rows.stop] for stack in same_kind]
                for same_kind in zip(*stacks, strict=True)
            ]
        return self._block_views[rows, positions]


def match_strides(gradient: Tensor, weight: Tensor) -> Tensor:
    """Fused optimizers pair values by address."""
    if gradient.stride() == weight.stride():
        return gradient
    return torch.empty_like(weight).copy_(gradient)


def _find_common_structure(
    optimizers: OptimizerSet, stack: TensorStack
) -> tuple[_GroupStructure, ...] | None:
    if optimizers.runs_user_code_in_step():
        return None
    structures = set(map(_describe_structure, optimizers, stack.member_tensors))
    if len(structures) > 1 or not (groups := structures.pop()):
        return None
    dtypes = {stack.tensors[position].dtype for group in groups for position in group.positions}
    return groups if dtypes and dtypes <= {torch.float32, torch.float64} else None


def _describe_structure(
    member: MemberOptimizer, tensors: list[Tensor]
) -> tuple[_GroupStructure, ...] | None:
    optimizer = member.optimizer
    if type(optimizer) not in (SGD, Adam, AdamW):
        return None
    if any(isinstance(value, Tensor) for group in read_hyperparameters(member) for value in group):
        return None
    positions, groups = {tensor: i for i, tensor in enumerate(tensors)}, []
    for group in optimizer.param_groups:
        trainable = [parameter for parameter in group["params"] if parameter.requires_grad]
        if (
            any(group.get(name) for name in _UNSUPPORTED_OPTIONS)
            # SGD skips its momentum buffer while a scheduler holds the momentum at 0.
            or 0 in (group.get("base_momentum"), group.get("max_momentum"))
            or len(set(trainable).intersection(positions)) < len(trainable)
        ):
            return None
        state_names: tuple[str, ...]
        if type(optimizer) is SGD:
            variant = group["nesterov"]
            state_names = ("momentum_buffer",) if group["momentum"] else ()
        else:
            variant = group["decoupled_weight_decay"]
            state_names = "exp_avg", "exp_avg_sq", "step"
        groups.append(_GroupStructure(variant, state_names, tuple(positions[p] for p in trainable)))
    return tuple(groups)
