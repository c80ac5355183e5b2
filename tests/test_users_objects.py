"""What users hand in is used as torch would use it or refused by name; and resumes."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from plain_loop import Recipe, assert_same_state, make_images
from torch import nn
from torch.optim import LBFGS, SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, Dataset, TensorDataset, get_worker_info

import dcl_fast as dcl

X = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(X, (X[:, 0] > 0).long())
SUMS = TensorDataset(X, X.sum(1, keepdim=True))


def mlp(activation=nn.ReLU, width=32):
    return nn.Sequential(nn.Linear(4, width), activation(), nn.Linear(width, 2))


def trainer(make=mlp, members=2, **options):
    defaults = {"batch_size": 16, "every": 4, "device": "cpu", "schedule": "sequential"}
    return dcl.Trainer(make, members, progress=False, **defaults | options)


class ViewsInEval(nn.Conv2d):
    def forward(self, x):
        x = super().forward(x)
        return x.flatten(1) if self.training else x.view(len(x), -1)


class ByRow(SGD):
    def step(self):
        for p in self.param_groups[0]["params"]:
            p.grad.view(len(p), -1).mul_(0.5)
        super().step()


def saves(each, record):
    record["bytes"] = len(safetensors.torch.save(each.models[0].state_dict()))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: ViewsInEval(2, 4, 3), {}),
        (None, {"optimizer": ByRow}),
        (None, {"callbacks": [saves]}),
    ],
)
def test_channels_last_reaches_no_code_that_cannot_take_it(make, options):
    runs = [trainer(make or Recipe().make_model, channels_last=c, **options) for c in (None, False)]
    for each in runs:
        each.fit(make_images(), make_images(), 1)
    assert_same_state(runs[0].models, runs[1].models, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("schedule", ["sequential", "auto"])
def test_the_default_optimizer_takes_late_sparse_and_16_bit_weights(schedule):
    def moved(each, data):
        before = [p.detach().clone() for p in each.models[0].parameters()]
        each.fit(data, epochs=1)
        after = each.models[0].parameters()
        return [(a != b).float().mean().item() for a, b in zip(before, after, strict=True)]

    def late():
        (model := mlp(nn.Tanh))[0].requires_grad_(False)
        return model

    each = trainer(late, schedule=schedule)
    assert moved(each, DATA) == [0, 0, 1, 1]
    for model in each.models:
        model.requires_grad_()
    assert moved(each, DATA) == [1, 1, 1, 1]
    bags = trainer(
        lambda: nn.Sequential(nn.EmbeddingBag(3, 4, sparse=True), mlp()), schedule=schedule
    )
    assert moved(bags, TensorDataset(torch.randint(3, (64, 2)), DATA.tensors[1]))[0] == 1
    narrow = trainer(lambda: mlp(nn.Tanh).bfloat16(), beta=0, schedule=schedule)
    assert moved(narrow, TensorDataset(X.bfloat16(), DATA.tensors[1]))[2] > 0.9


class FromTheWorker(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[index], get_worker_info().seed % 10**6


def test_callbacks_and_workers_draw_anew_in_each_epoch():
    drawn = []

    def step(model, batch):
        drawn.append(int(batch[1][0]))
        return model(batch[0]).mean()

    each = trainer(members=1, step=step, callbacks=[lambda *_: drawn.append(torch.rand(()).item())])
    each.fit(FromTheWorker(), epochs=3, workers=1)
    assert len(set(drawn)) == len(drawn) == 6


def test_an_optimizer_that_needs_a_closure():
    options = {"loss": F.mse_loss, "batch_size": 64, "beta": 0, "schedule": "auto"}
    each = trainer(lambda: nn.Linear(4, 1), optimizer=partial(LBFGS, max_iter=5), **options)
    (model := nn.Linear(4, 1)).load_state_dict(each.models[0].state_dict())
    each.fit(SUMS, epochs=1)
    optimizer = LBFGS(model.parameters(), max_iter=5)

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(X), SUMS.tensors[1])).backward()
        return loss

    optimizer.step(closure)
    assert_same_state(each.models[:1], [model], rtol=1e-4, atol=1e-5)


def test_a_plateau_scheduler_in_max_mode_follows_the_accuracy():
    each = trainer(scheduler=partial(lr_scheduler.ReduceLROnPlateau, mode="max"))
    history = each.fit(DATA, DATA, 3)
    assert each.components.optimizers[1].scheduler.best == max(
        r["val_accuracy"][1] for r in history
    )


class ScheduleFree(SGD):
    train = eval = lambda self: None


class LikeTimms:
    def __init__(self, optimizer):
        self.state_dict = dict

    def step(self, epoch, metric=None):
        pass


class Ends(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return next(iter(())) if index == 40 else DATA[index]


class Hoards(dcl.Callback):
    def state_dict(self):
        return {"path": Path()}


@pytest.mark.parametrize(
    ("options", "fit", "message"),
    [
        ({"loss": nn.Bilinear(2, 2, 1)}, {}, "the loss has trainable parameters"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, {}, "the loss must be one number"),
        ({"metrics": {"each": lambda o, t: o[:, 0]}}, {}, "the metric 'each' must be one number"),
        ({"optimizer": ScheduleFree}, {}, r"ScheduleFree swaps .* train\(\) and eval\(\)"),
        (
            {"optimizer": lambda p: [SGD(p), Adam(p)]},
            {},
            "Adam has a parameter of an earlier optimizer",
        ),
        ({"optimizer": lambda p: [p]}, {}, "an optimizer or a list of them, got a list"),
        ({"optimizer": lambda p: SGD(mlp().parameters())}, {}, "the parameters that it is given"),
        ({"scheduler": LikeTimms}, {}, "LikeTimms needs `epoch`"),
        ({"scheduler": lambda o: {"scheduler": None}}, {}, "one scheduler, got a dict"),
        (
            {"metrics": {}, "scheduler": partial(lr_scheduler.ReduceLROnPlateau, mode="max")},
            {},
            "in max mode follows the metric named 'accuracy'",
        ),
        ({"callbacks": [Hoards()]}, {}, "the callback Hoards 1 keeps pathlib"),
        ({}, {"metadata": {"model": mlp}}, "in metadata, a function cannot be stored"),
        ({}, {"train_data": DATA.tensors}, "a tuple of arrays"),
        ({}, {"train_data": Ends()}, "raised StopIteration"),
        ({}, {"val_data": Ends()}, "raised StopIteration"),
        ({}, {"val_data": DataLoader(Ends(), 8)}, "raised StopIteration"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(options, fit, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        trainer(**options).fit(**{"train_data": DATA, "epochs": 1, "out": tmp_path} | fit)
    assert not (tmp_path / "checkpoint.pt").exists()


def test_numpy_values_tensors_and_paths_are_stored(tmp_path):
    def note(each, record):
        record |= {
            "train_norm": each.models[0][0].weight.norm(),
            "val_array": np.float32([1, np.nan]),
        }

    metadata = {"scale": np.float32(0.5), "data": Path("a"), "mean": X[0], "sides": (1, 2)}
    for epochs in (1, 2):
        numbers = {"batch_size": np.int64(16), "seed": np.int32(3), "beta": np.float32(0.5)}
        each = trainer(members=np.int64(2), callbacks=[note], **numbers)
        each.fit(DATA, epochs=np.int64(epochs), out=tmp_path, resume=True, metadata=metadata)
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])
    assert (row["train_norm"], row["val_array"]) == (
        each.models[0][0].weight.norm().item(),
        [1, None],
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": partial(SGD, lr=0.01)}, "param_groups: lr was 0.1 and is now 0.01"),
        (
            {"optimizer": lambda p, member: SGD(p, 0.1, member / 2)},
            "member 1's param_groups: momentum",
        ),
        ({"optimizer": partial(Adam, lr=0.1)}, "optimizer was 'SGD' and is now 'Adam'"),
        ({"loss": F.multi_margin_loss}, "loss was .*CrossEntropyLoss.* is now 'multi_margin_loss'"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "label_smoothing was 0.0"),
        ({"make": partial(mlp, width=8)}, r"network: 0.weight was \[32, 4\] and is now \[8, 4\]"),
        ({"make": partial(mlp, nn.Tanh)}, "modules: Tanh was None and is now 1"),
        ({"accumulate": 2}, "accumulate was 1 and is now 2"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, "scheduler was None"),
    ],
)
def test_a_resume_refuses_another_job_by_name(change, message, tmp_path):
    first = {"optimizer": partial(SGD, lr=0.1), "loss": nn.CrossEntropyLoss()}
    trainer(**first).fit(DATA, epochs=1, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=message):
        trainer(**first | change).fit(DATA, epochs=2, out=tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o, epochs: lr_scheduler.CosineAnnealingLR(o, epochs),
        lambda o, epochs: lr_scheduler.LambdaLR(o, lambda epoch: 1 - epoch / epochs),
    ],
)
def test_a_resume_follows_a_longer_rate_schedule(schedule, tmp_path):
    def rates(epochs, **options):
        each = trainer(scheduler=partial(schedule, epochs=epochs))
        return [record["lr"] for record in each.fit(DATA, epochs=epochs, **options)]

    rates(2, out=tmp_path)
    assert rates(5, out=tmp_path, resume=True)[2:] == pytest.approx(rates(5)[2:])


def test_a_resume_applies_new_clipping_and_include_and_keeps_its_precision(tmp_path):
    options = {"optimizer": partial(SGD, lr=1), "beta": 1, "shared_init": False, "every": 5}
    (first := trainer(precision="bfloat16", **options)).fit(DATA, epochs=1, out=tmp_path)
    later = trainer(clip_grad_norm=1e-6, include="2", **options)
    later.fit(DATA, epochs=2, out=tmp_path, resume=True)
    assert_same_state([m[0] for m in later.models], [m[0] for m in first.models], rtol=0, atol=1e-5)
    assert_same_state([later.models[0][2]], [later.models[1][2]], rtol=0, atol=1e-5)
    assert (later.precision, list(later.history[-1]["alpha"])) == (
        "bfloat16",
        ["2.weight", "2.bias"],
    )


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.own = nn.Parameter(torch.randn(4, 8)), nn.Parameter(torch.randn(2, 4).T)
        self.back = nn.Parameter(self.into.detach().T)

    def forward(self, x):
        return (x @ self.into).tanh() @ self.back @ self.own / 9


def test_tied_and_transposed_weights_resume_exactly(tmp_path):
    make = partial(trainer, Transposed, optimizer=partial(Adam, fused=True), schedule="auto")
    make().fit(DATA, epochs=1, out=tmp_path)
    (resumed := make()).fit(DATA, epochs=2, out=tmp_path, resume=True)
    (whole := make()).fit(DATA, epochs=2)
    assert_same_state(resumed.models, whole.models)
