"""Is DCL worth it? Runs `dcl.compare` on small tasks, and prints the table of docs/results.md.

    python benchmarks/study.py --fashion /usr/share/datasets/fashion-mnist --cifar cifar10/

`--cifar` is a folder with train/ and test/, each with a folder of images for each class. Results
are kept in `--out`, so the same command resumes. Each task's own table and figures go there too.
"""

import argparse
import math
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
from study_tasks import TASKS
from tabulate import tabulate

import dcl_fast as dcl
from dcl_fast.comparing.arms import CONTROLS
from dcl_fast.comparing.comparison import spread
from dcl_fast.data.order import count_batches
from dcl_fast.vision.config import resolve
from dcl_fast.vision.run import rate_factor

COLUMNS = {
    "alone": "One network",
    "ema": "Moving average",
    "auto": "DCL",
    "loose": "Loose",
    "tight": "Tight",
    "batch": "K x batch",
    "longer": "K x as long",
    "ensemble": "Ensemble",
}
DETAILED = 4  # the K at which the fixed couplings and the ensemble are trained too


def compare(task, data, held_out, **options):
    config = resolve({"recipe": task.recipe, "epochs": task.epochs})
    factor = rate_factor(config, count_batches(len(data), task.batch_size))
    return dcl.compare(
        task.model,
        data,
        held_out,
        task.epochs,
        score="loss" if task.by_loss else "accuracy",
        eval_every=task.epochs,
        optimizer=partial(task.optimizer, lr=task.lr),
        scheduler=partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=factor),
        scheduler_interval="step",
        loss=task.loss,
        batch_size=task.batch_size,
        device="cpu",
        progress=False,
        **options,
    )


def _one_seed(args, name, seed):
    """The default beside the alternatives, and then the fixed couplings."""
    torch.set_num_threads(1)
    if not (path := args.out / f"{name}-seed{seed}.pickle").exists():
        task = TASKS[name]
        data = task.data({"fashion": args.fashion, "cifar": args.cifar})
        run = partial(compare, task, *data, seeds=seed)
        reports = (
            run(members=task.sizes, independent=DETAILED),
            run(members=DETAILED, independent=1, coupling=("loose", "tight"), skip=CONTROLS),
        )
        path.write_bytes(pickle.dumps(reports))
    return pickle.loads(path.read_bytes())


def _joined(parts, seeds):
    results = {arm: [part.results[arm][0] for part in parts] for arm in parts[0].results}
    return replace(parts[0], seeds=seeds, results=results)


def _lines(name, report, fixed):
    cells = {}
    for row in report.rows + [row for row in fixed.rows if row.kind == "dcl"]:
        mean, deviation = (report.unit * each for each in spread(row.scores))
        digits = 1 if report.unit == 100 else 3 - math.floor(math.log10(report.rows[0].score))
        column = row.arm.coupling if row.kind == "dcl" else row.kind
        cells[column, row.work] = f"{mean:.{digits}f} ± {deviation:.{digits}f}"
    for k in TASKS[name].sizes:
        yield [f"`{name}`", k, *(cells.get((c, k)) or cells.get((c, 1), "") for c in COLUMNS)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--fashion", help="Fashion-MNIST's folder (default: download it)")
    parser.add_argument("--cifar", required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/study"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    lines = []
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn")) as pool:
        jobs = {n: [pool.submit(_one_seed, args, n, s) for s in args.seeds] for n in args.tasks}
        for name, own in jobs.items():
            parts = zip(*(job.result() for job in own), strict=True)
            report, fixed = (_joined(part, args.seeds) for part in parts)
            report.save(args.out / name)
            print(f"{name}: {report.verdict}", flush=True)
            lines += _lines(name, report, fixed)
    print("\n" + tabulate(lines, ["Task", "K", *COLUMNS.values()], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
