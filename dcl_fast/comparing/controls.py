"""What the alternatives need beyond a Trainer of one member."""

import math
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dcl_fast.exchange.copies import plain_copy
from dcl_fast.torch_internals import foreach_lerp_
from dcl_fast.training.callbacks.base import Callback


class MovingAverage(Callback):
    """Makes a one-member Trainer end in an exponential moving average of its weights. That takes
    the place of the members' average, so it is refitted, scored and saved in the same way.

    The decay after n steps is (1 + n) / (10 + n), as TensorFlow's is while it warms up. It thus
    covers about the last tenth of a run of any length, and has nothing to tune. It takes in the
    weights at exchanges, which it spaces at a hundredth of the steps so far.
    """

    state_key = "MovingAverage"

    def __init__(self) -> None:
        self._means: dict[int, Tensor] = {}  # by the parameter's place in the network
        self._steps = 0  # at the last update

    def on_fit_start(self, trainer: Any) -> None:
        (self._model,) = trainer.models
        self._means = {
            i: self._means.get(i, weight.detach()).to(
                weight.device, torch.promote_types(weight.dtype, torch.float32), copy=True
            )
            for i, weight in enumerate(self._model.parameters())
            if weight.requires_grad
        }
        trainer.components.averaged_model.create_substitute = self._network

    @torch.no_grad()
    def on_exchange(self, trainer: Any) -> None:
        weights = list(self._model.parameters())
        now = [weights[i].to(mean.dtype) for i, mean in self._means.items()]
        decay = math.prod((1 + n) / (10 + n) for n in range(self._steps + 1, trainer.steps + 1))
        foreach_lerp_(list(self._means.values()), now, 1 - decay)
        self._steps, trainer.communicator.every = trainer.steps, max(1, trainer.steps // 100)

    @torch.no_grad()
    def _network(self) -> nn.Module:
        model = plain_copy(self._model)
        for i, weight in enumerate(model.parameters()):
            weight.copy_(self._means.get(i, weight))
        return model

    def state_dict(self) -> dict[str, Any]:
        return {"means": self._means, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._means, self._steps = state["means"], state["steps"]


def scale_rates(optimizer: Optimizer, factor: float) -> list[Any]:
    """Returns the rates from before."""
    before = [group.get("lr") for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, before, strict=True):
        if rate is not None:
            group["lr"] = rate * factor
    return before


class Stretched:
    """A user's scheduler, which takes `pace` steps for each of ours, and whose rates are multiplied
    by `factor`. Some schedulers ignore the optimizer's first rate and others build on its last, so
    the factor is applied after each of their steps, and taken off before the next."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, pace: Fraction, factor: float) -> None:
        self._scheduler, self._optimizer = scheduler, optimizer
        self._pace, self._factor, self._steps = pace.as_integer_ratio(), factor, 0
        self._rates = scale_rates(optimizer, factor)
        self._schedulers = [scheduler]  # as torch's composite schedulers list their parts

    def step(self) -> None:
        theirs, ours = self._pace
        self._steps += 1
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        for _ in range((self._steps - 1) * theirs // ours, self._steps * theirs // ours):
            self._scheduler.step()
        self._rates = scale_rates(self._optimizer, self._factor)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "rates": self._rates, "own": self._scheduler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self._rates = state["steps"], state["rates"]
        self._scheduler.load_state_dict(state["own"])
