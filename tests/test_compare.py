"""dcl.compare: each alternative is what its name says, and the verdict follows from the scores."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dcl_fast as dcl
from dcl_fast.comparing.arms import Arm
from dcl_fast.comparing.comparison import Result
from dcl_fast.comparing.controls import MovingAverage
from dcl_fast.comparing.report import Report
from dcl_fast.runs.tables import tabulated

POINTS = torch.randn(100, 2, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(POINTS, (POINTS.sum(1) > 0).long())


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield from DATA


def linear():
    return nn.Linear(2, 2)


def normed():
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def compare(data=DATA, make_model=linear, **options):
    usual = {"members": 4, "seeds": 0, "batch_size": 5, "schedule": "sequential", "progress": False}
    return dcl.compare(make_model, data, DATA, device="cpu", **usual | options)


@pytest.mark.parametrize(
    ("data", "length"),
    [
        (DATA, {"epochs": 2}),
        (DATA, {"steps": 40}),
        (DataLoader(DATA, 5, shuffle=True), {"epochs": 2}),
        (Endless(), {"steps": 40}),
        (DataLoader(Endless(), 5), {"steps": 40}),
    ],
)
def test_the_costs_match(data, length):
    rows = compare(data, **length).rows
    assert {row.kind: (row.samples, row.steps) for row in rows} == {
        "alone": (200, 40),
        "ema": (200, 40),
        "dcl": (800, 40),
        "batch": (800, 40),
        "longer": (800, 160),
        "ensemble": (800, 40),
    }
    assert all(row.seconds > 0 for row in rows[1:])
    assert math.isnan(rows[0].seconds)


def test_rows_are_what_a_trainer_gives(capsys):
    report = compare(epochs=1, seeds=[3, 4], score="loss", progress=True)
    rows = {row.kind: row.scores[1] for row in report.rows}

    def last(members, epochs=1, batch_size=5, **options):
        options |= {"batch_size": batch_size, "seed": 4, "schedule": "sequential", "device": "cpu"}
        trainer = dcl.Trainer(linear, members, progress=False, **options)
        return trainer.fit(DATA, DATA, epochs)[-1]

    alone = last(4, beta=0)
    doubled = partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=1e-4)
    assert rows["dcl"] == last(4)["average_loss"]
    assert rows["alone"] == pytest.approx(sum(alone["val_loss"]) / 4)
    assert rows["ensemble"] == alone["ensemble_loss"]
    assert rows["longer"] == last(1, 4)["average_loss"]
    assert rows["batch"] == last(1, 4, 20, optimizer=doubled)["average_loss"]
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 10)


@pytest.mark.parametrize(
    ("scheduler", "interval"),
    [
        (partial(lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=40), "step"),
        (partial(lr_scheduler.StepLR, step_size=7), "step"),
        (partial(lr_scheduler.StepLR, step_size=1), "epoch"),
        (partial(lr_scheduler.ReduceLROnPlateau, patience=9), "epoch"),
        (None, None),
    ],
)
@pytest.mark.parametrize("members", [3, 4])  # 3 leaves a short batch, and so more steps
def test_a_schedule_keeps_its_shape_over_each_run(scheduler, interval, members):
    runs = []

    def optimizer(parameters, member):
        made = torch.optim.SGD(parameters, 0.1, momentum=0.9)
        if member == 0:
            runs.append(rates := [])
            made.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
        return made

    options = {"optimizer": optimizer, "scheduler": scheduler, "scheduler_interval": interval}
    compare(epochs=2, members=members, skip="ema", **options)
    usual, _, batch, longer = runs
    assert longer == [rate for rate in usual for _ in range(members)]
    assert len(batch) == {3: 42, 4: 40}[members]
    expected = [usual[step * 40 // len(batch)] * members**0.5 for step in range(len(batch))]
    assert batch == pytest.approx(expected)


def test_the_moving_average_is_torchs_with_refitted_statistics_and_resumes(tmp_path):
    def decay(mean, now, count):
        return torch.lerp(mean, now, 9 / (10 + count.item()))

    class Reference(dcl.Callback):
        def on_fit_start(self, trainer):
            self.model = torch.optim.swa_utils.AveragedModel(trainer.models[0], avg_fn=decay)
            self.on_exchange(trainer)

        def on_exchange(self, trainer):
            self.model.update_parameters(trainer.models[0])

    def fit(epochs, *callbacks, **options):
        callbacks = [MovingAverage(), *callbacks]
        trainer = dcl.Trainer(normed, 1, 0, 1, callbacks=callbacks, batch_size=20, progress=False)
        trainer.fit(DATA, DATA, epochs, **options)
        return trainer

    trainer = fit(4, reference := Reference())
    network, expected = trainer.average(), copy.deepcopy(reference.model.module)
    torch.testing.assert_close(list(network.parameters()), list(expected.parameters()))
    points = POINTS.to(trainer.device)
    torch.testing.assert_close(network[1].running_mean, expected[0](points).mean(0))
    loss = nn.functional.cross_entropy(network(points).cpu(), DATA.tensors[1]).item()
    assert trainer.summary["average_loss"] == pytest.approx(loss)
    assert trainer.summary["average_loss"] != trainer.summary["member_loss"][0]
    fit(2, out=tmp_path)
    assert fit(4, out=tmp_path, resume=True).summary["average_loss"] == pytest.approx(loss)


def test_a_long_runs_moving_average_is_updated_less_often_and_still_resumes(tmp_path):
    def fit(steps, **options):
        trainer = dcl.Trainer(
            lambda: nn.Linear(1, 1, bias=False),
            1,
            0,
            1,
            optimizer=partial(torch.optim.SGD, lr=1),
            step=lambda model, batch: -model.weight.sum(),  # so the weight counts the steps
            callbacks=[MovingAverage()],
            progress=False,
        )
        trainer.fit(Endless(), steps=steps, batch_size=1, **options)
        return trainer

    trainer = fit(600)
    assert trainer.communicator.every == 6
    assert trainer.average().weight.item() == pytest.approx(0.9 * 600, rel=0.01)
    fit(401, out=tmp_path)
    assert fit(600, out=tmp_path, resume=True).average().weight == trainer.average().weight


def test_a_folder_resumes_and_refuses_another_length(tmp_path):
    options = {"members": 2, "skip": ["ema", "batch"], "out": tmp_path, "score": "loss"}
    options["scheduler"] = partial(lr_scheduler.StepLR, step_size=1)
    first = compare(epochs=1, **options)
    assert str(compare(epochs=1, **options)) == str(first)
    assert (tmp_path / "table.txt").read_text() == f"{first}\n"
    assert (tmp_path / "score_by_k.png").exists()
    with pytest.raises(ValueError, match=r"length was \[1, 'epochs'\] and is now \[2,"):
        compare(epochs=2, **options)


def test_runs_that_fail_are_results():
    class Small(nn.Linear):
        def forward(self, x):
            if self.training and len(x) > 5:
                raise torch.OutOfMemoryError
            return super().forward(x)

    def beta(steps):
        return 0.5

    report = compare(make_model=partial(Small, 2, 2), epochs=1, beta=beta)
    assert "alone-batch-4x did not fit in memory on 1 seed(s)." in str(report)
    assert "DCL at K=4 (beta given, T 10)" in str(report)
    report = compare(epochs=1, optimizer=partial(torch.optim.SGD, lr=1e38, weight_decay=10))
    assert "layer-k4-auto diverged on 1 seed(s)." in str(report)
    assert report.verdict == "Nothing won: no method has a score on every seed."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": None}, "give epochs or steps"),
        ({"steps": 3}, "give epochs or steps"),
        ({"data": Endless()}, "give steps="),
        ({"data": POINTS}, "train_data must be a Dataset"),
        ({"members": []}, "members is empty"),
        ({"members": [2, 0]}, "members must be"),
        ({"seeds": [0, -1]}, "a seed must be"),
        ({"seed": 1}, "pass seeds="),
        ({"beta": 0}, "always includes"),
        ({"coupling": "tight", "every": 3}, "give coupling, or else"),
        ({"coupling": "firm"}, "firm"),
        ({"skip": "emma"}, "emma"),
        ({"score": "margin"}, "should fall or rise"),
        ({"lr": 0.1}, "takes lr="),
        ({"callbacks": [dcl.EarlyStopping()]}, "leave out EarlyStopping"),
    ],
)
def test_a_mistake_is_named_before_any_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(make_model=pytest.fail, **{"epochs": 1} | options)


def report_of(ours, longer, score="accuracy"):
    history = [{"steps": 10**9, "seconds": 1e5, "images_per_second": 1e8, "epoch": 1}]

    def results(scores):
        return [Result(each, [each], {4: 0.99}, history, 1e13) for each in scores]

    worst = [0.1 if score == "accuracy" else 9.0] * len(ours)
    arms = {Arm("dcl", 4, "uniform"): ours, Arm("independent", 4): worst, Arm("longer", 4): longer}
    mode = "max" if score == "accuracy" else "min"
    return Report("", score, mode, range(len(ours)), {a: results(s) for a, s in arms.items()})


@pytest.mark.parametrize(
    ("scores", "start", "end"),
    [
        (
            ([0.82, 0.92], [0.80, 0.899]),
            "DCL at K=4",
            "won, 2.05 points ahead of one network trained 4x as long.",
        ),
        (
            ([0.8, 0.9], [0.81, 0.91]),
            "One network trained 4x as long won, 1.00 points",
            "ahead of DCL at K=4 (uniform, auto, ended loose).",
        ),
        (
            ([0.8, 0.9], [0.83, 0.89]),
            "Nothing won clearly: one network trained",
            "within the spread over seeds.",
        ),
        (
            ([0.5, 0.6], [0.7, 0.8], "loss"),
            "DCL at K=4",
            "won, 0.2 in loss ahead of one network trained 4x as long.",
        ),
        (([0.9], [0.8]), "DCL at K=4", "but one seed cannot tell that from chance."),
        (([0.9, math.nan], [0.8, 0.8]), "One network trained 4x as long won", "as DCL failed."),
    ],
)
def test_the_verdict(scores, start, end):
    report = report_of(*scores)
    assert report.verdict.startswith(start)
    assert report.verdict.endswith(end)
    assert max(map(len, str(report).splitlines())) <= 100


def test_a_wide_table_is_cut_by_columns_and_loses_no_cell():
    rows = [{"name": "row", **{f"column {i}": f"cell-{i}." for i in range(20)}}]
    text = tabulated(rows, 1, "github")
    assert max(map(len, text.splitlines())) <= 100
    assert all(text.count(f"cell-{i}.") == 1 for i in range(20))
    assert text.count("| row ") == text.count("| name ") > 1
