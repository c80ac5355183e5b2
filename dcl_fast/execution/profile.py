"""A trial step on a copy of a member, which shows what the step does and what it costs."""

import copy
import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dcl_fast.data.batches import count_bytes, list_tensors
from dcl_fast.data.source import ExampleBatch
from dcl_fast.exchange.copies import plain_copy
from dcl_fast.execution.errors import UnsupportedScheduleError, convert_errors
from dcl_fast.execution.tracing.guards import PopulationGuard
from dcl_fast.execution.tracing.operator_log import OperatorLog
from dcl_fast.execution.tracing.side_effects import forbid_side_effects, revert_python_state
from dcl_fast.objective.objective import Objective
from dcl_fast.optim.member import OptimizerSet
from dcl_fast.population.members import MemberSet, get_storage_address, list_model_tensors
from dcl_fast.python_state import PythonStateGuard
from dcl_fast.seeding import fork_generators, get_host_generator_state

_FUSED_ATTENTION = re.compile(r"_scaled_dot_product_\w+_attention(_for_cpu)?")
_MIN_LONG_ATTENTION_BYTES = 16 << 20


@dataclass(frozen=True)
class StepProfile:
    """One member's step. It is counted and not timed, so that choices based on it repeat."""

    memory_format: torch.memory_format | None = None
    # Why the members cannot run on threads or from a trace, if they cannot.
    side_effect: str | None = None
    couples_members: bool = False  # one member's step uses a tensor that another's writes
    draws_random: bool = False  # on the host
    has_convolution: bool = False
    evaluates_in_float32: bool = False
    operator_count: int = 0  # 0 if no trial completed
    weight_bytes: int = 0
    batch_bytes: int = 0
    activation_bytes: int = 0  # saved for the backward pass
    attention_bytes: int = 0  # of the scores that a trace stores, and fused attention does not

    @property
    def has_long_attention(self) -> bool:
        return self.attention_bytes > max(self.activation_bytes, _MIN_LONG_ATTENTION_BYTES)

    @property
    def bytes_per_operator(self) -> float:
        """The smaller this is, the larger is the share of dispatch overhead."""
        if not self.operator_count:
            return math.inf
        return (self.activation_bytes + self.weight_bytes) / self.operator_count


def list_memory_formats(
    model: nn.Module, batch: Any, channels_last: bool | None
) -> list[torch.memory_format | None]:
    """Return the formats to try for 4-D inputs, in order."""
    if not any(tensor.ndim == 4 for tensor in list_tensors(batch)):
        return [None]
    if channels_last is None and any(isinstance(module, nn.Conv2d) for module in model.modules()):
        return [torch.channels_last, torch.contiguous_format]
    return [torch.channels_last if channels_last else torch.contiguous_format]


def profile_step(
    members: MemberSet,
    optimizers: OptimizerSet,
    objective: Objective,
    example: ExampleBatch,
    memory_formats: list[torch.memory_format | None],
    can_evaluate: bool,
) -> StepProfile:
    """Return the profile for the first of `memory_formats` in which the step runs.

    `can_evaluate` says that `objective` may be called on a model in eval mode.
    """
    profile = StepProfile(memory_formats[-1])
    if any(map(_has_outside_parameter, members.models, optimizers)):
        side_effect = "the optimizers hold a parameter outside the members"
        return replace(profile, side_effect=side_effect, couples_members=True)
    # Members can differ in settings such as a dropout probability, which their repr shows.
    models = list({repr(model): model for model in reversed(members.models)}.values())
    guard = PopulationGuard(models, list(map(list_model_tensors, models)), objective.user_functions)
    for memory_format in memory_formats:
        trial_objective = replace(objective, memory_format=memory_format, is_compiled=False)
        profiles = []
        try:
            for row, model in enumerate(models):
                with (
                    revert_python_state(guard.get_current_guards(row)),
                    convert_errors("a trial of the step failed"),  # as view() on channels-last
                    fork_generators(objective.device),
                ):
                    profiles.append(
                        _run_trial(model, members, trial_objective, example, can_evaluate)
                    )
        except UnsupportedScheduleError as error:
            profile = replace(profile, side_effect=str(error))
            if not profiles:
                continue
            return replace(_select_profile(profiles), side_effect=str(error))
        return _select_profile(profiles)
    return profile


class _AttentionLog(OperatorLog):
    score_count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _FUSED_ATTENTION.fullmatch(func.overloadpacket.__name__):
            self.score_count += args[0].shape[:-1].numel() * args[1].shape[-2]
        return super().__torch_dispatch__(func, types, args, kwargs)


def _select_profile(profiles: list[StepProfile]) -> StepProfile:
    return max(profiles, key=lambda profile: (profile.couples_members, profile.draws_random))


def _has_outside_parameter(model: nn.Module, optimizer: Any) -> bool:
    outside = set(optimizer.list_parameters()).difference(model.parameters())
    return any(parameter.requires_grad for parameter in outside)


def _get_sorted_shape(tensor: Tensor) -> tuple[int, ...]:
    """This is equal for a weight, its casts and its transposes."""
    return tuple(sorted(tensor.shape))


@torch.enable_grad()
def _run_trial(
    original: nn.Module,
    members: MemberSet,
    objective: Objective,
    example: ExampleBatch,
    can_evaluate: bool,
) -> StepProfile:
    model = plain_copy(original)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        if parameter.ndim == 4 and objective.memory_format is torch.channels_last:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    weight_shapes = set(map(_get_sorted_shape, model.parameters()))
    saved_bytes: dict[int, int] = {}

    def pack_tensor(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided and _get_sorted_shape(tensor) not in weight_shapes:
            saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    training_batch, *eval_batches = (copy.deepcopy(example.batch) for _ in range(3))
    inputs = PythonStateGuard([model, training_batch, eval_batches]).tensors
    log, generator_state = _AttentionLog(inputs), get_host_generator_state()
    evaluates_in_float32 = False
    with torch.compiler.set_stance("force_eager"), forbid_side_effects(allows_logging=True), log:
        with torch.autograd.graph.saved_tensors_hooks(pack_tensor, lambda tensor: tensor):
            loss = objective.forward(model, training_batch).loss
        torch.autograd.grad(loss, parameters, allow_unused=True)
        entries, score_count = log.entries[len(inputs) :], log.score_count
        if can_evaluate:
            with torch.no_grad(), suppress(Exception):
                replace(objective, uses_bfloat16=False).forward(model.eval(), eval_batches[0])
                evaluates_in_float32 = True
            if not evaluates_in_float32 and objective.memory_format is torch.channels_last:
                objective.forward(model, eval_batches[1])
    couples_members = _reads_trainable_parameter(log, members)
    return StepProfile(
        objective.memory_format,
        side_effect="the step reads a member other than its argument" if couples_members else None,
        couples_members=couples_members,
        draws_random=get_host_generator_state() != generator_state,
        has_convolution=any(entry[0] is torch.ops.aten.convolution.default for entry in entries),
        evaluates_in_float32=evaluates_in_float32,
        operator_count=len(entries),
        weight_bytes=sum(parameter.nbytes for parameter in parameters),
        batch_bytes=int(example.scale * count_bytes(example.batch)),
        activation_bytes=int(example.scale * sum(saved_bytes.values())),
        attention_bytes=int(example.scale * 4 * score_count),
    )


def _reads_trainable_parameter(log: OperatorLog, members: MemberSet) -> bool:
    """The trial ran on a copy, so it reached any real member through a closure or a global."""
    addresses = {get_storage_address(constant.tensor) for constant in log.constants} - {0, None}
    return bool(addresses) and any(
        parameter.requires_grad and get_storage_address(parameter) in addresses
        for model in members.models
        for parameter in model.parameters()
    )
