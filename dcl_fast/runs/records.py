"""Log records, which are the rows of metrics.jsonl, and the summary of a run."""

import math
from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]


def filter_finite(values: Iterable[float]) -> list[float]:
    """Return the finite values, or `[nan]` if there are none, so that a mean is defined."""
    return [value for value in values if math.isfinite(value)] or [math.nan]


def format_score(name: str, value: float) -> str:
    return f"{value:.2%}" if name == "accuracy" else f"{value:#.4g}".rstrip(".")


def select_entries(record: Record, prefix: str) -> Record:
    """Return the entries whose names start with `prefix`."""
    return {name: value for name, value in record.items() if name.startswith(prefix)}


def create_summary(history: list[Record], epoch_count: int, best: Record | None) -> Record:
    last, seconds = history[-1], sum(record["seconds"] for record in history)
    sample_count = sum(record["seconds"] * record["images_per_second"] for record in history)
    validation = select_entries(last, "val_")
    return {
        **select_entries(last, "average_"),
        **({"best": best} if best else {}),
        "members": len(last["train_loss"]),
        "epochs": epoch_count,
        "steps": last["steps"],
        **{name.replace("val_", "member_", 1): value for name, value in validation.items()},
        **select_entries(last, "ensemble_"),
        "diverged": last["diverged"],
        "distance": last["distance"],
        "images_per_second": sample_count / seconds,
    }
