"""Times an extrapolating exchange beside the plain one, and the same rule in pure PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from dcl_fast.bench import peers
from dcl_fast.bench.exchange import Case, race
from dcl_fast.exchange.communicator import Communicator
from dcl_fast.exchange.portable import EPSILON
from dcl_fast.torch_internals import (
    foreach_add_,
    foreach_addcmul_,
    foreach_copy_,
    foreach_norm,
    foreach_sub_,
)

OURS = ("from_flat", "modules")
_MOVE = 0.01  # of the weights' size, which is what two training steps come to


def _advance(previous: Tensor, move: Tensor, mean_square: Tensor) -> None:
    """Like the other peers, these skip NaN masking, stochastic rounding and the test for edits."""
    previous.addcmul_(move, (mean_square / move.dot(move)).sqrt_().clamp_(min=1))


def _foreach(members: Sequence[list[Tensor]], previous: list[Tensor], weighting: str) -> None:
    count, everything = len(members), [tensor for member in members for tensor in member]
    if weighting == "layer":
        alpha = peers.shares(torch.stack(foreach_norm(everything, 1)).view(count, -1))
    moves = [torch.zeros_like(tensor) for tensor in previous]
    for index, member in enumerate(members):
        foreach_sub_(member, previous)
        if weighting == "layer":
            foreach_addcmul_(moves, member, alpha[index].unbind())
        else:
            foreach_add_(moves, member, alpha=1 / count)
    lengths = torch.stack(foreach_norm(everything)).view(count, -1).square_().mean(0).sqrt_()
    gains = lengths.div_(torch.stack(foreach_norm(moves))).clamp_(min=1)
    foreach_addcmul_(previous, moves, gains.unbind())
    for member in members:
        foreach_copy_(member, previous)


def _flat(layers: list[tuple[Tensor, Tensor]], weighting: str) -> None:
    for x, previous in layers:
        alpha = peers.shares(x.norm(1, dim=1)) if weighting == "layer" else None
        length = torch.linalg.vector_norm(x.sub_(previous))
        _advance(previous, x.mean(0) if alpha is None else alpha @ x, length.square_() / len(x))
        x.copy_(previous)


def _blocked(flat: Tensor, common: Tensor, sizes: list[int], weighting: str) -> peers.Run:
    """In cache-sized blocks, with scratch memory. `uniform` reads the members only once."""
    members, width = len(flat), peers.block_width(flat)
    scratch, moves = flat.new_empty(members * width), flat.new_empty(max(sizes))
    even = flat.new_full((members,), 1 / members)
    layers = []
    for x, previous in zip(flat.split(sizes, 1), common.split(sizes), strict=True):
        move = moves[: len(previous)]
        pieces = zip(x.split(width, 1), previous.split(width), move.split(width), strict=True)
        blocks = [(*piece, scratch[: piece[0].numel()]) for piece in pieces]
        layers.append((x, previous, move, [(*b, b[3].view(b[0].shape)) for b in blocks]))

    def run() -> None:
        for x, previous, move, blocks in layers:
            magnitudes, squares = [], []
            for block, before, moved, line, room in blocks:
                if weighting == "layer":
                    magnitudes.append(torch.abs(block, out=room).sum(1))
                torch.sub(block, before, out=room)
                squares.append(line.dot(line))
                if weighting == "uniform":
                    torch.mv(room.T, even, out=moved)
            if weighting == "layer":
                alpha = peers.shares(sum(magnitudes[1:], magnitudes[0]))
                for block, before, moved, *_ in reversed(blocks):
                    torch.addmv(before, block.T, alpha, beta=-1, out=moved)
            _advance(previous, move, sum(squares[1:], squares[0]) / members)
            x.copy_(previous)

    return run


def _fused(x: Tensor, previous: Tensor, weighting: str) -> None:
    """What torch.compile is given, and in float64 what all results are held against."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    moves = wide - previous
    if weighting == "layer":
        weights = 1 / (wide.abs().sum(1, keepdim=True) + EPSILON)
        move = (weights * moves).sum(0) / weights.sum()
    else:
        move = moves.mean(0)
    gain = (moves.square().sum(1).mean() / move.square().sum()).sqrt().clamp(min=1)
    previous.copy_(previous + gain * move)
    x.copy_(previous)


@dataclass
class Stepped(Case):
    """Members that have each taken a few steps from common weights."""

    _ours: dict[str, tuple[Communicator, dict[str, Any]]] = field(default_factory=dict)

    @cached_property
    def _common(self) -> Tensor:
        weights = torch.randn(sum(self.sizes), generator=torch.Generator().manual_seed(1))
        return weights.mul_(0.05).to(self.device, self.dtype)

    @cached_property
    def _previous(self) -> Tensor:
        """The peers' copy."""
        return self._common.clone()

    @cached_property
    def _common_by_layer(self) -> tuple[Tensor, ...]:
        return tuple(self._common.split(self.sizes))

    def restore(self, contender: str) -> None:
        if contender in self._ours:
            communicator, state = self._ours[contender]
            communicator.load_state_dict(state)
        else:
            self._previous.copy_(self._common)
        if self.on_modules(contender):
            for tensors, moves in zip(self.tensors, self._start_by_layer, strict=True):
                foreach_copy_(tensors, self._common_by_layer)
                foreach_add_(tensors, moves, alpha=_MOVE)
        else:
            torch.add(self._common, self._start, alpha=_MOVE, out=self.flat)

    def contenders(self, weighting: str, compile: bool) -> dict[str, peers.Run]:
        self.flat.copy_(self._common)
        for tensors in self.tensors:
            foreach_copy_(tensors, self._common_by_layer)
        makers: dict[str, Callable[..., Communicator]] = {
            "from_flat": partial(Communicator.from_flat, self.flat, self.sizes),
            "modules": partial(Communicator, self.models),
        }
        runs: dict[str, peers.Run] = {"floor": partial(self.flat.mul_, 0.9)}
        for name, make in makers.items():
            communicator = make(beta=1, weighting=weighting, extrapolate=True)
            communicator.exchange()
            self._ours[name] = communicator, communicator.state_dict()
            runs[name], runs[f"plain {name}"] = (
                communicator.exchange,
                make(weighting=weighting).exchange,
            )
        previous = list(self._previous.split(self.sizes))
        layers = list(zip(self.flat.split(self.sizes, 1), previous, strict=True))
        runs["foreach"] = partial(_foreach, self.tensors, previous, weighting)
        runs["flat"] = partial(_flat, layers, weighting)
        if self.flat.is_cpu:
            runs["flat, blocked"] = _blocked(self.flat, self._previous, self.sizes, weighting)
        if compile:
            runs["compile"] = peers.compiled(_fused, layers, weighting)
        return runs

    def checker(self, weighting: str) -> Callable[[str, peers.Run], bool]:
        """Runs a contender, and compares its last member with float64."""
        self.restore("from_flat")
        expected = self._common.to(torch.float64, copy=True)
        for x, previous in zip(
            self.flat.split(self.sizes, 1), expected.split(self.sizes), strict=True
        ):
            _fused(x.to(torch.float64, copy=True), previous, weighting)

        def check(name: str, run: peers.Run) -> bool:
            self.restore(name)
            run()
            found = torch.cat(self.tensors[-1]) if self.on_modules(name) else self.flat[-1]
            # A stretch is about 4e-4 long. Peers may sum and round more loosely than we do.
            slack, rounding = 1e-6 if name in OURS else 5e-5, 2 * torch.finfo(self.dtype).eps
            return torch.allclose(found.double(), expected, rtol=rounding, atol=slack)

        return check


def measure(
    case: Case, weighting: str, compile: bool = True, duration: float = 1.0
) -> dict[str, Any]:
    if weighting == "element":
        raise ValueError("the element weighting cannot extrapolate; choose layer or uniform")
    yardsticks = ("floor", *(f"plain {name}" for name in OURS))
    runs = case.contenders(weighting, compile)
    timings, best, wrong = race(case, weighting, runs, OURS, yardsticks, duration)
    times = {name: timing.median for name, timing in timings.items()}
    return {
        **case.describe(weighting),
        "over_floor": times["from_flat"] / times["floor"],
        "over_plain": {name: times[name] / times[f"plain {name}"] for name in OURS},
        "peer": best,
        "lead": times[best] / times["from_flat"],
        "wrong_peers": wrong,
        "seconds": {name: asdict(timing) for name, timing in timings.items()},
    }
