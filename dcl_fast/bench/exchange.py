"""Times one exchange through every interface, beside the memory floor and the PyTorch peers."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from dcl_fast.bench import peers
from dcl_fast.bench.machine import cache_bytes
from dcl_fast.bench.timing import Timing, footprint, interleave, launches, seconds
from dcl_fast.exchange.communicator import Communicator
from dcl_fast.exchange.functional import communicate, communicate_flat
from dcl_fast.exchange.portable import EPSILON
from dcl_fast.torch_internals import foreach_copy_

BETA = 0.1
OURS = ("from_flat", "modules", "communicate_flat", "communicate")
_YARDSTICKS = ("floor", "read")
_ON_MODULES = ("modules", "communicate", "loop", "loop on modules", "foreach")
_CHECKED_COLUMNS = 2048
_SHIFT = 1009  # between two members' windows into the pool of random values


@dataclass
class Case:
    """K members of one shape, held both flat and as modules, with values that can be restored."""

    name: str
    skeleton: nn.Module
    members: int
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def sizes(self) -> list[int]:
        return [p.numel() for p in self.skeleton.parameters() if p.requires_grad]

    @property
    def bytes(self) -> int:
        return self.members * sum(self.sizes) * self.dtype.itemsize

    @cached_property
    def _start(self) -> Tensor:
        """[K, N] overlapping windows into one pool, so the start costs one member's memory."""
        total, generator = sum(self.sizes), torch.Generator().manual_seed(0)
        pool = torch.randn(total + self.members * _SHIFT, generator=generator).mul_(0.05)
        return pool.to(self.device, self.dtype).as_strided((self.members, total), (_SHIFT, 1))

    @cached_property
    def flat(self) -> Tensor:
        return self._start.contiguous()

    @cached_property
    def models(self) -> list[nn.Module]:
        def filled() -> nn.Module:  # through deepcopy's memo, so that tied weights stay tied
            memo = {
                id(p): nn.Parameter(torch.empty(p.shape, dtype=self.dtype, device=self.device))
                for p in self.skeleton.parameters()
                if p.requires_grad
            }
            return copy.deepcopy(self.skeleton, memo)

        return [filled() for _ in range(self.members)]

    @cached_property
    def tensors(self) -> list[list[Tensor]]:
        return [
            [p.detach().view(-1) for p in m.parameters() if p.requires_grad] for m in self.models
        ]

    @cached_property
    def _start_by_layer(self) -> list[tuple[Tensor, ...]]:
        return [row.split(self.sizes) for row in self._start]

    @staticmethod
    def on_modules(contender: str) -> bool:
        return contender.removeprefix("graph of ").removeprefix("plain ") in _ON_MODULES

    def describe(self, weighting: str) -> dict[str, Any]:
        return {
            "model": self.name,
            "members": self.members,
            "weighting": weighting,
            "dtype": str(self.dtype).removeprefix("torch."),
            "layers": len(self.sizes),
            "bytes": self.bytes,
            "in_cache": self.bytes <= cache_bytes(self.device),
        }

    def restore(self, contender: str) -> None:
        """Repeated blends would drive the members together, and toward subnormal values."""
        if self.on_modules(contender):
            for tensors, start in zip(self.tensors, self._start_by_layer, strict=True):
                foreach_copy_(tensors, start)
        else:
            self.flat.copy_(self._start)

    def contenders(self, weighting: str, compile: bool) -> dict[str, peers.Run]:
        return {
            "floor": partial(self.flat.mul_, 1 - BETA),
            # Our first pass alone: what it costs on this machine to read the bytes once more.
            "read": Communicator.from_flat(self.flat, [sum(self.sizes)], beta=0).exchange,
            "from_flat": Communicator.from_flat(
                self.flat, self.sizes, BETA, weighting=weighting
            ).exchange,
            "modules": Communicator(self.models, BETA, weighting=weighting).exchange,
            "communicate_flat": partial(communicate_flat, self.flat, self.sizes, BETA, weighting),
            "communicate": partial(communicate, self.models, BETA, weighting),
            "loop": partial(peers.loop, self.tensors, BETA, weighting),
            "loop on modules": partial(peers.loop_on_modules, self.models, BETA, weighting),
            "foreach": partial(peers.foreach, self.tensors, BETA, weighting),
            **peers.on_flat(self.flat, self.sizes, BETA, weighting, compile),
        }

    def checker(self, weighting: str) -> Callable[[str, peers.Run], bool]:
        """Runs a contender, and compares columns from all over the members with float64."""
        total = sum(self.sizes)
        columns = torch.linspace(0, total - 1, _CHECKED_COLUMNS, dtype=torch.float64).long()
        x = self._start[:, columns].cpu().double()
        magnitudes = x.abs() if weighting == "element" else torch.ones_like(x)
        if weighting == "layer":
            sums = [
                sum(b.abs().float().sum(1) for b in each.split(1 << 16, 1))
                for each in self._start.split(self.sizes, 1)
            ]
            layers = torch.bucketize(columns, torch.tensor(self.sizes).cumsum(0), right=True)
            magnitudes = torch.stack(sums, 1).cpu().double()[:, layers]  # type: ignore[arg-type]
        weights = 1 / (magnitudes + EPSILON)
        expected = x.lerp((weights * x).sum(0) / weights.sum(0), BETA)

        def check(name: str, run: peers.Run) -> bool:
            self.restore(name)
            run()
            rows = map(torch.cat, self.tensors) if self.on_modules(name) else self.flat
            found = torch.stack([row[columns] for row in rows]).cpu().double()
            # A step is about 5e-3 long. Peers may sum and round more loosely than we do.
            slack = 1e-7 if name in OURS else 5e-4
            return torch.allclose(found, expected, rtol=2 * torch.finfo(self.dtype).eps, atol=slack)

        return check

    def bound(self, weighting: str) -> float:
        """In floors: a layer that does not fit in cache is read from memory twice."""
        limit = cache_bytes(self.device) // (self.members * self.dtype.itemsize)
        spilled = sum(size for size in self.sizes if size > limit) / sum(self.sizes)
        return 1 + 0.5 * spilled * (weighting == "layer")

    def sample(self, name: str, run: peers.Run) -> float:
        self.restore(name)
        return seconds(run, self.device)


def _fastest_on_modules(timings: dict[str, Timing]) -> str:
    """Of the peers."""
    names = (name for name in timings if Case.on_modules(name) and name not in OURS)
    return min(names, key=lambda name: timings[name].median)


@torch.no_grad()
def race(
    case: Case,
    weighting: str,
    runs: dict[str, peers.Run],
    ours: Sequence[str],
    yardsticks: Sequence[str],
    duration: float,
) -> tuple[dict[str, Timing], str, list[str]]:
    """Checks and times `runs`. Returns the timings, the best peer, and the wrong peers."""
    check = case.checker(weighting)
    wrong = [name for name, run in runs.items() if name not in yardsticks and not check(name, run)]
    if faults := set(wrong) & set(ours):
        raise RuntimeError(
            f"{faults} gave a wrong result on {case.name}, K={case.members}, {weighting}"
        )
    rivals = [name for name in runs if name not in (*yardsticks, *ours, *wrong)]
    if case.device.type == "cuda":
        for name in list(rivals):
            if check(f"graph of {name}", replay := peers.graphed(runs[name])):
                runs[f"graph of {name}"] = replay
                rivals.append(f"graph of {name}")

    # A peer over twice as slow as the best is timed only once, unless it is the best on modules.
    timings = interleave(
        {name: partial(case.sample, name, runs[name]) for name in rivals}, rounds=1
    )
    least = min(timing.median for timing in timings.values())
    close = [name for name in rivals if timings[name].median <= 2 * least]
    close.append(_fastest_on_modules(timings))
    finalists = {
        name: partial(case.sample, name, runs[name]) for name in (*yardsticks, *ours, *close)
    }
    timings |= interleave(finalists, rounds=5, duration=duration)
    return timings, min(close, key=lambda name: timings[name].median), wrong


@torch.no_grad()
def measure(
    case: Case, weighting: str, compile: bool = True, duration: float = 1.0
) -> dict[str, Any]:
    runs = case.contenders(weighting, compile)
    timings, best, wrong = race(case, weighting, runs, OURS, _YARDSTICKS, duration)

    def plan_and_run() -> None:
        Communicator.from_flat(case.flat, case.sizes, weighting=weighting).exchange()

    # A graph's memory is in its pool already, so the peer's is that of the eager run.
    peer_bytes = footprint(runs[best.removeprefix("graph of ")], case.device)
    ours, rival = timings["from_flat"].median, _fastest_on_modules(timings)
    return {
        **case.describe(weighting),
        "bound": case.bound(weighting),
        "gigabytes_per_second": 2 * case.bytes / ours / 1e9,
        "over_floor": {
            name: timings[name].median / timings["floor"].median
            for name in ("read", *OURS, best, rival)
        },
        "peer": best,
        "peer_on_modules": rival,
        "lead_on_modules": timings[rival].median / timings["modules"].median,
        "lead": timings[best].median / ours,
        "wrong_peers": wrong,
        "extra_bytes": {"from_flat": footprint(plan_and_run, case.device), best: peer_bytes},
        "launches": dict.fromkeys(("from_flat", best)),
        "seconds": {name: asdict(timing) for name, timing in timings.items()},
    }


@torch.no_grad()
def count_launches(case: Case, row: dict[str, Any]) -> None:
    """Fills them into a GPU's row, once all rows have been timed."""
    runs = case.contenders(row["weighting"], row["peer"].endswith("compile"))
    for name in row["launches"]:
        (run := runs[name.removeprefix("graph of ")])()
        row["launches"][name] = launches(run, case.device)


def host_cost(case: Case) -> dict[str, Any]:
    """An exchange of the case's structure with one value a layer: all that is left is overhead."""
    skeleton = copy.deepcopy(case.skeleton)
    for parameter in skeleton.parameters():
        parameter.data = parameter.new_empty([1] * parameter.ndim)
    tiny = Case(case.name, skeleton, case.members, case.dtype, case.device)
    tiny.restore("modules")
    communicators = {
        "from_flat": Communicator.from_flat(tiny.flat, [len(tiny.sizes)]),
        "from_flat, rows": Communicator.from_flat(list(tiny.flat.clone()), [len(tiny.sizes)]),
        "modules": Communicator(tiny.models),
    }

    def sample(communicator: Communicator) -> float:
        return seconds(lambda: [communicator.exchange() for _ in range(10)], case.device) / 10  # type: ignore[func-returns-value]

    timings = interleave({name: partial(sample, c) for name, c in communicators.items()}, 5, 0.3)
    return {
        "model": case.name,
        "members": case.members,
        "tensors": case.members * len(case.sizes),
        "seconds": {name: asdict(timing) for name, timing in timings.items()},
    }
