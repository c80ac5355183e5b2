"""A comparison's pictures."""

from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dcl_fast.comparing.comparison import Comparison, Row, spread
from dcl_fast.runs import plots
from dcl_fast.runs.records import filter_finite

_OTHERS = {
    "longer": ("one network, K times as long", "black", "s--"),
    "batch": ("one network, K times the batch", "grey", "^--"),
    "ensemble": ("ensemble of K independent networks", "silver", "d:"),
    "ema": ("one network with a moving average", "grey", "x"),
}


def _score_name(comparison: Comparison) -> str:
    return comparison.score + ", %" * (comparison.unit == 100)


def over_time(comparison: Comparison, path: Path) -> None:
    """The mean member of each run that has several."""
    figure, (whole, end) = plots.panels(2, 5.4, 4.2)
    rows = [row for row in comparison.rows if row.kind in ("alone", "dcl")]
    colours, name = cycle(plots.COLOURS[:-1]), f"val_{comparison.score}"
    for number, row in enumerate(rows):
        curves = [
            {r[comparison.axis]: fmean(filter_finite(r[name])) for r in result.history if name in r}
            for result in comparison.results[row.arm]
            if result.history
        ]
        counts = sorted(set.intersection(*map(set, curves))) if curves else []
        means = [comparison.unit * fmean(curve[count] for curve in curves) for count in counts]
        style: dict[str, Any] = {
            "color": next(colours) if number else "black",
            "linestyle": ("-", ":", "-.")[(number - 1) // 6 % 3] if number else "--",
            "marker": "o" if len(counts) <= 30 else "",
            "markersize": 3,
        }
        whole.plot(counts, means, label=row.method, **style)
        tail = -max(2, len(counts) // 3)
        end.plot(counts[tail:], means[tail:], **style)
    whole.set_title("the whole run")
    whole.set_ylabel(f"the mean member's {_score_name(comparison)}", parse_math=False)
    end.set_title("the end of training")
    for panel in (whole, end):
        plots.by_count(panel, comparison.axis)
    figure.legend(loc="outside right center", frameon=False)
    plots.save(figure, path)


def draw_by_members(comparison: Comparison, panel: Axes) -> None:
    """Every line starts from one network."""
    rows, colours = comparison.rows, cycle(plots.COLOURS[:-1])
    lines: dict[tuple[str, str, str], list[Row]] = {}
    families: dict[str, str] = {}
    for row in sorted(rows[1:], key=lambda row: row.kind != "dcl"):
        label = f"DCL, {row.arm.coupling}" + f", {row.arm.weighting}" * (
            row.arm.weighting != "layer"
        )
        if row.kind == "dcl" and label not in families:
            families[label] = next(colours)
        look = (label, families[label], "o-") if row.kind == "dcl" else _OTHERS[row.kind]
        lines.setdefault(look, rows[: row.work > 1]).append(row)
    for (label, colour, style), own in lines.items():
        means, deviations = comparison.unit * np.array([spread(row.scores) for row in own]).T
        sizes, errors = [row.work for row in own], np.nan_to_num(deviations)
        panel.errorbar(sizes, means, errors, fmt=style, color=colour, label=label, capsize=3, ms=5)
    panel.set_xscale("log", base=2)
    panel.set_xticks(sizes := sorted({row.work for row in rows}), list(map(str, sizes)))
    panel.minorticks_off()
    panel.set_xlabel("K: the work, over one network's")
    panel.set_ylabel(f"held-out {_score_name(comparison)}", parse_math=False)


def by_members(comparison: Comparison, path: Path) -> None:
    figure, (panel,) = plots.panels(1, 8.4, 4.4)
    draw_by_members(comparison, panel)
    figure.legend(loc="outside right center", frameon=False)
    plots.save(figure, path)
