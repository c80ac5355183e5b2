"""dcl-fast compare"""

import argparse
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from dcl_fast.cli.arguments import add_options, chosen_options, command, several, typed
from dcl_fast.runs.text import printable
from dcl_fast.vision.config import OPTIONS, resolve
from dcl_fast.vision.values import choice, whole

_GRID = ("members", "weighting", "beta", "every", "seed")


def register(commands: Any) -> None:
    parser = command(
        commands,
        "compare",
        "compare DCL with the cheap alternatives; run it again to resume",
        "--seed 0 1 2\n-k 2 4 8 --coupling loose tight --skip longer\n"
        "--dataset photos/ -k 8 --weighting layer uniform --val-fraction 0.1 --out runs/photos",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="options in YAML")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/compare"),
        metavar="FOLDER",
        help="holds the runs, tables and figures (default: runs/compare)",
    )
    parser.add_argument(
        "--independent",
        type=typed(whole(1)),
        metavar="N",
        help="networks to train alone (default: the largest K)",
    )
    parser.add_argument(
        "--longer", type=typed(whole(2)), metavar="N", help="also train one network N times as long"
    )
    parser.add_argument(
        "--coupling",
        **several(choice("auto", "loose", "tight")),
        default=[],
        help="auto, loose or tight; one or more, in place of --beta, --every and --extrapolate",
    )
    parser.add_argument(
        "--skip",
        **several(choice("ema", "batch", "longer")),
        default=[],
        help="alternatives to leave out: one network with a moving average (ema), with K times "
        "the batch, or trained K times as long",
    )
    add_options(parser, OPTIONS, lists=_GRID)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    chosen = chosen_options(args)
    if args.coupling and any(
        chosen.get(name) is not None for name in ("beta", "every", "extrapolate")
    ):
        raise ValueError("give --coupling, or else --beta, --every and --extrapolate")
    lists = {name: chosen[name] for name in _GRID if isinstance(chosen.get(name), list)}
    chosen |= {name: values[0] for name, values in lists.items()}
    base = resolve(chosen)
    members, weightings, betas, periods, seeds = (
        lists.get(name, [getattr(base, name)]) for name in _GRID
    )

    from dcl_fast.comparing.arms import blends, plan
    from dcl_fast.vision import compare, networks

    chosen["model"] = networks.canonical(base.model)
    args.resume_hint = lambda: shlex.join(["dcl-fast", *args.argv])
    couplings = blends(args.coupling, betas, periods, base.extrapolate)
    arms = plan(members, weightings, couplings, args.independent, args.skip, args.longer)
    with redirect_stdout(sys.stderr):
        report = compare.compare(chosen, arms, seeds, args.out)
        print(printable(f"Tables and figures are in {shlex.quote(str(args.out))}\n"), flush=True)
    print(report)
