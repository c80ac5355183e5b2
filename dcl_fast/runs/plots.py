"""A run's pictures. Figures are drawn without pyplot, so no window or global state is involved."""

import warnings
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dcl_fast.runs.files import write_atomically
from dcl_fast.runs.records import Record

# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_NAMED_LAYERS = 40


def panels(count: int, width: float = 4.4, height: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width * count, height), dpi=130, layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, axes


def by_count(panel: Axes, axis: str = "epoch") -> None:
    panel.set_xlabel(axis)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def save(figure: Figure, path: Path) -> None:
    with write_atomically(path) as new, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name outside the font's scripts
        figure.savefig(new)


def _curve(
    history: list[Record],
    axis: str,
    panel: Axes,
    name: str,
    label: str,
    colour: int,
    scale: float = 1,
) -> None:
    """The mean over members, in a band from the lowest to the highest."""
    rows = [record for record in history if name in record]
    if not rows:
        return
    counts = [record[axis] for record in rows]
    values = np.ma.masked_invalid([np.atleast_1d(record[name]) for record in rows]) * scale
    marker = "o" if len(rows) <= 30 else ""
    (line,) = panel.plot(
        counts, values.mean(1), color=COLOURS[colour], label=label, marker=marker, markersize=3
    )
    if name.startswith("average_"):
        line.set(linewidth=2.2, zorder=3)
    panel.fill_between(
        counts, values.min(1), values.max(1), color=COLOURS[colour], alpha=0.2, linewidth=0
    )


def plot_run(history: list[Record], folder: Path, axis: str) -> None:
    last, curve = history[-1], partial(_curve, history, axis)
    names = [name.removeprefix("train_") for name in last if name.startswith("train_")][:3]
    figure, axes = panels(len(names) + 1)
    for panel, name in zip(axes, names, strict=False):
        scale = 100 if name == "accuracy" else 1
        curve(panel, f"average_{name}", "average, held out", 6, scale)
        curve(panel, f"train_{name}", "members, training", 0, scale)
        curve(panel, f"val_{name}", "members, held out", 1, scale)
        curve(panel, f"ensemble_{name}", "ensemble, held out", 2, scale)
        panel.set_title("accuracy, %" if name == "accuracy" else name, parse_math=False)
        panel.legend(frameon=False)
    curve(axes[-1], "distance", "", 3)
    axes[-1].set_title("distance from the members' mean")
    if all(record["distance"] > 0 for record in history):
        axes[-1].set_ylim(bottom=0)
    for panel in axes:
        by_count(panel, axis)
    figure.suptitle(f"{len(last['train_loss'])} members: mean, and band from lowest to highest")
    save(figure, folder / "curves.png")
    if last.get("alpha"):
        _plot_alpha(last["alpha"], folder / "alpha.png")


def _plot_alpha(alpha: dict[str, list[float]], path: Path) -> None:
    shares = np.array(list(alpha.values()))
    percent = 100 * (shares * shares.shape[1] - 1)
    reach = max(np.abs(percent).max(), 0.01)
    named = len(alpha) <= _NAMED_LAYERS
    figure, (panel,) = panels(1, 7, 1.8 + 0.2 * min(len(alpha), _NAMED_LAYERS))
    image = panel.imshow(
        percent, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto", interpolation="nearest"
    )
    panel.grid(False)
    panel.set(xlabel="member", ylabel="layer", title="alpha at the last exchange")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if named:
        panel.set_yticks(range(len(alpha)), list(alpha), fontsize=8, parse_math=False)
    figure.colorbar(image, label="% from an equal share")
    save(figure, path)
