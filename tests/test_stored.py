"""What 0.2.0 stored opens whole. Each sample was made by the function of its name here, or by
`dcl-fast train -k 2 --epochs 1 --image-size 8 --precision float32` and `export`. The samples of
0.1.0 are opened in test_cli.py and test_data.py."""

import json
import shutil

import pytest
import torch
from test_cli import STORED, cli, summary  # noqa: F401
from torch import nn
from torch.utils.data import TensorDataset

import dcl_fast as dcl
from dcl_fast.checkpoint.files import load_checkpoint


def test_a_commands_run_and_its_export(cli):  # noqa: F811
    shutil.copytree(STORED / "run-format-2", "run")
    scores, then = json.loads(cli("eval run --json")), summary("run")
    for name in ("average_accuracy", "member_accuracy", "ensemble_accuracy"):
        assert scores[name] == pytest.approx(then[name], abs=0.002)
    export = STORED / "export-of-run-format-2.safetensors"
    assert json.loads(cli(f"eval {export} --json"))["accuracy"] == scores["average_accuracy"]
    cli("export run --out now.pt")
    stored, now = dcl.load(export), dcl.load("now.pt")
    torch.testing.assert_close(
        stored.network.state_dict(), now.network.state_dict(), rtol=0, atol=0
    )
    assert "epoch 2/2" in cli("train --resume run --epochs 2")
    assert summary("run")["average_accuracy"] > then["average_accuracy"]


def fit(out, steps):
    """Seven steps end inside the second epoch."""
    x = torch.linspace(-2, 2, 80).sin().view(40, 2)
    data = TensorDataset(x, x.prod(1, keepdim=True))

    def make_model():
        model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 1))
        for i, weight in enumerate(model.parameters()):
            weight.data = (torch.arange(weight.numel()) + i + 1.0).cos().view_as(weight)
        return model

    trainer = dcl.Trainer(
        make_model,
        2,
        extrapolate=True,
        every=1,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7),
        loss=nn.MSELoss(),
        callbacks=[dcl.EarlyStopping(patience=9)],
        batch_size=8,
        schedule="sequential",
        device="cpu",
        progress=False,
    )
    trainer.fit(data, data, steps=steps, eval_every=1, out=out, resume=True)
    return trainer


def test_a_fit_that_stopped_inside_an_epoch_goes_on_as_an_unbroken_one(tmp_path):
    folder = shutil.copytree(STORED / "fit-format-2", tmp_path / "stored")
    stored = load_checkpoint(folder / "checkpoint.pt")
    assert (torch.load(folder / "checkpoint.pt")["format"], stored["position"]["step"]) == (2, 2)
    best = {name: tensor.clone() for name, tensor in stored["best"]["model"].items()}
    torch.testing.assert_close(dict(fit(folder, 7).average(best=True).state_dict()), best)
    resumed, unbroken = fit(folder, 12), fit(tmp_path / "new", 12)
    assert len(resumed.history) == 12
    assert resumed.components.progress.sample_count == unbroken.components.progress.sample_count
    torch.testing.assert_close(resumed.average().state_dict(), unbroken.average().state_dict())


def communicator(steps, members=None, state=None):
    members = [{"w": torch.ones(5)} for _ in range(3)] if members is None else members
    made = dcl.Communicator(members, beta=1, every=1, extrapolate=True)
    if state:
        made.load_state_dict(state)
    for step in range(made.steps, steps):
        for i, member in enumerate(members):
            member["w"] += 0.01 * (torch.arange(5) * (i + 1) + step).sin()
        made.step()
    return {"members": members, "state": made.state_dict()}


def test_the_state_of_a_communicator_that_extrapolates():
    stored = torch.load(STORED / "communicator-format-2.pt")
    assert (stored["state"]["format"], stored["state"]["steps"]) == (2, 3)
    torch.testing.assert_close(communicator(4, **stored), communicator(4))
