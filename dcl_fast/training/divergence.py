"""Masks members that are diverging while still finite, before an exchange spreads their weights.

A member's size is the largest ratio, over the layers, of its RMS weight to the smallest member's.
A large size proves nothing, because a member with a higher learning rate may just have got further,
so the losses decide. No member is ever written to, and each decision is made anew.

Before an exchange, suspects are found on the device from the sizes and the recent training losses.
Whenever the host can read that without waiting (always on a CPU, and at a log record on a GPU), it
scores the suspects and the smallest member on one common batch, and that result counts.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from dcl_fast.checkpoint.schema import DivergenceState
from dcl_fast.data.batches import copy_batch
from dcl_fast.distributed import DistributedContext
from dcl_fast.execution.base import Executor
from dcl_fast.objective.metrics import RecentLosses
from dcl_fast.objective.objective import Objective
from dcl_fast.population.members import MemberSet, list_model_tensors, restore_tensors
from dcl_fast.python_state import PythonStateGuard
from dcl_fast.seeding import fork_generators, seed_generators

Layers = Sequence[Sequence[Tensor]]  # for each exchanged layer, the local members' tensors
_LARGE_SIZE, _HUGE_SIZE = 4, 100
_RMS_OFFSET = 0.05  # added to the smallest member's, so that layers near zero do not count
_LOSS_RATIO = 10


class DivergenceDetector:
    """Writes `members.exchange_mask` and `members.diverged_mask`."""

    def __init__(self, members: MemberSet, distributed: DistributedContext) -> None:
        self._members, self._distributed = members, distributed
        self.recent_losses = RecentLosses(len(members), members.device)
        with torch.inference_mode(False):
            self._initial_loss = torch.full((), math.nan, device=members.device)
            # A member that starts out large counts by its growth.
            self._initial_sizes = torch.ones(len(members), device=members.device)
            self._previous_sizes = torch.ones_like(self._initial_sizes)  # at the last exchange
        self.has_initial_loss = self._has_initial_sizes = False
        self._is_enabled = len(members) * distributed.world_size > 1
        self._layer_scales: dict[Hashable, Tensor] = {}
        self._example_batch: Any = None

    def start_fit(self, executor: Executor, layers: Layers, example_batch: Any) -> None:
        self._example_batch, self._layer_scales = example_batch, {}
        if self._is_enabled and layers and not self._has_initial_sizes:
            sizes = self._measure_sizes(executor, layers, self._get_layer_scales(layers))
            self._initial_sizes.copy_(sizes.nan_to_num(1, 1))
        self._has_initial_sizes = True

    def record_initial_loss(self) -> None:
        """Call this after the run's first step."""
        losses = self.recent_losses.values[-1]
        totals = torch.stack([losses.nan_to_num(0, 0, 0).sum(), losses.isfinite().sum()])
        total, count = self._distributed.all_reduce(totals)
        self._initial_loss.copy_(total / count)
        self.has_initial_loss = True

    def mask_members(self, executor: Executor, layers: Layers) -> None:
        """Set the masks for the next exchange. This never waits for a GPU."""
        if not self._is_enabled or not layers:
            return
        update_masks = partial(self._update_masks, executor, layers, self._get_layer_scales(layers))
        if executor.is_asynchronous and self._distributed.group is None:
            executor.launch(("divergence", _identify_layers(layers)), update_masks, [])
        else:
            update_masks()

    def list_diverged(self, executor: Executor, layers: Layers) -> list[int]:
        """Return the indices of all diverged members, for a log record or a checkpoint."""
        members = self._members
        if self._is_enabled and layers:
            sizes = self._measure_sizes(executor, layers, self._get_layer_scales(layers))
            members.diverged_mask.copy_(self._confirm(executor, sizes, sizes > _LARGE_SIZE))
        flags = zip(executor.list_finite(), members.diverged_mask.tolist(), strict=True)
        local_flags = [is_masked or not is_finite for is_finite, is_masked in flags]
        return [i for i, flag in enumerate(self._distributed.concatenate(local_flags)) if flag]

    def state_dict(self) -> list[DivergenceState]:
        """Return a state for each member."""
        initial_loss = float(self._initial_loss) if self.has_initial_loss else None
        columns = self._initial_sizes, self._previous_sizes, self.recent_losses.values.T
        return [
            {
                "initial_loss": initial_loss,
                "initial_size": initial_size,
                "previous_size": previous_size,
                "recent_losses": losses,
            }
            for initial_size, previous_size, losses in zip(
                *map(Tensor.tolist, columns), strict=True
            )
        ]

    def load_state_dict(self, states: list[DivergenceState]) -> None:
        initial_loss = states[0]["initial_loss"]
        self.has_initial_loss = initial_loss is not None
        self._has_initial_sizes = states[0]["initial_size"] is not None
        self._initial_loss.fill_(math.nan if initial_loss is None else initial_loss)
        self._initial_sizes.copy_(torch.tensor([s["initial_size"] or 1.0 for s in states]))
        self._previous_sizes.copy_(torch.tensor([s["previous_size"] for s in states]))
        self.recent_losses.values.copy_(torch.tensor([s["recent_losses"] for s in states]).T)

    def _get_layer_scales(self, layers: Layers) -> Tensor:
        """Return [layers, 1] factors from a norm to an RMS, at an address that a graph may keep."""
        if (key := _identify_layers(layers)) not in self._layer_scales:
            scales = torch.tensor([[max(1, layer[0].numel()) ** -0.5] for layer in layers])
            self._layer_scales[key] = scales.to(self._members.device, torch.float32, True)
        return self._layer_scales[key]

    def _measure_sizes(self, executor: Executor, layers: Layers, scales: Tensor) -> Tensor:
        """Return each member's size, which is at least 1, and Inf if a norm is not finite."""
        rms = (executor.compute_layer_norms(layers).float() * scales).nan_to_num_(
            math.inf, math.inf
        )
        smallest = self._distributed.all_reduce(rms.amin(1, keepdim=True), ReduceOp.MIN)
        ratios = rms.div_(smallest.add_(_RMS_OFFSET)).amax(0).div_(self._initial_sizes)
        return ratios.nan_to_num_(math.inf, math.inf).clamp_(min=1)

    def _update_masks(self, executor: Executor, layers: Layers, scales: Tensor) -> None:
        sizes = self._measure_sizes(executor, layers, scales)
        mask = sizes > _LARGE_SIZE
        if executor.is_asynchronous:
            mask = self._find_suspects(sizes)
        elif self._distributed.all_reduce(sizes.max(), ReduceOp.MAX).item() > _LARGE_SIZE:
            mask = self._confirm(executor, sizes, self._find_suspects(sizes))
        self._previous_sizes.copy_(sizes)
        self._members.exchange_mask.copy_(mask)
        self._members.diverged_mask.copy_(mask)

    def _find_suspects(self, sizes: Tensor) -> Tensor:
        """Members have different batches, so a member counts by the lower of its last two losses,
        against the highest of any member of normal size."""
        first, second = self.recent_losses.values
        highest = torch.fmax(first, second).nan_to_num_(-math.inf, -math.inf, -math.inf)
        reference = highest.masked_fill_(sizes > _LARGE_SIZE, -math.inf).max()
        reference = self._distributed.all_reduce(reference, ReduceOp.MAX)
        # After a jump within one round, the losses may not show the new weights yet.
        has_jumped = sizes > _LARGE_SIZE * self._previous_sizes
        return has_jumped | self._is_diverging(sizes, torch.fmin(first, second), reference)

    def _is_diverging(self, sizes: Tensor, losses: Tensor, reference_loss: Tensor) -> Tensor:
        losses, initial_loss = losses.nan_to_num(math.inf, math.inf), self._initial_loss
        baseline = torch.fmax(initial_loss, reference_loss)
        has_exploded = losses > baseline + (_LOSS_RATIO - 1) * baseline.abs()
        # A bounded loss cannot explode, as behind a saturated tanh.
        has_stalled = losses > torch.fmax(reference_loss, initial_loss - initial_loss.abs() / 2)
        is_diverging = (sizes > _LARGE_SIZE) & has_exploded | (sizes > _HUGE_SIZE) & has_stalled
        return is_diverging | sizes.isinf()

    def _confirm(self, executor: Executor, sizes: Tensor, suspects: Tensor) -> Tensor:
        """Return those of the `suspects` that also diverge on a common batch."""
        distributed, context = self._distributed, executor.context
        rows = (suspects & sizes.isfinite()).nonzero()[:, 0].tolist()
        if not any(distributed.all_gather(lambda: bool(rows))):
            return sizes.isinf()
        cpu = torch.device("cpu")
        batch = distributed.run_on_main(lambda: copy_batch(self._example_batch, cpu))
        objective = replace(context.objective, metrics={}, is_compiled=False)
        losses, smallest_row = torch.full_like(sizes, -math.inf), int(sizes.argmin())

        def score_members() -> tuple[float, float]:
            for row in {*rows, smallest_row}:
                model = self._members.models[row]
                losses[row] = _compute_loss(objective, model, batch, context.seed)
            return float(sizes[smallest_row]), float(losses[smallest_row])

        _, reference_loss = min(distributed.all_gather(score_members))
        executor.notify_change(by_user_code=False)
        if math.isnan(reference_loss):  # the batch has no labelled target
            return sizes.isinf()
        return self._is_diverging(sizes, losses, sizes.new_tensor(reference_loss))


def _identify_layers(layers: Layers) -> Hashable:
    return tuple((id(layer[0]), layer[0].numel()) for layer in layers)


def _compute_loss(objective: Objective, model: nn.Module, batch: Any, seed: int) -> float:
    """Run a forward pass in training mode, and undo its changes."""
    tensors = list_model_tensors(model)
    guard = PythonStateGuard([model, *objective.user_functions], set(map(id, tensors)), True)
    guard.save()
    try:
        with fork_generators(objective.device), restore_tensors(tensors):
            seed_generators(seed, objective.device)
            output = objective.forward(model, copy_batch(batch, objective.device))
            return float(output.loss.detach())
    finally:
        guard.revert()
