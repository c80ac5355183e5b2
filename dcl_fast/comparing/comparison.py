"""What a comparison found, and what won."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean

import numpy as np
import torch

from dcl_fast.comparing.arms import Arm
from dcl_fast.runs.records import Record, filter_finite

_CLEAR = 2  # standard errors of the difference over seeds, for a win


@dataclass
class Result:
    """One run's held-out scores at its end. A run that failed has NaN, and says why."""

    network: float = math.nan  # the one that it would ship
    members: Sequence[float] = ()
    ensembles: dict[int, float] = field(default_factory=dict)  # of the first n members
    history: Sequence[Record] = ()
    samples: float = math.nan
    failure: str = ""

    def member(self, first: int | None = None) -> float:
        return fmean(filter_finite(self.members[:first]))

    @property
    def steps(self) -> float:
        return float(self.history[-1]["steps"]) if self.history else math.nan

    @property
    def seconds(self) -> float:
        """At the speed that its records show, which leaves out start-up and evaluation."""
        timed = sum(row["seconds"] * row["images_per_second"] for row in self.history)
        return float(
            self.samples * sum(row["seconds"] for row in self.history) / (timed or math.nan)
        )


def spread(values: Iterable[float]) -> tuple[float, float]:
    """Mean and standard deviation."""
    array = np.array(list(values))
    with np.errstate(invalid="ignore"):
        return float(array.mean()), float(array.std(ddof=1)) if len(array) > 1 else math.nan


@dataclass(frozen=True)
class Row:
    """One way to get a network. Costs are means over the seeds, and NaN where none was measured."""

    method: str
    kind: str  # "dcl", "alone", "ema", "batch", "longer" or "ensemble"
    work: int  # its samples over those of one network
    scores: list[float]  # by seed
    samples: float
    steps: float
    seconds: float
    arm: Arm = field(repr=False)

    @property
    def score(self) -> float:
        return spread(self.scores)[0]


def _method(arm: Arm, results: Sequence[Result]) -> str:
    if arm.kind != "dcl":
        return {
            "ema": "one network with a moving average",
            "batch": f"one network with {arm.work}x the batch",
            "longer": f"one network trained {arm.work}x as long",
        }[arm.kind]
    settings = [arm.weighting] * (arm.weighting != "layer") + [arm.coupling]
    endings = {result.history[-1].get("extrapolate") for result in results if result.history}
    if arm.blend is None and len(endings) == 1:
        settings.append("ended tight" if endings.pop() else "ended loose")
    return f"DCL at K={arm.work} ({', '.join(settings)})"


@dataclass(repr=False)
class Comparison:
    title: str
    score: str  # its name
    mode: str  # "min" or "max"
    seeds: Sequence[int]
    results: dict[Arm, list[Result]]  # by seed
    axis: str = "epoch"  # or "steps"

    @property
    def unit(self) -> int:
        """Accuracy is shown in percent."""
        return 100 if self.score == "accuracy" else 1

    @property
    def independent(self) -> Arm:
        return next(arm for arm in self.results if arm.kind == "independent")

    @property
    def rows(self) -> list[Row]:
        """By their work."""

        def row(arm: Arm, method: str, kind: str, work: int, scores: list[float]) -> Row:
            samples, steps, seconds = (
                fmean(filter_finite(getattr(result, cost) for result in self.results[arm]))
                for cost in ("samples", "steps", "seconds")
            )
            # Part of a run has its share of the samples, but would not take that share of the time.
            seconds = seconds if work == arm.work else math.nan
            return Row(method, kind, work, scores, samples * work / arm.work, steps, seconds, arm)

        arm, alone = self.independent, self.results[self.independent]
        rows = [row(arm, "one network", "alone", 1, [result.member() for result in alone])]
        rows += [
            row(other, _method(other, own), other.kind, other.work, [r.network for r in own])
            for other, own in self.results.items()
            if other != arm
        ]
        for size in sorted({other.members for other in self.results} - {1}):
            scores = [result.ensembles.get(size, math.nan) for result in alone]
            if not all(map(math.isnan, scores)):
                rows.append(
                    row(arm, f"ensemble of {size} independent networks", "ensemble", size, scores)
                )
        return sorted(rows, key=lambda row: row.work)

    @property
    def verdict(self) -> str:
        """The best DCL run against the best other way to one network, as a sentence."""
        sign = 1 if self.mode == "max" else -1
        rows = [row for row in self.rows if row.kind != "ensemble" and math.isfinite(row.score)]
        rows.sort(key=lambda row: -sign * row.score)
        if not rows:
            return "Nothing won: no method has a score on every seed."
        first = rows[0]
        opening = first.method[0].upper() + first.method[1:]
        second = next((row for row in rows if (row.kind == "dcl") != (first.kind == "dcl")), None)
        if second is None:
            others = "the alternatives" if first.kind == "dcl" else "DCL"
            return f"{opening} won, as {others} failed."
        lead, deviation = spread(sign * (np.array(first.scores) - second.scores))
        gap = f"{100 * lead:.2f} points" if self.unit == 100 else f"{lead:.2g} in {self.score}"
        ahead = f"{gap} ahead of {second.method}"
        if len(self.seeds) == 1:
            return f"{opening} came first, {ahead}, but one seed cannot tell that from chance."
        if lead <= _CLEAR * deviation / math.sqrt(len(self.seeds)):
            led = f"{first.method} led {second.method} by {gap}"
            return f"Nothing won clearly: {led}, which is within the spread over seeds."
        return f"{opening} won, {ahead}."


def run_all(
    arms: Sequence[Arm], seeds: Sequence[int], run: Callable[[Arm, int], Result], progress: bool
) -> dict[Arm, list[Result]]:
    """A run that diverges, or a batch that is too large, is a result in itself."""
    results: dict[Arm, list[Result]] = {arm: [] for arm in arms}
    runs = list(product(seeds, arms))
    for number, (seed, arm) in enumerate(runs, 1):
        if progress:
            print(
                f"run {number} of {len(runs)}: {arm.name}, seed {seed}", file=sys.stderr, flush=True
            )
        try:
            results[arm].append(run(arm, seed))
        except FloatingPointError:
            results[arm].append(Result(failure="diverged"))
        except (MemoryError, torch.OutOfMemoryError):
            if arm.kind != "batch":
                raise
            results[arm].append(Result(failure="did not fit in memory"))
    return results
