"""The exchange in plain PyTorch, for any device. It follows csrc/rule.h and never syncs."""

from dataclasses import replace
from math import inf, nan

import torch
from torch import Tensor

from dcl_fast._C import Action
from dcl_fast.exchange.batches import Batch, batches
from dcl_fast.exchange.layout import Part, Span, real_dtype
from dcl_fast.exchange.previous import STRETCH, USUAL
from dcl_fast.exchange.state import State

EPSILON = 1e-18


def _settle(strides: Tensor, consensus_moves: Tensor) -> Tensor:
    """Stride::settle, for [layers, 5] strides."""
    total, count, largest, usual, _ = strides.unbind(1)
    moved = (total > 0) & total.isfinite()
    others = torch.where(count > 1, (total - largest) / (count - 1), largest)
    reference = torch.where(usual > 0, usual, others)
    stepped = moved & (largest <= 100 * reference)
    gain = (total / count / consensus_moves).sqrt()
    sound = (gain > 1 + (64 + count) * torch.finfo(gain.dtype).eps) & (gain <= 1024)
    renewed = torch.where(stepped, largest.maximum(usual / 4), 4 * reference)
    strides[:, USUAL] = torch.where(moved, renewed, usual)
    strides[:, STRETCH] = torch.where(stepped & sound, gain - 1, 0)
    return strides


def _round(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastic rounding, with the same random bits for all members."""
    cut, smallest = (16, 0.0) if dtype is torch.bfloat16 else (13, 2.0**-14)
    shape = (len(values), 1, values.shape[2])
    noise = torch.randint(
        1 << cut, shape, generator=generator, dtype=torch.int32, device=values.device
    )
    # float16's subnormals are spaced like its lowest normal binade, so they are rounded there.
    shift = ((values.abs() < smallest) * smallest).copysign_(values) if smallest else 0
    bits = (values + shift).view(torch.int32).add_(noise).bitwise_and_(-1 << cut)
    return bits.view(torch.float32).sub_(shift).copysign_(values).to(dtype)


class TorchKernel:
    def __init__(self, part: Part, state: State, weigh: bool) -> None:
        self._part, self._state = part, state
        self._weigh = weigh and state.by_layer
        self._real = real_dtype(part.dtype)
        self._table = state.table(self._real)
        self._weights, self._alpha = self._table[:2]
        self._batches = batches(part, state.device, state.members)
        self._layers = torch.tensor([span.layer for span in part.spans], device=state.device)
        self._size = part.size
        self._previous: list[Batch] = []  # the previous values, cut as the members are
        if previous := state.previous:
            self._strides = previous.strides[self._real]
            sources = [[previous.layers[span.layer]] for span in part.spans]
            spans = [Span(i, 0, span.size, span.layer) for i, span in enumerate(part.spans)]
            common = replace(part, sources=sources, spans=spans, matrix=None)
            self._previous = batches(common, state.device, state.members)

    @torch.no_grad()
    def run(
        self, action: Action, beta: float | None, seed: int, advance: bool, sums: Tensor | None
    ) -> None:
        if self._weigh:
            self._publish()
        generator = None
        if self._real != self._part.dtype and action != Action.none:
            key = hash((seed, int(self._state.round), self._part.spans[0].layer))
            generator = torch.Generator(self._state.device).manual_seed(key)
        if action in (Action.consensus, Action.share):
            assert sums is not None
            sums[self._size :] = 0  # an empty layer is in no batch
            for batch in self._batches:
                self._export(batch, action, sums)
        elif action != Action.none and self._previous:
            self._extrapolate(generator, sums)
        elif action != Action.none:
            for batch in self._batches:
                self._blend(batch, beta, generator, sums)
        self._state.round += advance

    def _publish(self) -> None:
        magnitudes, moves = torch.zeros_like(self._table[:2])
        for index, batch in enumerate(self._batches):
            x = batch.read(self._real)
            magnitudes.index_add_(0, batch.layers, x.abs().sum(2))
            if self._previous:
                moved = (x - self._previous[index].read(self._real)).square_().sum(2)
                moves.index_add_(0, batch.layers, moved)
        weights = (1 / (magnitudes[self._layers] + EPSILON)).nan_to_num_(0)
        if self._state.excluded is not None:
            weights.masked_fill_(self._state.excluded, 0)
        alive = weights > 0
        if self._state.weighting == "uniform":
            weights = alive.to(self._real) * self._state.uniform_weight
        self._weights[self._layers] = weights
        self._alpha[self._layers] = (weights / weights.sum(1, keepdim=True)).nan_to_num_(0)
        if self._previous:
            moves = torch.where(alive, moves[self._layers], 0)
            counts = alive.sum(1, dtype=self._real)
            self._strides[self._layers, :USUAL] = torch.stack(
                [moves.sum(1), counts, moves.amax(1)], 1
            )

    def _mean(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Half the consensus, the total weight, and which values are finite."""
        if self._state.by_layer:
            weights = self._weights[batch.layers].unsqueeze(2)
            finite, total = weights > 0, weights.sum(1, keepdim=True)
            anchor = x.gather(1, weights.argmax(1, keepdim=True).expand(-1, 1, x.shape[2])) * 0.5
            gaps = torch.add(-anchor, x, alpha=0.5).nan_to_num_(0, 0, 0).mul_(weights)
            return anchor + gaps.sum(1, keepdim=True) / total, total, finite
        if self._state.excluded is not None:
            x = x.masked_fill(self._state.excluded.unsqueeze(1), nan)
        clean = x.nan_to_num(0, 0, 0)
        finite = clean == x
        if self._state.weighting == "element":
            weights = x.abs().add_(EPSILON).reciprocal_().nan_to_num_(0)
        else:
            weights = finite.to(x.dtype).mul_(self._state.uniform_weight)
        total = weights.sum(1, keepdim=True)
        low = x.nan_to_num(inf, inf, inf).amin(1, keepdim=True)
        high = x.nan_to_num(-inf, -inf, -inf).amax(1, keepdim=True)
        mean = clean.mul_(weights).sum(1, keepdim=True) / total
        return mean.clamp_(low, high).mul_(0.5), total, finite

    def _slots(self, batch: Batch, sums: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
        """Each piece's sums and their weights."""
        weights, by_layer = sums[self._size :], self._state.by_layer
        return [
            (
                sums[at : at + length],
                weights[span : span + 1] if by_layer else weights[at : at + length],
            )
            for span, at in batch.places
        ]

    def _export(self, batch: Batch, action: Action, sums: Tensor) -> None:
        half, total, _ = self._mean(x := batch.read(self._real), batch)
        if action == Action.consensus:
            values = torch.where(total > 0, 2 * half, nan)
        else:
            values = torch.where(total > 0, half * total, 0)
        slots = self._slots(batch, sums, x.shape[2])
        for (to, weight_to), value, weight in zip(slots, values, total, strict=True):
            to.copy_(value[0])
            if action == Action.share:
                weight_to.copy_(weight[0])

    def _target(self, x: Tensor, batch: Batch, sums: Tensor | None) -> tuple[Tensor, Tensor]:
        """Half the consensus, from the all-reduced `sums` if given, and which values are finite."""
        half, _, finite = self._mean(x, batch)
        if sums is not None:
            slots = self._slots(batch, sums, x.shape[2])
            half = torch.stack([values / weight for values, weight in slots]).unsqueeze(1)
        return half, finite

    def _blend(
        self,
        batch: Batch,
        beta: float | None,
        generator: torch.Generator | None,
        sums: Tensor | None,
    ) -> None:
        stored = batch.read(self._part.dtype)
        x = stored.to(self._real)
        half, written = self._target(x, batch, sums)
        gap = torch.add(-half, x, alpha=0.5)
        if beta is None:
            betas = self._state.betas[self._real].unsqueeze(1)
            gap, written, beta = gap.mul_(betas), written & (betas > 0), 1.0
        blended = torch.sub(x, gap, alpha=beta).sub_(gap, alpha=beta)  # 2 * gap could overflow
        if generator is not None:
            blended = _round(blended, self._part.dtype, generator)
        batch.write(torch.where(written, blended, stored, out=blended))

    def _extrapolate(self, generator: torch.Generator | None, sums: Tensor | None) -> None:
        pairs = list(zip(self._batches, self._previous, strict=True))
        moves = torch.zeros_like(self._strides[:, STRETCH])
        for batch, previous in pairs:
            half, _ = self._target(batch.read(self._real), batch, sums)
            moved = (2 * half).sub_(previous.read(self._real)).square_().sum((1, 2))
            moves.index_add_(0, batch.layers, moved)
        self._strides[self._layers] = _settle(self._strides[self._layers], moves[self._layers])
        for batch, previous in pairs:
            stored, before = batch.read(self._part.dtype), previous.read(self._part.dtype)
            half, finite = self._target(stored.to(self._real), batch, sums)
            _, count, _, _, stretch = self._strides[batch.layers, :, None, None].unbind(1)
            common = 2 * half
            common = torch.where(stretch > 0, common.addcmul(stretch, common - before), common)
            if generator is not None:
                if self._part.dtype is torch.float16:  # unlike a blend, it can pass the largest
                    common.clamp_(-65504, 65504)
                common = _round(common, self._part.dtype, generator)
            previous.write(torch.where(count > 0, common, before))
            batch.write(torch.where(finite, common, stored))
