"""dcl-fast predict"""

import argparse
import csv
import json
import sys
from pathlib import Path
from typing import Any

from dcl_fast.cli.arguments import add_options, add_trusted_model, chosen_options, command
from dcl_fast.runs.text import printable

_COLUMNS = "file", "label", "probability"


def register(commands: Any) -> None:
    parser = command(
        commands,
        "predict",
        "label image files with an exported network",
        "model.safetensors cat.jpg dog.png\nmodel.safetensors photos/ --csv > labels.csv",
    )
    parser.add_argument("source", type=Path, metavar="MODEL", help="a file from `dcl-fast export`")
    parser.add_argument(
        "images",
        type=Path,
        nargs="+",
        metavar="FILE_OR_FOLDER",
        help="images, or folders to search for them at any depth",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV")
    add_trusted_model(parser)
    add_options(parser, ("device",), defaults=False)
    parser.set_defaults(run=run)


def _line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)


def run(args: argparse.Namespace) -> None:
    import torch
    from tabulate import tabulate

    from dcl_fast.devices import resolve_device
    from dcl_fast.vision import export, exported, files, folders

    device = resolve_device(chosen_options(args).get("device"))
    model, card = exported.read(args.source, args.own_model)
    paths = [path for given in args.images for path in folders.images_at(given)]
    data = files.of_files(paths, torch.zeros(len(paths), dtype=torch.long), card.preprocessing)
    shares, labels = export.probabilities(model, card, data, device).max(1)
    if not shares.isfinite().all():
        raise FloatingPointError(
            f"{args.source} gives NaN for {paths[int(shares.isnan().int().argmax())]}"
        )
    names = [card.classes[label] for label in labels.tolist()]
    rows = list(zip(map(str, paths), names, shares.tolist(), strict=True))
    if args.json:
        print(json.dumps([dict(zip(_COLUMNS, row, strict=True)) for row in rows], indent=2))
    elif args.csv:
        cells = ([_cell(file), _cell(label), f"{share:.6f}"] for file, label, share in rows)
        csv.writer(sys.stdout, lineterminator="\n").writerows([_COLUMNS, *cells])
    else:
        lines = [[_line(file), _line(label), f"{share:.1%}"] for file, label, share in rows]
        print(tabulate(lines, _COLUMNS, disable_numparse=True, colalign=("left", "left", "right")))
