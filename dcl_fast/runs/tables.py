"""Tables that fit a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

WIDTH = 100


def tabulated(rows: Sequence[Mapping[str, Any]], labels: int, style: str) -> str:
    """Columns that do not fit go to a further table, which repeats the first `labels` columns."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def table(columns: list[str]) -> str:
        cells = [[row.get(name, "-") for name in names[:labels] + columns] for row in rows]
        sides = ["left"] * labels + ["right"] * len(columns)
        return tabulate(
            cells, names[:labels] + columns, style, disable_numparse=True, colalign=sides
        )

    parts: list[list[str]] = [[]]
    for name in names[labels:]:
        if parts[-1] and max(map(len, table([*parts[-1], name]).splitlines())) > WIDTH:
            parts.append([])
        parts[-1].append(name)
    return "\n\n".join(map(table, parts))
