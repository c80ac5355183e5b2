"""Creates the objective and the members, and refuses by name what cannot be trained."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from dcl_fast.devices import require_memory
from dcl_fast.distributed import DistributedContext
from dcl_fast.objective.metrics import compute_accuracy
from dcl_fast.objective.objective import Objective, ScoreFunction, StepFunction
from dcl_fast.optim.factory import call_factory, create_member_optimizer
from dcl_fast.optim.member import MemberOptimizer
from dcl_fast.population.members import MemberSet
from dcl_fast.seeding import derive_seed, fork_generators, seed_generators
from dcl_fast.training.config import TrainerConfig


def create_objective(
    config: TrainerConfig,
    loss: ScoreFunction,
    metrics: Mapping[str, ScoreFunction] | None,
    step: StepFunction | None,
    clip_grad_norm: float | None,
    is_compiled: bool,
) -> Objective:
    if clip_grad_norm is not None and not clip_grad_norm > 0:
        raise ValueError(f"clip_grad_norm must be above 0, got {clip_grad_norm}")
    if metrics and "loss" in metrics:
        raise ValueError("a metric cannot be named 'loss'")
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise ValueError(
            "the loss has trainable parameters, and each member would need its own: make it a "
            "part of the model and pass step=, or freeze it with requires_grad_(False)"
        )
    functions = dict((metrics or {}).items())
    for function in (loss, *functions.values()):
        if isinstance(function, nn.Module):
            function.to(config.device)
    uses_bfloat16 = config.precision == "bfloat16"
    objective = Objective(
        loss, functions, step, clip_grad_norm, config.device, uses_bfloat16, is_compiled
    )
    if metrics is None and step is None and objective.is_classification:
        accuracy = partial(compute_accuracy, ignore_index=getattr(loss, "ignore_index", -100))
        return replace(objective, metrics={"accuracy": accuracy})
    return objective


def create_members(
    config: TrainerConfig,
    distributed: DistributedContext,
    make_model: Callable[..., nn.Module],
    shares_initialization: bool,
    optimizer_factory: Callable[..., Any],
    scheduler_factory: Callable[..., Any] | None,
    metric_names: Collection[str],
) -> tuple[MemberSet, list[MemberOptimizer]]:
    """Create this process's members, each under its own seed."""
    indices = distributed.get_member_indices(config.member_count)

    def create_local_members() -> tuple[MemberSet, list[MemberOptimizer]]:
        models: list[nn.Module] = []
        optimizers = []
        for index in indices:
            seed = derive_seed(config.seed, "init", 0 if shares_initialization else index)
            seed_generators(seed, config.device)
            model = call_factory(make_model, member=index)
            _check_model(model, models, len(indices), config.device)
            models.append(model.to(config.device))
            factories = optimizer_factory, scheduler_factory
            optimizers.append(create_member_optimizer(model, index, *factories, metric_names))
        return MemberSet(models, indices, config.device), optimizers

    with fork_generators(config.device):
        return distributed.run_on_all(create_local_members)


def has_cuda_float32_rnn(members: MemberSet) -> bool:
    return members.device.type == "cuda" and any(
        isinstance(module, nn.RNNBase) and module.weight_ih_l0.dtype is torch.float32
        for module in members.models[0].modules()
    )


def _check_model(
    model: Any, earlier_models: list[nn.Module], member_count: int, device: torch.device
) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"make_model returned a {type(model).__name__}, not an nn.Module")
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError("make_model returned a network with no trainable parameters")
    if any(map(nn.parameter.is_lazy, trainable)):
        raise ValueError("the network has lazy layers; run one forward pass in make_model")
    if not earlier_models:  # the weights, and as much again for the optimizer
        byte_count = 2 * member_count * sum(parameter.nbytes for parameter in trainable)
        require_memory(byte_count, device, f"{member_count} members", "lower the number of members")
    elif not set(trainable).isdisjoint(earlier_models[-1].parameters()):
        raise ValueError("make_model must return new trainable parameters at each call")
