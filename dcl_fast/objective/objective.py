"""The one forward and backward pass, which every executor runs or traces."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dcl_fast.data.batches import count_samples, map_tensors
from dcl_fast.objective.metrics import BatchScores, is_stateful_metric
from dcl_fast.objective.reductions import ReductionTracker

ScoreFunction = Callable[[Any, Any], Tensor]
StepFunction = Callable[[nn.Module, Any], Tensor | Mapping[str, Any]]


class StepOutput(NamedTuple):
    loss: Tensor
    scores: BatchScores
    output: Any  # the model's, or None if the step or the model computed the loss


@dataclass(frozen=True)
class Objective:
    loss: ScoreFunction
    metrics: Mapping[str, ScoreFunction]
    step: StepFunction | None
    clip_grad_norm: float | None
    device: torch.device
    uses_bfloat16: bool
    is_compiled: bool
    memory_format: torch.memory_format | None = None  # of a batch's 4-D tensors
    # Autocast would run cuDNN's recurrent layers in float16, whose gradients underflow.
    keeps_rnns_in_float32: bool = False

    @property
    def precision(self) -> str:
        return "bfloat16" if self.uses_bfloat16 else "float32"

    @property
    def is_classification(self) -> bool:
        return self.loss is F.cross_entropy or isinstance(self.loss, nn.CrossEntropyLoss)

    @property
    def user_functions(self) -> list[Any]:
        """Everything that a step calls besides the model."""
        functions = (metric for metric in self.metrics.values() if not is_stateful_metric(metric))
        return [self.loss, self.step, *functions]

    @cached_property
    def stateful_metrics(self) -> dict[str, Any]:
        return {name: m for name, m in self.metrics.items() if is_stateful_metric(m)}

    def forward(self, model: nn.Module, batch: Any) -> StepOutput:
        returns_loss = self.step is not None or isinstance(batch, Mapping)
        if not returns_loss and (not isinstance(batch, tuple | list) or len(batch) < 2):
            raise TypeError(
                "samples must be (input, ..., target) tuples, or dicts of the model's "
                f"arguments, but a batch is a {type(batch).__name__}; for anything else pass step="
            )
        if self.memory_format:
            batch = map_tensors(self.apply_memory_format, batch)
        if returns_loss:
            return self._forward_with_own_loss(model, batch)
        output = self._call_model(model, batch)
        if self.uses_bfloat16 and isinstance(output, Tensor):
            output = _promote_bfloat16(output)
        return self.score_output(output, batch[-1])

    def backward(self, model: nn.Module, batches: list[Any]) -> list[BatchScores]:
        """Accumulate the gradient of the joint loss of `batches` in `model`, and clip it."""
        batch_scores = []
        for batch in batches:
            loss, scores, _ = self.forward(model, batch)
            if len(batches) > 1:
                loss = loss * scores.table[1, 0].to(loss.dtype)
            loss.backward()
            batch_scores.append(scores)
        if len(batches) > 1 and batch_scores[0].columns[0][1] != "total":
            total_weight = torch.stack([scores.table[1, 0] for scores in batch_scores]).sum()
            total_weight = torch.where(total_weight == 0, 1, total_weight)
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.div_(total_weight)
        if self.clip_grad_norm is not None:
            nn.utils.clip_grad_norm_(model.parameters(), self.clip_grad_norm)
        return batch_scores

    def score_output(self, output: Any, target: Any) -> StepOutput:
        with ReductionTracker() as tracker:
            values = {"loss": _check_scalar("the loss", self.loss(output, target))}
            with torch.no_grad():
                for name, metric in self.metrics.items():
                    if name not in self.stateful_metrics:
                        values[name] = _check_scalar(f"the metric '{name}'", metric(output, target))
        count = count_samples([target])
        scores = {name: tracker.get_score(value, count) for name, value in values.items()}
        inputs = (map_tensors(Tensor.detach, output), target) if self.stateful_metrics else None
        batch_scores = BatchScores.from_scores(scores, self.device, inputs)
        return StepOutput(values["loss"], batch_scores, output)

    def to_ensemble_term(self, output: Any) -> Tensor | None:
        """Return what an ensemble averages: class probabilities, or else the output itself."""
        if not isinstance(output, Tensor):
            return None
        return output.softmax(1) if self.is_classification else output

    def from_ensemble_mean(self, mean: Tensor) -> Tensor:
        """Return the output of an ensemble, in the form of a member's output."""
        if not self.is_classification:
            return mean
        return mean.clamp(min=torch.finfo(mean.dtype).tiny).log()

    def call_with_autocast(self, function: Callable[..., Any], *arguments: Any) -> Any:
        is_enabled = self.uses_bfloat16
        # A cached cast would become a constant of a trace.
        with (
            torch.autocast(self.device.type, torch.bfloat16, is_enabled, cache_enabled=False),
            _Float32RnnMode() if is_enabled and self.keeps_rnns_in_float32 else nullcontext(),
        ):
            return function(*arguments)

    def apply_memory_format(self, tensor: Tensor) -> Tensor:
        if tensor.ndim != 4:
            return tensor
        if self.memory_format is torch.channels_last:
            # With one channel, only `to` gives the strides that make convolutions channels-last.
            return tensor.to(memory_format=torch.channels_last)
        return tensor.contiguous()

    @cached_property
    def _call_model(self) -> Callable[[nn.Module, Any], Any]:
        return torch.compile(self._call_uncompiled) if self.is_compiled else self._call_uncompiled

    def _call_uncompiled(self, model: nn.Module, batch: Any) -> Any:
        return self.call_with_autocast(self.step or _call_with_inputs, model, batch)

    def _forward_with_own_loss(self, model: nn.Module, batch: Any) -> StepOutput:
        tracker = ReductionTracker()
        with nullcontext() if self.is_compiled else tracker:
            values = _extract_scalars(self._call_model(model, batch), self.step is not None)
        weight = tracker.get_score(values["loss"], count_samples(batch)).weight
        scores = {name: tracker.get_score(value, weight) for name, value in values.items()}
        return StepOutput(values["loss"], BatchScores.from_scores(scores, self.device, None), None)


class _Float32RnnMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            return func(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return func(*map_tensors(_promote_bfloat16, args), **(kwargs or {}))


def _promote_bfloat16(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


def _call_with_inputs(model: nn.Module, batch: Any) -> Any:
    return model(**batch) if isinstance(batch, Mapping) else model(*batch[:-1])


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape in ((), (1,))
    return isinstance(value, Real | np.bool_)


def _check_scalar(subject: str, value: Any) -> Any:
    if not _is_scalar(value):
        actual = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
        raise TypeError(f"{subject} must be one number for a batch, got {actual}")
    return value.reshape(()) if getattr(value, "ndim", 0) else value


def _extract_scalars(result: Any, is_from_step: bool) -> dict[str, Any]:
    values: Mapping[str, Any] = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(loss := values.get("loss"), Tensor) or not _is_scalar(loss):
        requirement = "must return a scalar loss, or a dict with one under 'loss'"
        if is_from_step:
            raise TypeError(f"step {requirement}")
        raise TypeError(f"model(**batch) {requirement}; to compute it yourself pass step=")
    # In a model's output, a tensor of shape [1] is the output for one sample, and not a score.
    names = (
        name
        for name, value in values.items()
        if _is_scalar(value) and (is_from_step or not getattr(value, "ndim", 0))
    )
    return {name: _check_scalar(name, values[name]) for name in ("loss", *names)}
