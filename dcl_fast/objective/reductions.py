"""Finds the weight of a batch's score, so that batches add up to the score of the whole set.

It observes the torch calls that compute the score: a cross-entropy is a mean over its labelled
targets, by their class weights, and `a.sum() / b` is a mean over `b`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_TARGET_MEANS = {"cross_entropy", "nll_loss"}
_ELEMENT_MEANS = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss", "mean"),
}
_DIVISIONS = {"div", "__truediv__", "true_divide", "divide"}
_CONVERSIONS = {"float", "double", "to", "detach", "item"}
_TOTAL_PRESERVING = {"add", "__radd__", "sub", "add_", *_CONVERSIONS}


class WeightedScore(NamedTuple):
    """The whole set's score is the weighted mean of `mean`, followed by `transform`."""

    mean: Any
    weight: Tensor | float
    transform: str = ""  # or "sqrt", "exp", or "total" for the sum instead of the mean


_UNDIVIDED_SUM = WeightedScore(None, 0)


def _count_targets(logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor | float:
    if target.is_floating_point():  # class probabilities
        return logits.numel() // logits.shape[min(1, logits.ndim - 1)]
    is_labelled = target != options.get("ignore_index", -100)
    if (class_weights := options.get("weight")) is None:
        return torch.sum(is_labelled)
    return torch.sum(class_weights[target.long() * is_labelled] * is_labelled)


class ReductionTracker(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # By id. Each entry holds its value, so that the id is not reused.
        self._scores: dict[int, tuple[Any, WeightedScore]] = {}

    def get_score(self, value: Any, default_weight: Tensor | float) -> WeightedScore:
        score = self._find_score(value)
        if score is None or score is _UNDIVIDED_SUM:
            return WeightedScore(value, default_weight)
        return score

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            return result
        is_scalar = isinstance(result, float) or (isinstance(result, Tensor) and not result.ndim)
        name = func.__name__
        if name == "stack" and args:  # of scores, which are reduced next
            is_scalar, args = True, args[0]
        if is_scalar and len(args) and (score := self._infer(name, args, kwargs or {}, result)):
            self._scores[id(result)] = result, score
        return result

    def _find_score(self, value: Any) -> WeightedScore | None:
        return self._scores[id(value)][1] if id(value) in self._scores else None

    def _infer(
        self, name: str, args: Any, options: dict[str, Any], result: Any
    ) -> WeightedScore | None:
        reduction, first = options.get("reduction", "mean"), self._find_score(args[0])
        if reduction == "sum":
            return WeightedScore(result, 1, "total")
        if name in _TARGET_MEANS:
            return WeightedScore(result, _count_targets(args[0], args[1], options))
        if name in _ELEMENT_MEANS and not first:
            return WeightedScore(result, args[0].numel() if reduction == "mean" else len(args[0]))
        if name in ("sum", "count_nonzero") and not first:
            return _UNDIVIDED_SUM
        if not (operands := [score for score in map(self._find_score, args) if score]):
            return None
        if name in _DIVISIONS and first and (first is _UNDIVIDED_SUM or first.transform == "total"):
            if not isinstance(divisor := args[1], Tensor):
                return WeightedScore(result, abs(divisor))
            return None if divisor.requires_grad else WeightedScore(result, divisor.abs())
        reduced = [score for score in operands if score is not _UNDIVIDED_SUM]
        means = [score for score in reduced if score.transform != "total"]
        if not means:
            is_total = name in _TOTAL_PRESERVING and reduced
            return WeightedScore(result, 1, "total") if is_total else _UNDIVIDED_SUM
        if name in ("pow", "__pow__") and isinstance(args[1], float) and args[1] == 0.5:
            name = "sqrt"
        if name in ("sqrt", "exp") and not means[0].transform:
            return WeightedScore(args[0], means[0].weight, name)
        if name in _CONVERSIONS or name == "cpu":
            return means[0]
        # Prefer a count of targets to a size, which may be that of a regularizer.
        weights = [score.weight for score in means]
        counts = (weight for weight in weights if isinstance(weight, Tensor))
        return WeightedScore(result, next(counts, weights[0]))
