"""A diverging member is left out and never written to, and a healthy one is never left out."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases import on_gpu
from plain_loop import assert_same_state
from small_jobs import create_trainer, make_vectors
from torch import nn
from torch.optim import SGD
from torch.utils.data import TensorDataset

from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.training.divergence import DivergenceDetector

INPUTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
SUMS = TensorDataset(INPUTS, INPUTS.sum(1, keepdim=True))


@pytest.fixture(
    params=[
        ("cpu", "sequential"),
        ("cpu", "vmap"),
        ("cpu", "graphs"),  # with stand-ins, so the host reads no mask at an exchange
        on_gpu(("cuda", "streams")),
        on_gpu(("cuda", "graphs")),
    ],
    ids=str,
)
def fit_regression(request):
    device, schedule = request.param
    if (device, schedule) == ("cpu", "graphs"):
        request.getfixturevalue("fake_cuda")

    def fit(learning_rates, data=SUMS, epochs=4, make_model=lambda: nn.Linear(4, 1), **options):
        out = options.pop("out", None)
        options |= {"loss": F.mse_loss, "schedule": schedule, "device": device}
        trainer = create_trainer(
            make_model,
            len(learning_rates),
            optimizer=lambda parameters, member: SGD(parameters, learning_rates[member]),
            **options,
        )
        trainer.fit(data, data, epochs, out=out, resume=bool(out))
        assert trainer.summary["schedule"] == schedule
        return trainer

    return fit


@pytest.mark.parametrize(
    ("options", "learning_rate"),
    [
        ({"weighting": "uniform", "every": 10}, 1.5),
        ({"weighting": "layer", "every": 10}, 1.5),
        ({"weighting": "element", "every": 10}, 1.5),
        ({"weighting": "uniform", "every": 10, "backend": "torch"}, 1.5),
        ({"weighting": "uniform", "extrapolate": True, "every": 1}, 1000),
        ({"weighting": "layer", "extrapolate": True, "every": 1}, 20),
        ({"beta": 0}, 1.5),
    ],
)
@pytest.mark.parametrize("unstable", [[3], [0, 1, 3]])
def test_unstable_member_does_not_spoil_the_others(
    fit_regression, options, learning_rate, unstable, tmp_path
):
    learning_rates = [learning_rate if index in unstable else 0.1 for index in range(4)]
    trainer = fit_regression(learning_rates, out=tmp_path, **options)
    record = trainer.history[-1]
    assert record["diverged"] == load_checkpoint(tmp_path / "checkpoint.pt")["diverged"] == unstable
    scores = record["val_loss"][2], record["ensemble_loss"], record["average_loss"]
    assert max(*scores, record["distance"]) < 0.01
    for kind in ("average", "ensemble"):
        assert F.mse_loss(trainer.predict(INPUTS, kind), SUMS.tensors[1]) < 0.01


def test_left_out_member_keeps_the_weights_that_it_trained(fit_regression):
    coupled = fit_regression([0.1, 0.1, 1.5], epochs=2, weighting="uniform", every=10)
    independent = fit_regression([0.1, 0.1, 1.5], epochs=2, beta=0, shared_init=True)
    assert coupled.summary["diverged"] == [2]
    assert coupled.models[2].weight.isfinite().all()
    assert_same_state(coupled.models[2:], independent.models[2:])
    assert coupled.predict(INPUTS, "members")[2].isnan().all()


def test_resume_keeps_a_finite_diverged_member_out(fit_regression, tmp_path):
    options = {"learning_rates": [0.1, 0.1, 1.2], "weighting": "uniform", "every": 10}
    unbroken = fit_regression(epochs=4, **options)
    fit_regression(epochs=2, out=tmp_path, **options)
    resumed = fit_regression(epochs=4, out=tmp_path, **options)
    assert resumed.summary["diverged"] == [2]
    assert_same_state(resumed.models, unbroken.models)


def test_diverged_member_with_a_bounded_loss(fit_regression):
    data = TensorDataset(INPUTS, (INPUTS[:, :1] / 2).tanh())
    trainer = fit_regression(
        [1e4, 0.1, 0.1],
        data,
        12,
        lambda: nn.Sequential(nn.Linear(4, 1), nn.Tanh()),
        weighting="uniform",
        batch_size=16,
    )
    assert trainer.summary["diverged"] == [0]
    assert max(trainer.history[-1]["train_loss"][1:]) < 0.01


@pytest.mark.parametrize("scale", [1, 1000])
def test_member_with_a_higher_learning_rate_is_healthy(fit_regression, scale):
    data = TensorDataset(INPUTS, 1013 + scale * SUMS.tensors[1])
    trainer = fit_regression([0.2 / 10**index for index in range(7)], data, 3, batch_size=16)
    assert not any(record["diverged"] for record in trainer.history)
    assert all(map(math.isfinite, trainer.history[-1]["val_loss"]))
    assert not trainer.components.members.exchange_mask.any()


def test_member_that_starts_large_is_healthy(fit_regression):
    def make_model(member):
        nn.init.constant_((model := nn.Linear(4, 1)).weight, 100 * member)
        return model

    trainer = fit_regression([0.001, 0.001], epochs=2, make_model=make_model)
    assert not any(record["diverged"] for record in trainer.history)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("outlier", [60, 600])
def test_outlier_target_leaves_no_member_out(seed, outlier, monkeypatch):
    generator = torch.Generator().manual_seed(seed)
    inputs, noise = (
        torch.randn(1024, 8, generator=generator),
        torch.randn(1024, 1, generator=generator),
    )
    targets = 5 * noise.exp() * (torch.rand(1024, 1, generator=generator) < 0.02)
    targets[0] = outlier

    def run_fit():
        options = {"loss": F.mse_loss, "every": None, "batch_size": 32}
        trainer = create_trainer(lambda: nn.Linear(8, 1), 8, **options)
        trainer.fit(TensorDataset(inputs, targets), epochs=2)
        return trainer

    actual = run_fit()
    monkeypatch.setattr(DivergenceDetector, "mask_members", lambda *_: None)
    assert not any(record["diverged"] for record in actual.history)
    assert_same_state(actual.models, run_fit().models)


def test_nan_stays_in_the_rows_of_its_member():
    trainer = create_trainer(
        optimizer=lambda p, member: SGD(p, 0.1, weight_decay=1e30 * (member == 1))
    )
    record = trainer.fit(make_vectors(), make_vectors(16), epochs=2)[-1]
    assert (trainer.summary["schedule"], record["diverged"]) == ("vmap", [1])
    assert all(map(math.isfinite, [*record["val_loss"][::2], record["ensemble_loss"]]))
