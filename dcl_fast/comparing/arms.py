"""The runs of a comparison."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

from dcl_fast.exchange.beta import GivenBeta
from dcl_fast.exchange.options import WEIGHTINGS, check_choice, check_int
from dcl_fast.training.communicator import LOOSE, TIGHT, ExchangeConfig

COUPLINGS = {"auto": None, "loose": LOOSE, "tight": TIGHT}
CONTROLS = "ema", "batch", "longer"


@dataclass(frozen=True)
class Arm:
    """One setting, trained once for each seed."""

    kind: str  # "dcl", "independent", or one of CONTROLS
    work: int = 1  # its samples over those of one network: K, for K members
    weighting: str = "layer"
    blend: ExchangeConfig | None = None  # DCL's; None leaves it to the Trainer

    @property
    def members(self) -> int:
        return 1 if self.kind in CONTROLS else self.work

    @property
    def passes(self) -> int:
        """Each network's, over the usual number."""
        return self.work // self.members

    @property
    def widening(self) -> int:
        """Of a step's samples."""
        return self.work if self.kind == "batch" else 1

    @property
    def rate(self) -> float:
        """Over the usual one. A step then has the noise that it had at the usual batch size."""
        return float(self.widening**0.5)

    def options(self) -> dict[str, Any]:
        """As the Trainer and the command line name them."""
        beta, every, extrapolate = self.blend or (None, None, None)
        if self.kind != "dcl":  # the moving average follows each exchange
            beta, every = 0.0, 1 if self.kind == "ema" else LOOSE.every
        blend = {"beta": beta, "every": every, "extrapolate": extrapolate or None}
        return {"members": self.members, "weighting": self.weighting, **blend}

    @property
    def beta_and_every(self) -> tuple[str, str]:
        if self.blend is None:
            return "auto", "auto"
        beta = self.blend.beta
        return f"{beta:g}" if isinstance(beta, Real) else "given", str(self.blend.every)

    @property
    def coupling(self) -> str:
        named = (name for name, blend in COUPLINGS.items() if blend == self.blend)
        stretch = ", extrapolated" * bool(self.blend and self.blend.extrapolate)
        return next(named, "beta {}, T {}".format(*self.beta_and_every) + stretch)

    @property
    def name(self) -> str:
        blend = "beta{}-every{}".format(*self.beta_and_every) if self.blend else "auto"
        stretch = "-extrapolated" * bool(self.blend and self.blend.extrapolate)
        return {
            "dcl": f"{self.weighting}-k{self.work}-{blend}{stretch}",
            "independent": f"independent-k{self.work}",
            "ema": "alone-ema",
            "batch": f"alone-batch-{self.work}x",
            "longer": f"alone-{self.work}x",
        }[self.kind]

    def folder(self, out: str | os.PathLike[str], seed: int) -> Path:
        return Path(out, f"{self.name}-seed{seed}")


def blends(
    couplings: Sequence[str],
    betas: Sequence[GivenBeta | None],
    periods: Sequence[int | None],
    extrapolate: bool | None,
) -> list[ExchangeConfig | None]:
    """The named couplings if there are any, or else each pair of beta and T."""
    if couplings:
        return [COUPLINGS[check_choice("a coupling", name, tuple(COUPLINGS))] for name in couplings]
    if any(isinstance(beta, Real) and beta == 0 for beta in betas):
        raise ValueError("beta 0 is independent training, which compare always includes")
    given = product(betas, periods, [extrapolate])
    return [
        ExchangeConfig.from_arguments(*each) if any(x is not None for x in each) else None
        for each in given
    ]


def plan(
    sizes: Sequence[int],
    weightings: Sequence[str],
    couplings: Sequence[ExchangeConfig | None],
    independent: int | None,
    skip: Collection[str],
    longer: int | None = None,
) -> list[Arm]:
    """A member's batches depend only on the seed and its index, so one independent run serves
    every K: its first K members have the batches of the DCL run's members."""
    sizes = sorted(check_int("members", size, 1) for size in sizes)
    for name in skip:
        check_choice("what to skip", name, CONTROLS)
    arms = []
    for weighting, blend, size in product(weightings, couplings, sizes):
        check_choice("weighting", weighting, WEIGHTINGS)
        (blend or LOOSE).validate(weighting)
        arms.append(Arm("dcl", size, weighting, blend))
    count = sizes[-1] if independent is None else check_int("independent", independent, 1)
    controls = [Arm(kind, size) for size in sizes if size > 1 for kind in CONTROLS[1:]]
    arms += [Arm("independent", count), *(a for a in (Arm("ema"), *controls) if a.kind not in skip)]
    return list(dict.fromkeys([*arms, *([Arm("longer", longer)] if longer else [])]))
