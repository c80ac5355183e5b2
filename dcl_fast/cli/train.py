"""dcl-fast train"""

import argparse
import os
import secrets
import shlex
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from dcl_fast.cli.arguments import add_options, chosen_options, command, typed
from dcl_fast.cli.processes import TIMEOUT, processes
from dcl_fast.runs.text import printable
from dcl_fast.vision.config import OPTIONS, resolve
from dcl_fast.vision.values import whole


def register(commands: Any) -> None:
    parser = command(
        commands,
        "train",
        "train K networks with DCL, and write a run folder",
        "\n--model small-cnn --dataset fashion-mnist -k 4 --epochs 6\n"
        "--model timm/resnet18.a1_in1k --pretrained --dataset photos/\n"
        "--resume runs/first --epochs 12",
    )
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="options in YAML, such as a run's config.yaml"
    )
    parser.add_argument(
        "--out", type=Path, metavar="RUN", help="the run folder (default: a new one in runs/)"
    )
    parser.add_argument(
        "--resume", type=Path, metavar="RUN", help="go on from this run's last checkpoint"
    )
    parser.add_argument(
        "--timeout",
        type=typed(whole(1)),
        default=TIMEOUT,
        metavar="SECONDS",
        help="under torchrun, the longest wait for another process (default: %(default)s)",
    )
    add_options(parser, OPTIONS)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    chosen = chosen_options(args)
    if args.resume and args.out and args.out.resolve() != args.resume.resolve():
        raise ValueError(
            "a resumed run goes on in its own folder; drop --out, or copy the folder first"
        )

    from dcl_fast.checkpoint.run_directory import CONFIG_FILE
    from dcl_fast.distributed import DistributedContext
    from dcl_fast.runs.records import filter_finite
    from dcl_fast.training.averaged_model import are_far_apart
    from dcl_fast.vision.run import resumed_config, stored_config, train

    device = chosen.get("device", "auto")
    if args.resume and "device" not in chosen and (args.resume / CONFIG_FILE).is_file():
        device = "cpu" if stored_config(args.resume).device == "cpu" else device
    with processes(device, args.timeout) as group:
        ranks = DistributedContext(group)
        new = Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        out = ranks.run_on_main(lambda: args.resume or args.out or new)
        config = (
            ranks.run_on_main(lambda: resumed_config(out, chosen))
            if args.resume
            else resolve(chosen)
        )
        launcher = (
            "dcl-fast"
            if group is None
            else f"torchrun --nproc-per-node {os.environ.get('LOCAL_WORLD_SIZE', 1)} -m dcl_fast"
        )
        hint = f"{launcher} train --resume {shlex.quote(str(out))}"
        args.resume_hint = lambda: hint if (out / CONFIG_FILE).exists() else None
        trainer = train(config, out, bool(args.resume), group)
        if ranks.rank == 0:
            summary, split = trainer.summary, "validation" if config.val_fraction else "test"
            if are_far_apart(summary["distance"], trainer.components.averaged_model.started_apart):
                mean = fmean(filter_finite(summary["member_accuracy"]))
                print(f"The members are far apart, and their mean {split} accuracy is {mean:.2%}")
            elif "average_accuracy" in summary:
                print(
                    f"The averaged network's {split} accuracy is {summary['average_accuracy']:.2%}"
                )
            print(printable(f"The run is in {shlex.quote(str(out))}"))
