"""A comparison whose runs are the command line's."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from dcl_fast.checkpoint.compatibility import describe_differences
from dcl_fast.checkpoint.files import CHECKPOINT_FILE, SUMMARY_FILE
from dcl_fast.checkpoint.run_directory import CONFIG_FILE, RunDirectory
from dcl_fast.comparing.arms import Arm
from dcl_fast.comparing.comparison import Result, run_all
from dcl_fast.comparing.controls import MovingAverage
from dcl_fast.comparing.report import Report
from dcl_fast.devices import resolve_device
from dcl_fast.runs.files import write_text
from dcl_fast.serialization import to_json
from dcl_fast.vision import datasets, export, run
from dcl_fast.vision.config import Config, resolve

_SCORES = "scores.json"


def _config(arm: Arm, seed: int, chosen: dict[str, Any], data: datasets.Data) -> Config:
    config = resolve(chosen | arm.options() | {"seed": seed, "min_crop": data.min_crop})
    config = replace(config, epochs=config.epochs * arm.passes)
    if arm.widening == 1:
        return config
    rate = run.peak_rate(config, run.card_of(config, data).build()) * arm.rate
    return replace(config, batch_size=config.batch_size * arm.widening, lr=rate)


def _check_same_job(config: Config, folder: Path, data: datasets.Data) -> None:
    then: dict[str, Any] = {"--epochs": run.resumed_config(folder, config.fixed()).epochs}
    if (folder / CHECKPOINT_FILE).exists():
        then |= {k: v for k, v in run.stored_card(folder).to_dict().items() if v is not None}
    if (folder / _SCORES).exists():
        then |= json.loads((folder / _SCORES).read_bytes())
    now = {"--epochs": config.epochs, **run.card_of(config, data).to_dict()}
    if found := describe_differences(then, now | {"test images": data.test_checksum}):
        raise ValueError(f"{folder} is another job: {found}. Choose another --out")


def _result(arm: Arm, config: Config, folder: Path, data: datasets.Data) -> Result:
    """Trains what the folder does not hold yet."""
    scores_path = folder / _SCORES
    if not scores_path.exists() or not (folder / SUMMARY_FILE).exists():
        callbacks = [MovingAverage()] * (arm.kind == "ema")
        run.train(config, folder, resume=True, data=data, callbacks=callbacks)
        trained, device = export.Run.open(folder), resolve_device(config.device)
        held_out = data.validation or data.test
        scores = trained.score(held_out, device, range(1, config.members + 1))
        state, scores["exported_as"] = trained.single(lambda: data, device)
        votes = export.probabilities(trained.known.build(state), trained.known, held_out, device)
        scores["exported"] = export.accuracy(votes, held_out)
        scores["test images"] = data.test_checksum
        write_text(scores_path, to_json(scores, indent=2))
    scores = json.loads(scores_path.read_bytes())
    return Result(
        scores["exported"],
        [math.nan if value is None else value for value in scores["member_accuracy"]],
        {int(size): value for size, value in scores["ensembles"].items()},
        RunDirectory(folder).read_records(math.inf),
        config.members * config.epochs * len(data.train),
    )


def compare(chosen: dict[str, Any], arms: list[Arm], seeds: Sequence[int], out: Path) -> Report:
    """`chosen` are the options that all arms share."""
    base = resolve(chosen)
    data = datasets.load(base)
    jobs = {
        (arm, seed): (_config(arm, seed, chosen, data), arm.folder(out, seed), data)
        for arm, seed in product(arms, seeds)
    }
    for config, folder, _ in jobs.values():  # before any is trained
        if (folder / CONFIG_FILE).exists():
            _check_same_job(config, folder, data)
    results = run_all(arms, seeds, lambda arm, seed: _result(arm, *jobs[arm, seed]), progress=True)
    title = (
        f"{base.model} on {Path(base.dataset).name}, recipe {base.recipe}. Epochs: {base.epochs}. "
        + ("Validation" if base.val_fraction else "Test")
    )
    report = Report(title, "accuracy", "max", seeds, results)
    report.save(out)
    return report
