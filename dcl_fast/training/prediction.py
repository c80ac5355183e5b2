"""Trainer.predict"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from dcl_fast.data.batches import map_tensors
from dcl_fast.population.modes import evaluation_mode
from dcl_fast.training.components import Components
from dcl_fast.training.inference import (
    Forward,
    combine_outputs,
    compute_outputs,
    create_ordered_batches,
)


class Predictor:
    def __init__(self, components: Components, data: Any, forward: Forward | None) -> None:
        if isinstance(data, DataLoader) and isinstance(data.sampler, RandomSampler):
            raise ValueError(
                "the DataLoader shuffles, so its outputs could not be matched to samples"
            )
        self._members, self._distributed = components.members, components.distributed
        self._averaged_model = averaged_model = components.averaged_model
        self._batches = create_ordered_batches(data, averaged_model.loader_config)
        self._forward, self._has_user_forward = (
            partial(averaged_model.forward, forward),
            bool(forward),
        )

    def predict_model(self, model: nn.Module) -> Any:
        with self._averaged_model.inference_context():
            return compute_outputs([model], self._batches(), self._forward)

    def predict_members(self) -> Any:
        """Return [members, samples, ...], with NaN for a member that has diverged."""
        alive, _ = self._list_alive()

        def stack_outputs(outputs: Iterator[Any]) -> Any:
            return combine_outputs(
                list(_mask(outputs, alive, math.nan)), partial(torch.stack, dim=1)
            )

        rank_outputs = self._run_members(stack_outputs)
        by_member = [map_tensors(lambda x: x.transpose(0, 1), output) for output in rank_outputs]
        return combine_outputs(by_member, torch.cat)

    def predict_ensemble(self) -> Any:
        objective, (alive, alive_count) = self._averaged_model.objective, self._list_alive()
        # Where a step or the model computes the loss, cross-entropy is only an unused default.
        averages_probabilities = (
            objective.is_classification
            and self._averaged_model.input_count
            and not self._has_user_forward
        )

        def sum_outputs(outputs: Iterator[Any]) -> Any:
            terms = map(objective.to_ensemble_term, outputs) if averages_probabilities else outputs
            return reduce(lambda *pair: combine_outputs(pair, _sum), _mask(terms, alive, 0))

        mean = combine_outputs(self._run_members(sum_outputs), lambda x: _sum(x) / alive_count)
        return objective.from_ensemble_mean(mean) if averages_probabilities else mean

    def _list_alive(self) -> tuple[list[bool], int]:
        """Return the flags of the local members, and the count over all processes."""
        alive = self._members.list_alive()
        if not (count := sum(self._distributed.concatenate(alive))):
            raise FloatingPointError("every member has reached NaN or Inf")
        return alive, count

    def _run_members(self, merge: Any) -> list[Any]:
        """Return each rank's merged outputs."""
        models = self._members.models
        with self._averaged_model.inference_context(), evaluation_mode(models):
            return self._distributed.all_gather(
                lambda: compute_outputs(models, self._batches(), self._forward, merge)
            )


def _sum(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).sum(0)


def _mask(outputs: Iterator[Any], alive: list[bool], value: float) -> Iterator[Any]:
    """Fill the outputs of diverged members with `value`, or with 0 if they are integers."""

    def fill_tensor(tensor: Tensor) -> Tensor:
        return torch.full_like(tensor, value if tensor.is_floating_point() else 0)

    for output, is_alive in zip(outputs, alive, strict=True):
        yield output if is_alive else map_tensors(fill_tensor, output)
