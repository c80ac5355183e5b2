"""dcl-fast bench"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dcl_fast.cli.arguments import add_options, command, several, typed
from dcl_fast.cli.processes import processes
from dcl_fast.vision.config import OPTIONS
from dcl_fast.vision.values import choice, number, whole

if TYPE_CHECKING:
    import torch

_SUITES = ("exchange", "extrapolate", "host", "train", "ranks")


def register(commands: Any) -> None:
    parser = command(
        commands,
        "bench",
        "time the exchange or the trainer beside the memory floor and pure PyTorch",
        "\n--model my_nets:make -k 8 64 --dtype bfloat16 --out results\n"
        "--full --out results\nextrapolate -k 8 64\ntrain --model small-cnn -k 8 64\n"
        "train --model my_nets:make --input-shape 20 -k 16 256",
    )
    parser.add_argument(
        "suite",
        nargs="?",
        default="exchange",
        type=typed(choice(*_SUITES)),
        help="exchange (the default), extrapolate (beside the plain exchange), host (its fixed "
        "cost), train, or ranks (under torchrun)",
    )
    parser.add_argument(
        "--model",
        **several(str),
        help="networks as for train, or gpt2, huge-layer, tiny-layers, 50k-net; to train, also "
        "mlp, mlp-dropout, transformer, cnn",
    )
    parser.add_argument(
        "-k",
        "--members",
        **several(OPTIONS["members"].metadata["parse"]),
        help="values of K; for ranks, members on each",
    )
    parser.add_argument(
        "--weighting", **several(OPTIONS["weighting"].metadata["parse"]), help="default: layer"
    )
    parser.add_argument(
        "--dtype",
        **several(choice("float32", "bfloat16", "float16", "float64")),
        help="default: float32",
    )
    parser.add_argument(
        "--full",
        action="store_true",
        help="default to every standard shape, K, weighting and dtype",
    )
    parser.add_argument(
        "--max-gb",
        type=typed(number(0, above=True)),
        help="skip larger cases (default: a fifth of the free memory)",
    )
    parser.add_argument(
        "--seconds",
        type=typed(number(0)),
        default=1.0,
        help="least time to spend on a row (default: 1)",
    )
    parser.add_argument(
        "--steps",
        type=typed(whole(3)),
        help="train: steps in a sample (default: 50, or 10 for images on a CPU)",
    )
    parser.add_argument(
        "--input-shape",
        **several(whole(1)),
        help="a random training sample's sizes; it is tokens if the first layer is an Embedding",
    )
    parser.add_argument(
        "--batch-size", type=typed(whole(2)), help="default: 32, or 128 to train on images"
    )
    parser.add_argument(
        "--optimizer", type=typed(choice("sgd", "adamw")), default="sgd", help="train: sgd or adamw"
    )
    parser.add_argument(
        "--precision",
        **several(choice("float32", "bfloat16")),
        help="train: default float32, and bfloat16 where it is native",
    )
    parser.add_argument(
        "--skip",
        **several(choice("compile", "vmap", "tuned", "tight", "scratch", "step")),
        default=[],
        help="contenders to leave out: compile (slow to start), vmap (needs much memory), tuned, "
        "tight, scratch, step (the training step beside an exchange)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--out", type=Path, metavar="FOLDER", help="also write the tables, JSON and a plot here"
    )
    add_options(parser, ["device"])
    parser.set_defaults(run=run)


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _exchange_rows(
    args: argparse.Namespace, device: "torch.device", group: Any
) -> Iterator[dict[str, Any]]:
    import torch

    from dcl_fast.bench import exchange, extrapolation, ranks, shapes
    from dcl_fast.devices import get_free_bytes
    from dcl_fast.exchange.options import WEIGHTINGS

    limit = args.max_gb * 1e9 if args.max_gb else get_free_bytes(device) / 5
    skeletons = {
        name: shapes.skeleton(name)
        for name in args.model or shapes.STANDARD[: None if args.full else 1]
    }
    dtypes = args.dtype or ("float32", "bfloat16")[: 1 + args.full]
    counts = args.members or ((1,) if group else (2, 8, 64, 256) if args.full else (2, 8))
    weightings = args.weighting or WEIGHTINGS[: None if args.full else 1]
    if extrapolates := args.suite == "extrapolate":
        weightings = args.weighting or [name for name in weightings if name != "element"]
    timed: list[tuple[exchange.Case, dict[str, Any]]] = []
    for dtype, name, members in product(dtypes, skeletons, counts):
        kind = extrapolation.Stepped if extrapolates else exchange.Case
        case = kind(name, skeletons[name], members, getattr(torch, dtype), device)
        if args.suite == "host":
            yield exchange.host_cost(case)
        elif case.bytes > limit and not group:  # ranks would not agree on the limit
            _note(
                f"{name}, K={members}, {dtype}: skipped, {case.bytes / 1e9:.1f} GB is over --max-gb"
            )
        else:
            for weighting in weightings:
                _note(f"{name}, K={members}, {dtype}, {weighting}")
                if group:
                    yield ranks.measure(case, weighting, group)
                    continue
                row = (extrapolation if extrapolates else exchange).measure(
                    case, weighting, "compile" not in args.skip, args.seconds
                )
                if not extrapolates:
                    shape = tuple(args.input_shape) if args.input_shape else None
                    step = "step" not in args.skip and shapes.step_seconds(
                        name, device, args.batch_size or 32, shape
                    )
                    spent = row["seconds"]["modules"]["median"]
                    row["share_of_a_step"] = spent / (members * step) if step else None
                    timed.append((replace(case), row))  # the case without its tensors
                yield row
    for case, row in timed if device.type == "cuda" else ():
        exchange.count_launches(replace(case), row)


def _training_rows(args: argparse.Namespace, device: "torch.device") -> Iterator[dict[str, Any]]:
    from dcl_fast.bench import small_networks, training
    from dcl_fast.vision.networks import canonical

    for name, members in product(args.model or ["small-cnn"], args.members or [8]):
        name = name if name in small_networks.SHAPES else canonical(name)
        shape = tuple(args.input_shape) if args.input_shape else small_networks.SHAPES.get(name)
        size = args.batch_size or (32 if shape else 128)
        steps = args.steps or (10 if device.type == "cpu" and not shape else 50)
        _note(f"{name}, K={members}")
        case = training.Case(name, members, device, steps, size, shape, args.optimizer)
        yield from training.measure(case, args.precision or (), args.skip)


def run(args: argparse.Namespace) -> None:
    with processes(getattr(args, "device", "auto")) as group:
        if (args.suite == "ranks") != (group is not None):
            raise ValueError(
                "only the ranks suite runs under torchrun, and it needs two processes or more"
            )
        _run(args, group)


def _run(args: argparse.Namespace, group: Any) -> None:
    import torch

    from dcl_fast.bench import machine, report
    from dcl_fast.devices import resolve_device
    from dcl_fast.runs.files import write_text
    from dcl_fast.serialization import to_json

    device = resolve_device(getattr(args, "device", None))
    if device.type == "cuda":  # the harness waits for, and captures on, the current device
        torch.cuda.set_device(device)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
    rows: list[dict[str, Any]] = []
    try:
        rows.extend(
            _training_rows(args, device)
            if args.suite == "train"
            else _exchange_rows(args, device, group)
        )
    finally:  # a long run that is stopped keeps what it has
        reports = rows and not (group and group.rank())
        if reports:
            about = machine.describe() | {"device": str(device)}
            text, stored = (
                report.tables(args.suite, rows, about),
                to_json({"machine": about, "rows": rows}, 1),
            )
            print(stored if args.json else text, end="")
        if reports and args.out:
            write_text(args.out / f"{args.suite}.md", text)
            write_text(args.out / f"{args.suite}.json", stored)
            if plot := {"exchange": report.plot_exchange, "train": report.plot_training}.get(
                args.suite
            ):
                plot(rows, args.out / f"{args.suite}.png")
    if not rows:
        raise ValueError("no case fits; lower -k, or raise --max-gb")
