"""Parses the command line, and turns a user's mistake into one line and a failing status."""

import io
import os
import re
import signal
import sys
from collections.abc import Sequence

from dcl_fast import __version__
from dcl_fast.cli import bench, compare, export, info, predict, train
from dcl_fast.cli.arguments import ArgumentParser
from dcl_fast.cli.process_settings import configure_process
from dcl_fast.cli.signals import Stops
from dcl_fast.runs.text import printable

_MISTAKES = (ValueError, OSError, MemoryError, FloatingPointError, ModuleNotFoundError)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="dcl-fast",
        description="Deep Communication Learning: K networks that blend toward a weighted average "
        "of their parameters as they train.",
        epilog="Start with `dcl-fast train`. Each command's --help has examples.",
    )
    parser.add_argument("--version", action="version", version=f"dcl-fast {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (train, compare, export, predict, bench, info):
        module.register(commands)
    return parser


def _explain(error: Exception) -> str | None:
    """The message for an error that is the user's to fix, rather than a fault in a program."""
    if isinstance(error, _MISTAKES):
        message = str(error)
        if "in DataLoader worker process" in message:  # torch has added the worker's traceback
            message = message.rstrip().rpartition("\n")[2].partition(": ")[2]
        return message or "out of memory"
    first = str(error).partition("\n")[0] if isinstance(error, RuntimeError) else ""
    if re.search("out of memory|can't allocate memory", first):
        return f"out of memory; lower --batch-size, --lanes or --members. ({first})"
    if re.search("gloo|NCCL", first):
        if re.search("(?i)timed? ?out|by peer|broken pipe|remote process exited", str(error)):
            return f"another process died or timed out; the last checkpoint resumes. ({first})"
        return f"the processes could not communicate: {' '.join(str(error).split())}"
    return None


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    configure_process()
    args.argv = list(sys.argv[1:] if argv is None else argv)
    args.resume_hint = lambda: None  # a command that can be resumed says how
    stops = Stops()
    try:
        with stops:
            args.run(args)
    except KeyboardInterrupt:
        hint = args.resume_hint()
        print(printable(f"\nStopped. To go on: {hint}" if hint else "\nStopped."), file=sys.stderr)
        return 128 + (stops.number or signal.SIGINT)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if (message := _explain(error)) is None or os.environ.get("DCL_FAST_TRACEBACK"):
            raise
        print(f"dcl-fast: error: {printable(message)}", file=sys.stderr)
        return 1
    return 0
