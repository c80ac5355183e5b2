"""dcl.compare"""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from dcl_fast.comparing.arms import Arm, blends, plan
from dcl_fast.comparing.comparison import Result, run_all
from dcl_fast.comparing.controls import MovingAverage, Stretched, scale_rates
from dcl_fast.comparing.report import Report
from dcl_fast.data.factory import check_data, count_epoch_batches
from dcl_fast.exchange.beta import Beta
from dcl_fast.exchange.options import check_int
from dcl_fast.optim.factory import call_factory
from dcl_fast.training.callbacks.early_stopping import KeepBest, resolve_mode
from dcl_fast.training.communicator import ExchangeConfig
from dcl_fast.training.trainer import Trainer

_REFUSED = {
    "seed": "pass seeds=",
    "group": "its single networks cannot be spread over processes",
}


def _several(name: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    if not (values := [given] if is_one else list(dict.fromkeys(given))):
        raise ValueError(f"{name} is empty")
    return values


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    """With the Trainer's defaults."""
    for name in options.keys() & _REFUSED.keys():
        raise TypeError(f"compare takes no {name}=; {_REFUSED[name]}")
    known = inspect.signature(Trainer).parameters
    if unknown := sorted(options.keys() - known.keys()):
        raise TypeError(f"neither compare nor the Trainer takes {unknown[0]}=")
    options = {name: p.default for name, p in known.items() if p.default is not p.empty} | options
    options["callbacks"] = list(options["callbacks"])
    if any(isinstance(callback, KeepBest) for callback in options["callbacks"]):
        raise ValueError(
            "compare scores every run at its end, so that their costs match; leave out "
            "EarlyStopping and KeepBest, and give the length that they found"
        )
    return options


def _blends(
    coupling: str | Sequence[str] | None, options: dict[str, Any]
) -> list[ExchangeConfig | None]:
    beta, every, extrapolate = given = [options[name] for name in ExchangeConfig._fields]
    if coupling is None:  # a list of betas becomes a tuple, because an arm is a key
        return blends([], [None if beta is None else Beta(beta).given], [every], extrapolate)
    if any(value is not None for value in given):
        raise ValueError("give coupling, or else beta, every and extrapolate")
    return blends(_several("coupling", coupling), [], [], None)


def _varied(
    arm: Arm, seed: int, options: dict[str, Any], data: Any, by_steps: bool
) -> dict[str, Any]:
    """The Trainer's arguments for an arm."""
    own = options | arm.options() | {"seed": seed}
    own["callbacks"] = options["callbacks"] + [MovingAverage()] * (arm.kind == "ema")
    if arm.passes == 1:
        return own
    # A DataLoader makes its own batches, so a step takes several.
    own["accumulate" if isinstance(data, DataLoader) else "batch_size"] *= arm.widening
    pace = Fraction(1, arm.passes)
    if (own["scheduler_interval"] or ("step" if by_steps else "epoch")) == "step":
        usual, now = (
            -(-(count_epoch_batches(data, each["batch_size"]) or 1) // each["accumulate"])
            for each in (options, own)
        )
        pace *= arm.widening if by_steps else Fraction(usual, now)

    def scheduler(optimizer: Optimizer, member: int, model: nn.Module) -> Any:
        make = options["scheduler"]
        made = make and call_factory(make, optimizer, member=member, model=model)
        if made is not None and not isinstance(made, ReduceLROnPlateau):
            return Stretched(made, optimizer, pace, arm.rate)
        scale_rates(optimizer, arm.rate)
        return made

    return own | {"scheduler": scheduler}


def compare(
    make_model: Callable[..., nn.Module],
    train_data: Any,
    val_data: Any,
    epochs: int | None = None,
    *,
    steps: int | None = None,
    members: int | Sequence[int] = 4,
    seeds: int | Sequence[int] = (0, 1, 2),
    coupling: str | Sequence[str] | None = None,
    skip: str | Sequence[str] = (),
    independent: int | None = None,
    score: str | None = None,
    mode: str | None = None,
    out: str | os.PathLike[str] | None = None,
    eval_every: int | None = None,
    workers: int = 0,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Trains with DCL and with the cheap alternatives, and scores each one's network on `val_data`.

    The alternatives are one network as it is, with a moving average of its weights, with K times
    the batch, and trained K times as long. Print the result for a table and what won.

    Args:
        epochs, steps: The length of a member's training; give one. A stream needs `steps`.
        members: K, or several values of it.
        seeds: Each setting is trained once with each.
        coupling: "auto", "loose" or "tight", or several. Default: as `options` say.
        skip: Alternatives to leave out, of "ema", "batch" and "longer".
        independent: Networks to train alone. Default: the largest K.
        score: "loss" or a metric's name. Default: "accuracy" if there is one.
        mode: "min" or "max". It may be left out where the score's name tells.
        out: A folder for the runs, tables and figures. The same call resumes from it.
        eval_every, workers, collate_fn: As for `Trainer.fit`.
        progress: Name each run on stderr as it starts.
        options: The Trainer's other arguments, such as `optimizer`, `loss` and `batch_size`.
    """
    options = _checked(options) | {"progress": False}
    by_steps = steps is not None
    if by_steps == (epochs is not None):
        raise ValueError("give epochs or steps, and not both")
    unit, length = ("steps", steps) if by_steps else ("epochs", epochs)
    length = check_int(unit, length, 1)
    check_data(train_data, "train_data")
    check_data(val_data, "val_data")
    if not by_steps and not count_epoch_batches(train_data, 1):
        raise ValueError("a stream is dealt out among the members, so give steps= for its length")
    sizes, left_out = _several("members", members), skip and _several("skip", skip)
    arms = plan(sizes, [options["weighting"]], _blends(coupling, options), independent, left_out)
    seeds = [check_int("a seed", seed, 0) for seed in _several("seeds", seeds)]
    name = score
    if score is not None:
        resolve_mode(score, mode)

    def run(arm: Arm, seed: int) -> Result:
        nonlocal name
        trainer = Trainer(make_model, **_varied(arm, seed, options, train_data, by_steps))
        times = arm.passes // (arm.widening if by_steps else 1)
        every = eval_every or (None if by_steps else 1)
        fit: dict[str, Any] = {unit: length * times, "eval_every": every and every * times}
        if out is not None:
            fit |= {
                "out": arm.folder(out, seed),
                "resume": True,
                "metadata": {"length": [length, unit]},
            }
        history = trainer.fit(train_data, val_data, workers=workers, collate_fn=collate_fn, **fit)
        last = history[-1]
        known = [key.removeprefix("val_") for key in last if key.startswith("val_")]
        name = name or ("accuracy" if "accuracy" in known else "loss")
        if name not in known:
            raise ValueError(f"there is no score '{name}' to compare; there are {', '.join(known)}")
        network = last.get(f"average_{name}", math.nan)
        return Result(
            network,
            last[f"val_{name}"],
            {arm.members: last.get(f"ensemble_{name}", math.nan)},
            history,
            trainer.components.progress.sample_count,
            "could not be averaged" * (math.isnan(network) and arm.kind != "independent"),
        )

    results, name = run_all(arms, seeds, run, progress), name or "loss"
    title, axis = f"{unit.capitalize()}: {length:,}. Held-out", "steps" if by_steps else "epoch"
    report = Report(title, name, resolve_mode(name, mode), seeds, results, axis)
    if out is not None:
        report.save(out)
    return report
