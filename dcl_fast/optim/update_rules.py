"""SGD and Adam on [members, ...] stacks.

`hyperparameters` are the learning rate and the weight decay, followed by SGD's momentum or by
Adam's betas and eps. `variant` is `nesterov` for SGD, and `decoupled_weight_decay` for Adam.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from dcl_fast.torch_internals import foreach_add_


def step_fused_sgd(
    weights: list[Tensor],
    gradients: list[Tensor],
    state: list[list[Tensor]],
    hyperparameters: Sequence[Any],
    variant: bool,
) -> None:
    learning_rate, weight_decay, momentum = hyperparameters
    buffers: list[Any] = state[0] if momentum else [None] * len(weights)
    sgd(
        weights,
        gradients,
        buffers,
        fused=True,
        weight_decay=weight_decay,
        momentum=momentum,
        lr=learning_rate,
        dampening=0,
        nesterov=variant,
        maximize=False,
    )


def step_fused_adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    state: list[list[Tensor]],
    hyperparameters: Sequence[Any],
    variant: bool,
) -> None:
    exp_avgs, exp_avg_sqs, step_counts = state
    learning_rate, weight_decay, beta1, beta2, eps = hyperparameters
    # `adam` increments the first member's count.
    foreach_add_([counts[1:] for counts in step_counts], 1)
    adam(
        weights,
        gradients,
        exp_avgs,
        exp_avg_sqs,
        [],
        [counts[0] for counts in step_counts],
        fused=True,
        decoupled_weight_decay=variant,
        amsgrad=False,
        beta1=beta1,
        beta2=beta2,
        lr=learning_rate,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )


def step_sgd_by_member(
    weight: Tensor,
    gradient: Tensor,
    state: list[Tensor],
    hyperparameters: Sequence[Tensor],
    variant: bool,
) -> None:
    """`state` is empty for a group without momentum."""
    learning_rate, weight_decay, momentum = hyperparameters
    gradient = gradient.addcmul(weight, weight_decay)
    if state:
        velocity = torch.addcmul(gradient, state[0], momentum, out=state[0])
        gradient = gradient.addcmul_(velocity, momentum) if variant else velocity
    weight.addcmul_(gradient, learning_rate, value=-1)


def step_adam_by_member(
    weight: Tensor,
    gradient: Tensor,
    state: list[Tensor],
    hyperparameters: Sequence[Tensor],
    variant: bool,
) -> None:
    exp_avg, exp_avg_sq, step_counts = state
    learning_rate, weight_decay, beta1, beta2, eps = hyperparameters
    step_counts = step_counts.add_(1).view_as(learning_rate)
    if variant:
        weight.mul_(1 - learning_rate * weight_decay)
    else:
        gradient = gradient.addcmul(weight, weight_decay)
    exp_avg.lerp_(gradient, 1 - beta1)
    exp_avg_sq.lerp_(gradient.square(), 1 - beta2)
    bias_correction2_sqrt = (1 - beta2**step_counts).sqrt()
    update = torch.div(exp_avg, exp_avg_sq.sqrt().add_(eps * bias_correction2_sqrt))
    step_size = learning_rate * bias_correction2_sqrt / (1 - beta1**step_counts)
    weight.addcmul_(update, step_size, value=-1)
