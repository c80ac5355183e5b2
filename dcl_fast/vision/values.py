"""Reads options as people type them. The command line and config files both come through here."""

import difflib
import math
from collections.abc import Callable, Collection
from configparser import ConfigParser
from typing import Any

Parser = Callable[[str], Any]


def squash(name: str) -> str:
    """One spelling for "ResNet-18", "resnet_18" and "resnet18"."""
    return "".join(filter(str.isalnum, name)).casefold()


def match(name: str, known: Collection[str], kind: str) -> str:
    """The known name that `name` spells, or an error that offers the nearest."""
    spellings = {squash(option): option for option in known}
    if squash(name) in spellings:
        return spellings[squash(name)]
    nearest = difflib.get_close_matches(squash(name), spellings, n=1, cutoff=0.5)
    hint = f"; did you mean '{spellings[nearest[0]]}'?" if nearest else "."
    listing = f" Choose from: {', '.join(known)}" if len(known) <= 12 else ""
    raise ValueError(f"unknown {kind} '{name[:200]}'{hint}{listing}")


def choice(*names: str) -> Parser:
    return lambda text: match(text, names, "value")


def number(
    least: float, most: float = math.inf, *, whole: bool = False, above: bool = False
) -> Parser:
    kind = "a whole number" if whole else "a number"
    bounds = f"{'above' if above else 'of at least'} {least}"
    if most != math.inf:
        bounds = f"above {least}, up to {most}" if above else f"from {least} to {most}"

    def parse(text: str) -> float:
        try:
            value = int(text) if text.strip().isdecimal() else float(text)
        except ValueError:
            value = math.nan
        inside = math.isfinite(value) and least <= value <= most and not (above and value == least)
        if not inside or (whole and value != int(value)):
            raise ValueError(f"expected {kind} {bounds}, got '{text}'")
        return int(value) if whole else float(value)

    return parse


def whole(least: int, most: float = math.inf) -> Parser:
    return number(least, most, whole=True)


def boolean(text: str) -> bool:
    if text.casefold() not in ConfigParser.BOOLEAN_STATES:
        raise ValueError(f"expected true or false, got '{text}'")
    return ConfigParser.BOOLEAN_STATES[text.casefold()]


def listed(parse: Parser) -> Parser:
    return lambda text: tuple(parse(part) for part in text.replace(",", " ").split())
