"""dcl-fast info"""

import argparse
import json
from typing import Any

from dcl_fast.cli.arguments import command


def register(commands: Any) -> None:
    parser = command(
        commands, "info", "report versions, hardware and the kernels in this build", "\n--json"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from dcl_fast.bench.machine import describe

    report = describe()
    if args.json:
        print(json.dumps(report, indent=2))
        return
    for name, value in report.items():
        if value is not None:
            print(
                f"{name + ':':20}{' '.join(value) or 'none' if isinstance(value, list) else value}"
            )
