"""Building blocks of the commands' parsers."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

from dcl_fast.vision.config import OPTIONS, read_file
from dcl_fast.vision.values import Parser, boolean, listed, match


class ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line; the full usage would bury it."""
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, rest = super().parse_known_args(args, namespace)
        if rest and rest[0].startswith("--"):
            try:
                known = [flag for flag in self._option_string_actions if flag.startswith("--")]
                hint = f"write {rest[0]} as {match(rest[0].partition('=')[0], known, 'option')}"
            except ValueError as error:
                hint = str(error)
            self.error(hint)
        return parsed, rest


def command(commands: Any, name: str, summary: str, examples: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="examples:"
        + "".join(f"\n  dcl-fast {name} {line}".rstrip() for line in examples.split("\n")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    return parser


def typed(parse: Parser) -> Parser:
    """Lets argparse show a parser's own message."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def several(parse: Parser) -> dict[str, Any]:
    """For an option that takes `2 4 8` or `2,4,8`."""

    class Flatten(argparse.Action):
        def __call__(
            self, parser: Any, namespace: Any, values: Any, option_string: Any = None
        ) -> None:
            if not (flat := [value for group in values for value in group]):
                raise argparse.ArgumentError(self, "expected at least one value")
            setattr(namespace, self.dest, list(dict.fromkeys(flat)))

    return {"nargs": "+", "type": typed(listed(parse)), "action": Flatten}


def add_options(
    parser: argparse.ArgumentParser,
    names: Collection[str],
    lists: Collection[str] = (),
    defaults: bool = True,
) -> None:
    """Adds Config's options. One that the user leaves out is absent from the parsed arguments."""
    groups: dict[str, Any] = {}
    for name in names:
        about, default = OPTIONS[name].metadata, OPTIONS[name].default
        if about["group"] not in groups:
            groups[about["group"]] = parser.add_argument_group(about["group"])
        flags = ["-k"] * (name == "members") + ["--" + name.replace("_", "-")]
        flags += (
            [flags[-1] + "s"] if name in lists and name in ("seed", "beta", "weighting") else []
        )
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        help = about["help"] + ("; one or more" if name in lists else "")
        help += (
            "" if default is None or default is False or not defaults else f" (default: {shown})"
        )
        kind: dict[str, Any] = {"type": typed(about["parse"])}
        if name in lists:
            kind = several(about["parse"])
        elif about["parse"] is boolean:
            kind = {"action": argparse.BooleanOptionalAction}
        elif name == "pretrained":
            kind |= {"nargs": "?", "const": "imagenet", "metavar": "FILE"}
        groups[about["group"]].add_argument(
            *flags, dest=name, default=argparse.SUPPRESS, help=help, **kind
        )


def add_trusted_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        dest="own_model",
        metavar="MODULE:FUNCTION",
        help="allows an exported file to build this network of yours",
    )


def chosen_options(args: argparse.Namespace) -> dict[str, Any]:
    """The config file's options, overridden by the command line's."""
    path: Path | None = getattr(args, "config", None)
    return (read_file(path) if path else {}) | {k: v for k, v in vars(args).items() if k in OPTIONS}
