"""All code that reads the files of earlier releases. Each step converts one format to the next."""

import json
from collections.abc import Mapping
from math import nan
from pathlib import Path
from typing import Any, cast

from dcl_fast.checkpoint.schema import Checkpoint


def migrate_checkpoint(content: dict[str, Any], summary_path: Path) -> Checkpoint:
    """`summary_path` is the summary.json of the same run, which may not exist."""
    if content["format"] == 1:
        summary = json.loads(summary_path.read_bytes()) if summary_path.exists() else {}
        content = _convert_format_1(content, summary)
    if content["format"] == 2:
        content = _convert_format_2(content)
    return cast(Checkpoint, content)


def migrate_run_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Complete a run's config.yaml. Format 1 had no random resized crops."""
    return {"min_crop": 1.0, **options}


def migrate_model_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Complete the description of a network, in a checkpoint or an export of format 1."""
    return {"training_images": None, "architecture": None, **metadata}


def _convert_format_1(content: dict[str, Any], summary: dict[str, Any]) -> dict[str, Any]:
    """Format 1 was written between epochs, with a fixed coupling that never extrapolated."""
    settings = content["settings"] | {"extrapolate": False, "accumulate": 1}
    coupling = {name: settings[name] for name in ("beta", "every", "extrapolate")}
    coupling |= {"automatic": False, "apart": False, "memorised": None, "reason": ""}
    no_totals: dict[str, Any] = {"totals": {"sums": [], "objects": {}}}
    return content | {
        "format": 2,
        "settings": settings,
        "members": [member | no_totals for member in content["members"]],
        "coupling": coupling | {"check": [0, 0]},
        "position": {
            "step": 0,
            "seen": 0,
            "whole_epochs": True,
            "rate": None,
            "seconds": 0.0,
            "samples": 0,
        },
        "ranks": [{"schedule": {"restarts": 0}, "callbacks": {}}],
        "diverged": content["record"]["diverged"],
        "first_loss": None,
        "average": None,
        "best": None,
        "follows_best": False,
        "started_apart": not content["metadata"].get("shared_init"),
        "precision": summary.get("precision"),
    }


def _convert_format_2(content: dict[str, Any]) -> dict[str, Any]:
    content = dict(content)
    position, coupling, first_loss = (
        content["position"],
        content["coupling"],
        content.pop("first_loss"),
    )
    keeps_best = content.pop("follows_best")
    return content | {
        "format": 3,
        "keeps_best": keeps_best,
        "members": [_convert_format_2_member(member, first_loss) for member in content["members"]],
        "ranks": [_convert_format_2_rank(rank) for rank in content["ranks"]],
        "position": {
            "step": position["step"],
            "sample_count": position["seen"],
            "sample_order": "randperm" if position["whole_epochs"] else "computed",
            "interval_learning_rate": position["rate"],
            "interval_seconds": position["seconds"],
            "interval_sample_count": position["samples"],
        },
        "coupling": {
            "beta": coupling["beta"],
            "every": coupling["every"],
            "extrapolate": coupling["extrapolate"],
            "is_automatic": coupling["automatic"],
            "members_are_apart": coupling["apart"],
            "generalization_gap": coupling["memorised"],
            "reason": coupling["reason"],
            "probe_steps": coupling["check"],
        },
    }


def _convert_format_2_member(member: dict[str, Any], first_loss: float | None) -> dict[str, Any]:
    initial_config = module_counts = None
    if config := member.get("made"):  # absent if the file had format 1
        module_counts = config["modules"]
        initial_config = {
            "optimizer": config["optimizer"],
            "param_groups": config["settings"],
            "scheduler": config.get("scheduler"),
        }
    return {
        "model": member["model"],
        "optimizer": member["optimizer"],
        "scheduler": member["scheduler"],
        "learning_rates": [],
        "initial_config": initial_config,
        "module_counts": module_counts,
        "train_metrics": member["totals"],
        "divergence": {
            "initial_loss": first_loss,
            "initial_size": None,
            "previous_size": 1.0,
            "recent_losses": [nan, nan],
        },
    }


def _convert_format_2_rank(rank: dict[str, Any]) -> dict[str, Any]:
    schedule = rank["schedule"]
    option_names = {"block": "block_size", "batched": "is_batched", "shapes": "traced_shapes"}
    return {
        "executor": {
            "name": schedule.get("name"),
            "reason": schedule.get("reason", ""),
            "job_key": schedule.get("setting"),
            "options": {option_names[key]: x for key, x in schedule.get("notes", {}).items()},
            "restart_count": schedule["restarts"],
        },
        "callbacks": rank["callbacks"],
    }
