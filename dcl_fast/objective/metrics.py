"""The scores of a batch, and their accumulation by member."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dcl_fast.objective.reductions import WeightedScore
from dcl_fast.torch_internals import foreach_zero_

_TRANSFORMS: dict[str, Any] = {"": float, "sqrt": np.sqrt, "exp": np.exp}
_MAX_PENDING_COUNT = 64
Columns = tuple[tuple[str, str], ...]  # each score's name and WeightedScore.transform


def get_score_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class BatchScores(NamedTuple):
    """The loss is the first column."""

    columns: Columns
    table: Tensor  # [..., 2, columns]: the means, and their weights
    metric_inputs: Any = None  # the output and the target, for stateful metrics

    @classmethod
    def from_scores(
        cls, scores: Mapping[str, WeightedScore], device: torch.device, metric_inputs: Any
    ) -> "BatchScores":
        dtype = get_score_dtype(device)
        means, weights, transforms = zip(*scores.values(), strict=True)
        cells = [
            cell.detach().to(device, dtype)
            if isinstance(cell, Tensor)
            else torch.full((), float(cell), dtype=dtype, device=device)
            for cell in (*means, *weights)
        ]
        columns = tuple(zip(scores, transforms, strict=True))
        return cls(columns, torch.stack(cells).view(2, -1), metric_inputs)


def compute_joint_loss(batches: list[BatchScores]) -> Tensor:
    """Return the loss that one batch of all their samples would have."""
    means, weights = torch.stack([scores.table[:, 0] for scores in batches]).T
    transform, total = batches[0].columns[0][1], (means * weights)[weights != 0].sum()
    mean: Tensor = total if transform == "total" else total / weights.sum()
    return getattr(mean, transform)() if transform in ("sqrt", "exp") else mean


def compute_accuracy(output: Tensor, target: Tensor, ignore_index: int = -100) -> Tensor:
    """Return the accuracy over the targets that cross-entropy does not ignore."""
    if target.is_floating_point():
        return (output.argmax(1) == target.argmax(1)).float().mean()
    is_labelled = target != ignore_index
    return ((output.argmax(1) == target) & is_labelled).sum() / is_labelled.sum()


def is_stateful_metric(metric: Any) -> bool:
    """Return whether `metric` has the interface of torchmetrics."""
    return all(callable(getattr(metric, name, None)) for name in ("update", "compute", "reset"))


class MetricAccumulator:
    """Weighted sums by member. They stay on the device, at fixed addresses, until they are read.

    Each range of rows has its own tensor, so concurrent workers never write to the same one. Each
    member has its own copy of the `stateful_metrics`.
    """

    def __init__(self, member_count: int, stateful_metrics: Mapping[str, Any]) -> None:
        self._member_count, self._stateful_metrics = member_count, stateful_metrics
        self._device_sums: dict[tuple[range, Columns], Tensor] = {}
        self._pending_tables: dict[tuple[range, Columns], list[Tensor]] = {}
        self._host_sums: dict[tuple[str, str], np.ndarray[Any, Any]] = {}  # [members, 2]
        self._member_metrics: dict[int, dict[str, Any]] = {}

    def update(self, rows: range, scores: BatchScores) -> None:
        """The table has one member's batch, or leading dimensions for any steps and the rows."""
        key = rows, scores.columns
        if scores.table.ndim > 2:
            self._add_table(key, scores.table)
        else:  # single tables are added in groups, which saves each step ten operators
            (pending := self._pending_tables.setdefault(key, [])).append(scores.table)
            if len(pending) == _MAX_PENDING_COUNT:
                self._add_table(key, torch.stack(self._pending_tables.pop(key)))
        if self._stateful_metrics and scores.metric_inputs:
            for metric in self._get_member_metrics(rows.start).values():
                metric.update(*scores.metric_inputs)

    def get_sums(self, name: str) -> np.ndarray[Any, Any]:
        """Return [members, 2]: the weighted sum of a score so far, and the sum of its weights."""
        self._move_to_host()
        matches = (sums for (column, _), sums in self._host_sums.items() if column == name)
        return sum(matches, np.zeros((self._member_count, 2)))

    @np.errstate(all="ignore")
    def compute_and_reset(self) -> list[dict[str, float]]:
        """Return each member's scores since the last reset."""
        self._move_to_host()
        results: list[dict[str, float]] = [{} for _ in range(self._member_count)]
        for (name, transform), sums in self._host_sums.items():
            for scores, (total, weight) in zip(results, sums.tolist(), strict=True):
                if not weight:
                    scores.setdefault(name, math.nan)
                elif transform == "total":
                    scores[name] = total
                else:
                    scores[name] = float(_TRANSFORMS[transform](total / weight))
        for row, metrics in self._member_metrics.items():
            results[row] |= {name: float(metric.compute()) for name, metric in metrics.items()}
        self.reset()
        return results

    def reset(self) -> None:
        self._move_to_host()
        self._host_sums, self._member_metrics = {}, {}

    def state_dict(self) -> list[dict[str, Any]]:
        """Return a state for each member."""
        self._move_to_host()
        sums = {column: values.tolist() for column, values in self._host_sums.items()}
        return [
            {
                "sums": [[*column, *values[row]] for column, values in sums.items()],
                "objects": {
                    name: getattr(metric, "metric_state", None) or metric.state_dict()
                    for name, metric in self._member_metrics.get(row, {}).items()
                },
            }
            for row in range(self._member_count)
        ]

    def load_state_dict(self, states: list[dict[str, Any]], device: torch.device) -> None:
        self.reset()
        for row, state in enumerate(states):
            for name, transform, *values in state["sums"]:
                self._get_host_sums((name, transform))[row] = values
            for name in state["objects"].keys() & self._stateful_metrics.keys():
                metric = self._get_member_metrics(row)[name]
                vars(metric).update(copy.deepcopy(state["objects"][name]))
                metric.to(device)

    def _get_member_metrics(self, row: int) -> dict[str, Any]:
        if row not in self._member_metrics:
            self._member_metrics[row] = copy.deepcopy(dict(self._stateful_metrics))
            for metric in self._member_metrics[row].values():
                metric.sync_on_compute = False  # other processes have other members
                metric.reset()
                metric._to_sync = False
        return self._member_metrics[row]

    def _get_host_sums(self, column: tuple[str, str]) -> np.ndarray[Any, Any]:
        if column not in self._host_sums:
            self._host_sums[column] = np.zeros((self._member_count, 2))
        return self._host_sums[column]

    def _add_table(self, key: tuple[range, Columns], table: Tensor) -> None:
        rows, columns = key
        means, weights = table.reshape(-1, len(rows), 2, len(columns)).unbind(2)
        # The mean of a batch with no labelled target is NaN.
        sums = torch.stack([torch.where(weights == 0, 0, means * weights), weights], 2).sum(0)
        if key in self._device_sums:
            self._device_sums[key].add_(sums)
        else:
            self._device_sums[key] = sums

    def _move_to_host(self) -> None:
        for key in list(self._pending_tables):
            self._add_table(key, torch.stack(self._pending_tables.pop(key)))
        if not (tensors := list(self._device_sums.values())):
            return
        values = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
        foreach_zero_(tensors)
        parts = values.split([tensor.numel() for tensor in tensors])
        for (rows, columns), part in zip(self._device_sums, parts, strict=True):
            for column, sums in zip(columns, part.numpy().reshape(len(rows), 2, -1).T, strict=True):
                self._get_host_sums(column)[rows.start : rows.stop] += sums.T


class RecentLosses:
    """Each member's training loss in its last two steps, on the device at a fixed address."""

    def __init__(self, member_count: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.values = torch.full((2, member_count), torch.nan, device=device)

    def update(self, rows: range, losses: Tensor) -> None:
        """`losses` is [steps, rows]."""
        values = self.values[:, rows.start : rows.stop]
        if len(losses) == 1:
            values[0].copy_(values[1])
            values[1].copy_(losses[0])
        else:
            values.copy_(losses[-2:])
