"""A reported score is the same score on the whole set."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchmetrics.classification import MulticlassF1Score

import dcl_fast as dcl

X = torch.randn(70, 4, generator=torch.Generator().manual_seed(0))
X = X[X[:, 0].argsort()]
Y = (X[:, 0] > 0.5).long()
DATA = TensorDataset(X, Y)
SCHEDULES = pytest.mark.parametrize("schedule", ["sequential", "vmap"])


def trainer(make=lambda: nn.Linear(4, 2), **options):
    defaults = {"batch_size": 16, "every": 3, "device": "cpu", "schedule": "sequential"}
    return dcl.Trainer(make, 2, progress=False, **defaults | options)


def assert_whole(each, record, name, score, x=X, y=Y):
    expected = [float(score(model.eval()(x).detach(), y)) for model in each.models]
    assert record[f"val_{name}"] == pytest.approx(expected, rel=1e-5)


@SCHEDULES
def test_means_of_every_kind(schedule):
    metrics = {
        "root": lambda o, t: F.mse_loss(o[:, 0], t.float()).sqrt(),
        "perplexity": lambda o, t: torch.exp(F.cross_entropy(o, t, ignore_index=0)),
        "recall": lambda o, t: 100 * ((o.argmax(1) * t).sum() / t.sum()),
        "total": lambda o, t: F.cross_entropy(o, t, reduction="sum"),
        "power": lambda o, t: o[:, 0].square().mean() ** 0.5,
        "stacked": lambda o, t: torch.stack([o.mean(), o.abs().mean()]).mean().mean(),
        "penalised": lambda o, t: torch.ones(3).mean() + F.cross_entropy(o, t),
        "divided": lambda o, t: F.cross_entropy(o, t, reduction="sum") / len(t),
    }
    each = trainer(metrics=metrics, schedule=schedule)
    record = each.fit(DATA, DATA, 1)[-1]
    assert each.summary["schedule"] == schedule
    for name, metric in metrics.items():
        assert_whole(each, record, name, metric)


@SCHEDULES
@pytest.mark.parametrize("ignored", [-100, 0, 255])
def test_ignored_targets_and_batches_with_none_other(schedule, ignored):
    y = torch.where((torch.arange(70) < 20) | (torch.arange(70) % 3 == 0), ignored, Y)
    each = trainer(loss=(loss := nn.CrossEntropyLoss(ignore_index=ignored)), schedule=schedule)
    record = each.fit(DataLoader(TensorDataset(X, y), 16), TensorDataset(X, y), 1)[-1]
    assert_whole(each, record, "loss", loss, y=y)
    assert_whole(
        each, record, "accuracy", lambda o, t: (o.argmax(1) == t)[t != ignored].float().mean(), y=y
    )
    assert np.isfinite([*record["train_loss"], record["ensemble_loss"]]).all()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.rnn(torch.stack(x) if isinstance(x, list) else x)[1][0])


@pytest.mark.parametrize(
    "form",
    [
        nn.utils.rnn.pad_sequence,
        lambda xs: nn.utils.rnn.pack_sequence([x[: 1 + int(x[0, 1] > 0)] for x in xs], False),
        lambda xs: list(nn.utils.rnn.pad_sequence(xs)),
    ],
)
def test_time_first_packed_and_listed_batches_with_samples_dropped(form):
    def collate(rows):
        rows = [(x.repeat(3, 1), y) for x, y in rows if x[2] < 0.5]
        return form([x for x, _ in rows]), torch.stack([y for _, y in rows])

    each = trainer(Recurrent, schedule="auto")
    record = each.fit(DATA, DATA, 1, collate_fn=collate)[-1]
    x, y = collate(list(DATA))
    assert_whole(each, record, "loss", F.cross_entropy, x, y)
    assert_whole(each, record, "accuracy", lambda o, t: (o.argmax(1) == t).float().mean(), x, y)


class OwnLoss(nn.Linear):
    def forward(self, x, labels=None):
        scores = super().forward(x)
        return scores if labels is None else {"loss": F.cross_entropy(scores, labels)}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_returns_its_loss_over_some_labels(compiled):
    y = torch.where(torch.arange(70) % 16 < torch.arange(70) // 5, -100, Y)
    data = [{"x": x, "labels": label} for x, label in zip(X, y, strict=True)]
    each = trainer(lambda: torch.compile(OwnLoss(4, 2), backend="eager", disable=not compiled))
    assert_whole(each, each.fit(data, data, 1)[-1], "loss", F.cross_entropy, y=y)


def test_a_steps_own_values_in_any_type_and_on_only_some_steps():
    def step(model, batch):
        values = {"loss": F.cross_entropy(model(batch[0]), batch[1])[None], "numpy": np.float32(2)}
        if batch[1].any():
            values["positive"] = batch[0][batch[1] == 1, 0].mean().item()
        return values

    record = trainer(step=step).fit(DATA, DATA, 1)[-1]
    assert record["val_numpy"] == [2, 2]
    for name in ("train_positive", "val_positive"):
        assert record[name] == pytest.approx([X[Y == 1, 0].mean().item()] * 2)


def test_a_metric_object_has_a_state_for_each_member_that_survives_a_resume(tmp_path):
    class Crash(dcl.Callback):
        def on_exchange(self, each):
            if each.steps == 9:
                raise KeyboardInterrupt

    def fit(out, *callbacks):
        each = trainer(metrics={"f1": MulticlassF1Score(2)}, schedule="auto", callbacks=callbacks)
        return each, each.fit(DATA, DATA, steps=10, out=out, resume=True, checkpoint_every=8)[-1]

    each, record = fit(tmp_path / "whole")
    assert_whole(each, record, "f1", MulticlassF1Score(2))
    votes = sum(model(X).softmax(1) for model in each.models)
    assert record["ensemble_f1"] == pytest.approx(MulticlassF1Score(2)(votes, Y).item())
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", Crash())
    assert fit(tmp_path / "broken")[1]["train_f1"] == record["train_f1"]


def test_a_fit_after_an_interrupted_one_counts_each_sample_once():
    def step(model, batch):
        if len(calls) == 5:
            calls.append(None)
            raise KeyboardInterrupt
        calls.append(None)
        return {"loss": model(batch[0]).mean(), "one": 1.0}

    each, calls = trainer(step=step), []
    with pytest.raises(KeyboardInterrupt):
        each.fit(DATA, epochs=1)
    assert each.fit(DATA, epochs=1)[-1]["train_one"] == [1, 1]


def test_held_out_scores_are_float32s_and_auto_trains_in_it():
    data = TensorDataset(X, 1013 + X.sum(1, keepdim=True))
    options = {"loss": F.mse_loss, "optimizer": lambda p: torch.optim.SGD(p, 0.2)}
    auto, narrow = (
        trainer(lambda: nn.Linear(4, 1), precision=p, **options) for p in ("auto", "bfloat16")
    )
    assert max(auto.fit(data, data, 12)[-1]["val_loss"]) < 1e-5
    assert_whole(narrow, narrow.fit(data, data, 3)[-1], "loss", F.mse_loss, y=data.tensors[1])


def test_validation_data_as_a_loader_with_its_own_collation():
    def positives(rows):
        return default_collate([row for row in rows if row[1]] or rows[:1])

    each = trainer()
    record = each.fit(DATA, DataLoader(DATA, 35, collate_fn=positives), 1)[-1]
    rows = [0, *Y.nonzero()[:, 0].tolist()]
    assert_whole(each, record, "loss", F.cross_entropy, X[rows], Y[rows])
