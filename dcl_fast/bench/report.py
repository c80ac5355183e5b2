"""Benchmark rows as tables and plots."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dcl_fast.bench.exchange import OURS
from dcl_fast.runs import plots
from dcl_fast.runs.tables import WIDTH, tabulated

Row = dict[str, Any]
_LABELS = "model", "K", "ranks", "K a rank", "weighting", "dtype", "precision"


def _timing(timing: dict[str, float] | None, scale: float = 1, form: str = ",.0f") -> str:
    return f"{timing['median'] * scale:{form}} ±{50 * timing['spread']:.0f}%" if timing else "-"


def _case_cells(row: Row, interface: str) -> Row:
    return {
        "model": row["model"],
        "K": row["members"],
        "weighting": row["weighting"],
        "dtype": row["dtype"],
        "MB": f"{row['bytes'] / 1e6:,.1f}" + "*" * row["in_cache"],
        "ms": _timing(row["seconds"][interface], 1e3, ".3f"),
    }


def _extrapolation_cells(row: Row) -> Row:
    return {
        **_case_cells(row, "from_flat"),
        "floors": f"{row['over_floor']:.2f}",
        "over plain": " / ".join(f"{ratio:.2f}" for ratio in row["over_plain"].values()),
        "lead": f"{row['lead']:.2f}x ({row['peer']})",
    }


def _exchange_cells(row: Row) -> Row:
    peer, launches, floors = row["peer"], row["launches"], row["over_floor"]
    share = row["share_of_a_step"]
    cells = {
        **_case_cells(row, "modules"),
        "of a step": "-" if share is None else f"{share:.2%}",
        "modules": f"{floors['modules']:.2f}",
        "lead": f"{row['lead_on_modules']:.2f}x",
        "from_flat": f"{floors['from_flat']:.2f}",
        "flat lead": f"{row['lead']:.2f}x",
        "best peer": f"{floors[peer]:.2f} ({peer})",
        **{name: f"{floors[name]:.2f}" for name in ("communicate", "communicate_flat", "read")},
        "bound": f"{row['bound']:.2f}",
        "GB/s": f"{row['gigabytes_per_second']:.0f}",
        "extra kB": " / ".join(
            f"{row['extra_bytes'][name] / 1e3:,.0f}" for name in ("from_flat", peer)
        ),
    }
    return cells | (
        {"launches": f"{launches['from_flat']} / {launches[peer]}"} if launches[peer] else {}
    )


def _host_cells(row: Row) -> Row:
    return {
        "model": row["model"],
        "K": row["members"],
        "tensors": row["tensors"],
        **{f"{name}, µs": _timing(timing, 1e6, ",.1f") for name, timing in row["seconds"].items()},
        "modules, µs a tensor": f"{1e6 * row['seconds']['modules']['median'] / row['tensors']:.2f}",
    }


def _training_cells(row: Row) -> Row:
    ratios = {
        "plain": "over_plain",
        "vmap": "over_vmap",
        "best": "over_best",
        "compiled": "compiled_over_best",
        "tight": "tight_over_ours",
        "scratch": "scratch_over_plain",
    }
    return {
        "model": row["model"],
        "K": row["members"],
        "precision": row["precision"],
        "schedule": row["schedule"],
        "samples/s": _timing(row["images_per_second"]["ours"]),
        **{label: f"{row[name]:.2f}x" for label, name in ratios.items() if name in row},
        "exchanging": f"{row['exchange_share']:.2%}",
    }


def _ranks_cells(row: Row) -> Row:
    names = ("ours", "all-reduce", "PeriodicModelAverager")
    return {
        **{name: row[name] for name in ("model", "ranks")},
        "K a rank": row["members"],
        **{name: row[name] for name in ("weighting", "dtype")},
        **{name: _timing(row["seconds"].get(name), 1e3, ".1f") for name in names},
        "ours over all-reduce": f"{row['over_all_reduce']:.2f}",
    }


def _means(rows: list[Row]) -> list[Row]:
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if not row["in_cache"]:
            groups.setdefault((row["dtype"], row["weighting"]), []).append(row)
    return [
        {
            "dtype": dtype,
            "weighting": weighting,
            "cases": len(group),
            "bound": f"{geometric_mean(row['bound'] for row in group):.2f}",
            **{
                name: f"{geometric_mean(row['over_floor'][name] for row in group):.2f}"
                for name in (*OURS, "read")
            },
            **{
                f"{label} (least)": f"{geometric_mean(leads):.2f}x ({min(leads):.2f}x)"
                for label, name in (("lead", "lead_on_modules"), ("flat lead", "lead"))
                for leads in [[row[name] for row in group]]
            },
        }
        for (dtype, weighting), group in groups.items()
    ]


_TABLES: dict[str, tuple[str, Callable[[Row], Row]]] = {
    "exchange": (
        "One exchange. ms is a Communicator's time on modules, and 'of a step' is that over one "
        "training step of all K members; an exchange every T steps adds 1/T of it. Interfaces and "
        "peers show time over the floor: an in-place multiply of the same bytes. read is one more "
        "read of them. lead is over the fastest PyTorch on the same modules, and flat lead is "
        "from_flat's over the fastest of all. GB/s is from_flat's, and pairs are its / that "
        "peer's. * fits in cache. ± is half the interquartile range.",
        _exchange_cells,
    ),
    "extrapolate": (
        "One extrapolating exchange. ms, floors and the lead over the best PyTorch peer are "
        "from_flat's. Time over the plain exchange is from_flat's / on modules. * fits in cache.",
        _extrapolation_cells,
    ),
    "host": ("Host cost: an exchange with one value a layer.", _host_cells),
    "ranks": ("Milliseconds. The all-reduce is of one model in float32.", _ranks_cells),
    "train": (
        "The Trainer's samples a second over all members, and that over the plain loop's, the "
        "vmap loop's and the best loop's. compiled is compile=True over the best loop. tight is "
        "tight coupling over T=10. scratch is over the plain loop, with construction in both. "
        "exchanging is the exchange's share of a training step, at T=10.",
        _training_cells,
    ),
}


def _table(rows: list[Row]) -> str:
    """A setting that all rows share stands once, above them."""
    labels = [name for name in rows[0] if name in _LABELS]
    shared = {n: rows[0][n] for n in labels[1:] if all(row[n] == rows[0][n] for row in rows)}
    rest = [{name: cell for name, cell in row.items() if name not in shared} for row in rows]
    heading = ", ".join(f"{name} {value}" for name, value in shared.items())
    return f"{heading}\n\n".lstrip() + tabulated(rest, len(labels) - len(shared), "github")


def tables(suite: str, rows: list[Row], machine: Row) -> str:
    hardware = f"{machine['cpu']}, {machine['threads']} threads, {machine['cpu_isa']}"
    versions = f"torch {machine['torch']}, dcl_fast {machine['dcl_fast']}"
    about = f"{machine['device']}: {', '.join([*machine['gpus'][:1], hardware])}; {versions}"
    caption, cells = _TABLES[suite]
    parts = [textwrap.fill(text, WIDTH) for text in (about, caption)]
    parts.append(_table(list(map(cells, rows))))
    if suite == "exchange" and (means := _means(rows)):
        parts += ["Geometric means over the cases larger than the cache:", _table(means)]
    return "\n\n".join(parts) + "\n"


def _bars(panel: Axes, labels: list[str], series: dict[str, list[float]], form: str) -> None:
    height = 0.8 / len(series)
    for i, (name, values) in enumerate(series.items()):
        bars = panel.barh(
            np.arange(len(labels)) + i * height, values, height, label=name, color=plots.COLOURS[i]
        )
        panel.bar_label(bars, fmt=form, padding=2, fontsize=7)
    panel.set_yticks(np.arange(len(labels)) + 0.4 - height / 2, labels, parse_math=False)
    panel.set_ylim(len(labels) - height / 2, -height)
    panel.grid(False, axis="y")
    panel.margins(x=0.08)


def plot_exchange(rows: list[Row], path: Path) -> None:
    """The first dtype, with a panel for each weighting."""
    rows = [row for row in rows if row["dtype"] == rows[0]["dtype"]]
    rows = [row for row in rows if not row["in_cache"]] or rows
    weightings = list(dict.fromkeys(row["weighting"] for row in rows))
    figure, axes = plots.panels(
        len(weightings), 7 / len(weightings) ** 0.5, 1.8 + 0.42 * len(rows) / len(weightings)
    )
    for panel, weighting in zip(axes, weightings, strict=True):
        mine = [row for row in rows if row["weighting"] == weighting]
        series = {
            "dcl_fast": [row["over_floor"]["modules"] for row in mine],
            "pure PyTorch": [row["over_floor"][row["peer_on_modules"]] for row in mine],
            "the same, given a flat buffer": [row["over_floor"][row["peer"]] for row in mine],
        }
        _bars(panel, [f"{row['model']}, K={row['members']}" for row in mine], series, "%.1f")
        panel.axvline(1, color="black", linewidth=1, linestyle="--", label="memory floor")
        panel.set(
            title=f"{weighting}, {rows[0]['dtype']}", xlabel="time over the floor (less is better)"
        )
        panel.tick_params(labelleft=panel is axes[0])
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False
    )
    plots.save(figure, path)


def plot_training(rows: list[Row], path: Path) -> None:
    figure, (panel,) = plots.panels(1, 8, 1.6 + 0.7 * len(rows))
    speeds = [
        {name: timing["median"] for name, timing in row["images_per_second"].items()}
        for row in rows
    ]
    names = {"ours": "dcl_fast", "tuned": "tuned loop", "vmap": "vmap"}
    series = {
        label: [each.get(name, np.nan) / each["plain"] for each in speeds]
        for name, label in names.items()
    }
    _bars(
        panel,
        [f"{row['model']}, K={row['members']}, {row['precision']}" for row in rows],
        series,
        "%.1fx",
    )
    panel.axvline(1, color="black", linewidth=1, linestyle="--", label="plain loop")
    panel.set(title="training", xlabel="samples a second over the plain loop's (more is better)")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    plots.save(figure, path)
