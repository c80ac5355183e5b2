"""Runs that are killed or stopped."""

import json
import os
import random
import signal
import sys
import time

import pytest
import torch
from pictures import write_classes
from processes import context

from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.cli.main import main


def command(arguments, log):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    real = os.fsync
    os.fsync = lambda file: time.sleep(0.02) or real(file)  # a slow disk, to be caught writing
    with open(log, "w", buffering=1) as sys.stdout, open(log, "a", buffering=1) as sys.stderr:
        sys.exit(main(arguments))


class Run:
    def __init__(self, root, name):
        self.folder, self.log = root / name, root / f"{name}.log"
        options = (
            "-k 3 --batch-size 8 --every 2 --flip --pad 1 --lr 0.01 --lr-decay 1 "
            "--checkpoint-every 2 --device cpu"
        )
        self.first = [
            *options.split(),
            "--dataset",
            str(root / "photos"),
            "--out",
            str(self.folder),
        ]

    def start(self, epochs):
        resumable = (self.folder / "config.yaml").exists()
        options = ["--resume", str(self.folder)] if resumable else self.first
        self.log.write_text("")
        self.process = context.Process(
            target=command, args=(["train", *options, "--epochs", str(epochs)], self.log)
        )
        self.process.start()

    def wait_for(self, condition):
        while not condition():
            assert self.process.is_alive(), self.log.read_text()
            time.sleep(0.001)

    def finish(self, status=0):
        self.process.join(120)
        assert self.process.exitcode == status, self.log.read_text()

    def rows(self):
        rows = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [(row["epoch"], row["train_loss"], row["val_loss"]) for row in rows]

    def members(self):
        saved = load_checkpoint(self.folder / "checkpoint.pt")["members"]
        return [(member["model"], member["optimizer"]["state"]) for member in saved]


@pytest.mark.parametrize("kills", [9, pytest.param(50, marks=pytest.mark.slow)])
def test_killed_at_any_moment_a_run_resumes_bit_for_bit(tmp_path, kills):
    write_classes(tmp_path / "photos")
    rng, killed, unbroken = random.Random(0), Run(tmp_path, "killed"), Run(tmp_path, "unbroken")
    partial, caught_writing = killed.folder / ".partial-checkpoint.pt", 0
    for kill in range(kills):
        partial.unlink(missing_ok=True)
        killed.start(10_000)
        if kill % 3 == 2:
            killed.wait_for(partial.exists)
        elif kill % 3 == 1:
            killed.wait_for(lambda: "schedule" in killed.log.read_text())
        time.sleep(rng.random() * (0.003 if kill % 3 == 2 else 0.4))
        killed.process.kill()
        killed.finish(-signal.SIGKILL)
        caught_writing += partial.exists()
    assert caught_writing
    epochs = (killed.folder / "metrics.jsonl").read_text().count("\n") + 2
    for each in (killed, unbroken):
        each.start(epochs)
        each.finish()
    assert killed.rows() == unbroken.rows()
    torch.testing.assert_close(killed.members(), unbroken.members(), rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_and_prints_how_to_resume(tmp_path, number):
    write_classes(tmp_path / "photos")
    run = Run(tmp_path, "my run")
    run.start(10_000)
    run.wait_for((run.folder / "checkpoint.pt").exists)
    os.kill(run.process.pid, number)
    run.finish(128 + number)
    assert f"dcl-fast train --resume '{run.folder}'" in run.log.read_text()
    assert "Traceback" not in run.log.read_text()
