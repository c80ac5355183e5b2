"""dcl-fast export and dcl-fast eval"""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from dcl_fast.cli.arguments import add_options, add_trusted_model, chosen_options, command, typed
from dcl_fast.runs.text import printable
from dcl_fast.vision.config import resolve
from dcl_fast.vision.values import whole


def register(commands: Any) -> None:
    export = command(
        commands,
        "export",
        "save one ordinary network from a run: the average, unless a member is clearly better",
        "runs/first --out model.safetensors\nruns/first --out model.pt --member 0",
    )
    export.add_argument(
        "source", type=Path, metavar="RUN", help="a run folder, of `train` or of Trainer.fit"
    )
    export.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="a .safetensors or .pt file"
    )
    export.add_argument("--force", action="store_true", help="replace the file if it exists")
    export.set_defaults(run=run_export)
    evaluate = command(
        commands,
        "eval",
        "score a run or an exported network on test images",
        "runs/first\nruns/first --average\nmodel.safetensors --dataset photos/",
    )
    evaluate.add_argument(
        "source", type=Path, metavar="RUN_OR_FILE", help="a run folder or an exported file"
    )
    evaluate.add_argument("--json", action="store_true", help="print JSON")
    add_trusted_model(evaluate)
    evaluate.set_defaults(run=run_eval)
    for parser in (export, evaluate):
        which = parser.add_mutually_exclusive_group()
        which.add_argument(
            "--member", type=typed(whole(0)), metavar="I", help="this member, counted from 0"
        )
        which.add_argument(
            "--average",
            action="store_true",
            help="the last average, however far apart the members are",
        )
        add_options(parser, ("dataset", "data_dir", "device"), defaults=False)


def run_export(args: argparse.Namespace) -> None:
    from dcl_fast.devices import resolve_device
    from dcl_fast.vision import export, exported
    from dcl_fast.vision.run import stored_config

    exported.check_target(args.out, args.force)
    run, chosen = export.Run.open(args.source), {"device": "auto", **chosen_options(args)}
    device = resolve_device(chosen["device"])

    def data() -> Any:
        return run.own_data(replace(stored_config(args.source), **chosen))

    if args.member is not None:
        state, what = run.member(args.member), f"member {args.member}"
    elif args.average:
        state, what = run.average(data, device), f"the average of {len(run.finite)} members"
    else:
        state, what = run.single(data, device)
    exported.save(state, run.card, args.out, run.unfinished)
    progress = f", of an unfinished run ({run.unfinished})" if run.unfinished else ""
    print(printable(f"Wrote {shlex.quote(str(args.out))}: {what}{progress}"))


def run_eval(args: argparse.Namespace) -> None:
    from dcl_fast.devices import resolve_device
    from dcl_fast.serialization import to_json
    from dcl_fast.vision import datasets, export, exported
    from dcl_fast.vision.config import DATASETS
    from dcl_fast.vision.run import stored_config

    chosen = {"device": "auto", **chosen_options(args)}
    device, model = resolve_device(chosen["device"]), None
    home = None
    if args.source.is_dir():
        run = export.Run.open(args.source)
        card, stored = run.known, stored_config(args.source)
        config, home = replace(stored, **chosen), Path(stored.dataset)
        if args.member is not None:
            model = card.build(run.member(args.member))
        elif args.average:
            trained = replace(stored, data_dir=config.data_dir)
            model = card.build(run.average(lambda: run.own_data(trained), device))
    else:
        if args.member is not None or args.average:
            raise ValueError(
                "--member and --average need a run folder; an exported file is one network"
            )
        model, card = exported.read(args.source, args.own_model)
        if "dataset" not in chosen and card.dataset not in DATASETS:
            raise ValueError("name the folder of images to score it on with --dataset")
        config = resolve({"dataset": card.dataset, **chosen})
    test = datasets.load_test(config, card, home)
    if model is None:
        scores = run.score(test, device, mean=run.stored_average)
    else:
        scores = {
            "accuracy": export.accuracy(export.probabilities(model, card, test, device), test)
        }
    if args.json:
        print(to_json({"images": len(test), **scores}, indent=2), end="")
        return
    print(f"{len(test)} test images")
    for name, value in scores.items():
        if name != "member_accuracy":
            print(f"{name.replace('_', ' ')}: {value:.2%}")
            continue
        for index, own in enumerate(value):
            print(f"member {index}: {f'{own:.2%}' if index in run.finite else 'diverged'}")
