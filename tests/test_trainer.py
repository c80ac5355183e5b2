"""Users' own models, data and hooks in the Trainer; checkpoints; and divergence."""

import json
import math
import random
import resource
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from cases import DEVICES, flattened
from plain_loop import Recipe, assert_same_state, make_images
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

import dcl_fast as dcl
from dcl_fast.checkpoint import manager
from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.checkpoint.run_directory import RunDirectory
from dcl_fast.data.order import list_batch_sizes
from dcl_fast.objective.metrics import compute_accuracy

devices = pytest.mark.parametrize("device", DEVICES)


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@devices
def test_scores_are_those_of_the_returned_models(device):
    trainer, val = Recipe(device=device).create_trainer(), make_images(21, seed=3)
    record = trainer.fit(make_images(), val, epochs=2)[-1]
    x, y = (tensor.to(device) for tensor in val.tensors)
    outputs = torch.stack([model.eval()(x).detach() for model in trainer.models])
    assert record["val_accuracy"] == pytest.approx(
        (outputs.argmax(2) == y).float().mean(1).tolist()
    )
    assert record["val_loss"] == pytest.approx(
        [F.cross_entropy(o, y).item() for o in outputs], rel=1e-3
    )
    votes = outputs.softmax(2).mean(0)
    assert record["ensemble_accuracy"] == pytest.approx(
        (votes.argmax(1) == y).float().mean().item()
    )
    flat = flattened(trainer.models)[0]
    assert record["distance"] == pytest.approx(
        ((flat - flat.mean(0)).norm() / flat.norm()).item(), rel=1e-4
    )
    assert list(record["alpha"]) == [name for name, _ in trainer.models[0].named_parameters()]
    assert trainer.summary["member_accuracy"] == record["val_accuracy"]


@devices
def test_stacked_while_training_and_safe_in_any_checkpoint_code(device):
    def inspect(trainer, record):
        parameters = list(trainer.models[0].parameters())
        following = zip(parameters, trainer.models[1].parameters(), strict=True)
        assert all(b.data_ptr() - a.data_ptr() == a.nbytes for a, b in following)
        assert all(p.untyped_storage().nbytes() == p.nbytes for p in parameters)
        record["looked"] = True

    trainer = Recipe(device=device).create_trainer(
        callbacks=[inspect], channels_last=True, schedule="traced"
    )
    assert trainer.fit(make_images(), epochs=1)[-1]["looked"]
    state = trainer.models[0].state_dict()
    assert safetensors.torch.load(safetensors.torch.save(state)).keys() == state.keys()


def test_two_fits_equal_one_and_leave_the_callers_generators_alone():
    state, python_state = torch.get_rng_state(), random.getstate()
    once, twice = (Recipe(dropout=0.2).create_trainer(channels_last=True) for _ in range(2))
    once.fit(make_images(), epochs=3)
    twice.fit(make_images(), epochs=1)
    assert [record["epoch"] for record in twice.fit(make_images(), epochs=2)] == [1, 2, 3]
    assert_same_state(twice.models, once.models)
    assert torch.equal(torch.get_rng_state(), state)
    assert random.getstate() == python_state


class Noisy(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        x, y = make_images()[index]
        return x + torch.randn(()) + random.random() + float(np.random.rand()), int(y)


def test_a_streamed_data_set_trains_alike_with_any_workers_or_schedule(threads):
    threads(1)
    trainers = [
        Recipe().create_trainer(schedule=s, lanes=2)
        for s in ("sequential", "sequential", "threads")
    ]
    for trainer, workers in zip(trainers, (0, 2, 0), strict=True):
        trainer.fit(Noisy(), Noisy(), epochs=2, workers=workers)
        assert_same_state(trainer.models, trainers[0].models)
        assert trainer.history[-1]["val_loss"] == trainers[0].history[-1]["val_loss"]


def test_tensors_too_large_for_the_device_are_streamed(monkeypatch):
    monkeypatch.setattr("dcl_fast.data.resident.get_free_bytes", lambda device: -4)
    trainer = Recipe().create_trainer(schedule="sequential")
    trainer.fit(make_images(), epochs=2)
    assert_same_state(trainer.models, Recipe().run_plain_loop(make_images(), 2))


@devices
def test_regression_with_own_loss_metric_and_optimizer(device):
    x = torch.randn(300, 3)
    train, val = random_split(TensorDataset(x, x @ torch.tensor([[1.0], [-2.0], [0.5]])), [250, 50])
    trainer = dcl.Trainer(
        lambda: nn.Linear(3, 1),
        3,
        optimizer=lambda parameters, member: torch.optim.AdamW(
            parameters, 0.05 * (1 + member), weight_decay=0
        ),
        scheduler=lambda optimizer: ReduceLROnPlateau(optimizer, patience=99),
        loss=nn.MSELoss(),
        metrics={"error": F.l1_loss},
        batch_size=25,
        device=device,
        progress=False,
    )
    trainer.fit(train, val, epochs=15)
    assert [optimizer.param_groups[0]["lr"] for optimizer in trainer.optimizers] == pytest.approx(
        [0.05, 0.1, 0.15]
    )
    assert max(trainer.summary["member_error"]) < 0.05
    assert trainer.summary["ensemble_error"] < 0.05


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = (
            nn.Embedding(7, 16),
            nn.GRU(16, 16, batch_first=True),
            nn.Linear(16, 7),
        )
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        logits = self.head(self.rnn(self.embed(tokens[:, :-1]))[0])
        loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        return {"loss": loss, "logits": logits, "perplexity": loss.exp()}


@devices
@pytest.mark.parametrize("step", [None, lambda model, batch: model(batch["tokens"])])
def test_a_language_model_on_dict_batches(device, step):
    texts = [{"tokens": (torch.arange(6) + start) % 7} for start in range(28)]
    trainer = dcl.Trainer(
        Language, 2, step=step, clip_grad_norm=1, batch_size=4, device=device, progress=False
    )
    record = trainer.fit(texts, texts, epochs=8)[-1]
    assert max(record["val_perplexity"]) < 1.2
    assert trainer.models[0].head.weight is trainer.models[0].embed.weight


def test_clipping_bounds_the_step():
    trainer = Recipe().create_trainer(
        optimizer=lambda p: torch.optim.SGD(p, 1.0), clip_grad_norm=0.01, beta=0
    )
    before = flattened(trainer.models)[0]
    trainer.fit(make_images(8), epochs=1)
    assert (flattened(trainer.models)[0] - before).norm(dim=1).tolist() == pytest.approx(
        [0.01] * 3, rel=1e-3
    )


@pytest.mark.parametrize(
    ("shared_init", "shared_batches"), [(True, True), (True, False), (False, True)]
)
def test_members_stay_equal_only_if_they_share_everything(shared_init, shared_batches):
    trainer = Recipe().create_trainer(shared_init=shared_init, shared_batches=shared_batches)
    trainer.fit(make_images(), epochs=1)
    flat = flattened(trainer.models)[0]
    assert torch.equal(flat[0], flat[1]) == (shared_init and shared_batches)


def test_callbacks_a_changing_beta_and_stopping_early():
    events = []

    class Watch(dcl.Callback):
        def on_fit_start(self, trainer):
            events.append("start")

        def on_exchange(self, trainer):
            events.append(trainer.communicator.beta)

        def on_epoch_end(self, trainer, record):
            events.append("val_loss" in record)
            if record["epoch"] == 3:
                trainer.stop()

        def on_fit_end(self, trainer):
            events.append("end")

    trainer = Recipe().create_trainer(beta=lambda step: step / 100, callbacks=[Watch()])
    history = trainer.fit(make_images(), make_images(), epochs=9, eval_every=2)
    assert events == ["start", 0.04, False, 0.08, 0.12, True, 0.16, False, "end"]
    assert "val_loss" in history[-1]


def test_a_lone_last_sample_joins_the_batch_before_it():
    assert [list_batch_sizes(n, 4) for n in (1, 8, 9, 10)] == [[1], [4, 4], [4, 5], [4, 4, 2]]


ONE = nn.Linear(2, 2)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: dcl.Trainer(ONE), "must be a function or class"),
        (lambda: dcl.Trainer(lambda: ONE), "must return new trainable parameters"),
        (lambda: dcl.Trainer(lambda: nn.LazyLinear(2)), "lazy layers"),
        (lambda: dcl.Trainer(Language, 0), "members must be at least 1"),
        (lambda: dcl.Trainer(Language, 10**6), "members must be at most 4096"),
        (lambda: dcl.Trainer(Language, schedule="graphs", device="cpu"), "needs a cuda device"),
        (lambda: dcl.Trainer(Language, device="cuda:99"), "cuda:99 is not available"),
        (
            lambda: dcl.Trainer(lambda: nn.Linear(10**6, 10**6, device="meta")),
            "lower the number of members",
        ),
        (
            lambda: Recipe().create_trainer().fit(iter(make_images())),
            "must be a Dataset, an IterableDataset",
        ),
        (
            lambda: Recipe().create_trainer().fit(DataLoader(make_images()), workers=1),
            "has its own",
        ),
        (
            lambda: Recipe().create_trainer().fit(DataLoader(make_images(), 99, drop_last=True)),
            "no batches",
        ),
        (lambda: Recipe().create_trainer().fit(make_images(), epochs=1, steps=1), "not both"),
        (lambda: Recipe().create_trainer().fit(make_images(), steps=0), "steps must be at least 1"),
        (lambda: Recipe().create_trainer().fit(make_images(), log_every=5), "needs steps="),
        (lambda: Recipe().create_trainer(accumulate=0), "accumulate must be at least 1"),
        (
            lambda: Recipe().create_trainer(callbacks=[dcl.Callback]),
            "Callback object or a function",
        ),
        (lambda: Recipe().create_trainer().fit([]), "has 0 samples"),
        (lambda: Recipe().create_trainer().fit(list(torch.ones(4, 2))), "pass step="),
        (lambda: Recipe().create_trainer().fit(make_images(), resume=True), "need a run directory"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        act()


def test_a_batch_that_cannot_fit_is_refused_before_training():
    data = TensorDataset(torch.ones(1, 1, 1, 1).expand(10**6, 1, 1, 1), torch.zeros(10**6).long())

    def make():
        return nn.Sequential(
            nn.Upsample(1000), nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        )

    with pytest.raises(MemoryError, match="lower the batch size"):
        dcl.Trainer(make, 2, batch_size=10**6).fit(data)


@devices
def test_a_resumed_run_equals_an_unbroken_one(device, tmp_path):
    def crash(trainer, record):
        if record["epoch"] == 4:
            raise KeyboardInterrupt

    def trainer(**options):
        def cosine(optimizer):  # leaves NumPy numbers in the optimizer's state
            return LambdaLR(optimizer, lambda step: np.cos(step / 30))

        recipe = Recipe(dropout=0.2, device=device)
        return recipe.create_trainer(
            optimizer=torch.optim.AdamW, scheduler=cosine, channels_last=True, **options
        )

    unbroken = trainer()
    unbroken.fit(make_images(), make_images(), epochs=5)
    with pytest.raises(KeyboardInterrupt):
        trainer(callbacks=[crash]).fit(
            make_images(), make_images(), epochs=5, out=tmp_path / "run", checkpoint_every=2
        )
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert (len(rows(moved)), torch.load(moved / "checkpoint.pt", weights_only=True)["epoch"]) == (
        3,
        2,
    )
    with (moved / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 4, "ste')
    for _ in range(2):  # the second time there is nothing left to train
        resumed = trainer()
        resumed.fit(make_images(), make_images(), epochs=5, out=moved, resume=True)
        assert_same_state(resumed.models, unbroken.models)
        assert [row["val_loss"] for row in rows(moved)] == [
            record["val_loss"] for record in unbroken.history
        ]
        assert json.loads((moved / "summary.json").read_text())["epochs"] == 5


def test_checkpoints_cost_under_5_percent_of_the_time(tmp_path, monkeypatch):
    now, saved = [0.0], []

    def save(content, path):
        saved.append(content["epoch"])
        now[0] += 1

    def epoch_passes(trainer, record):
        now[0] += 6

    monkeypatch.setattr(manager, "monotonic", lambda: now[0])
    monkeypatch.setattr(manager, "save_checkpoint", save)
    Recipe().create_trainer(callbacks=[epoch_passes]).fit(make_images(8), epochs=11, out=tmp_path)
    assert saved == [1, 5, 9, 11]


@pytest.fixture
def run(tmp_path):
    Recipe().create_trainer().fit(make_images(), epochs=2, out=tmp_path)
    return tmp_path


def test_a_run_is_never_overwritten_or_written_twice(run):
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(FileExistsError, match="already holds a run"):
        Recipe().create_trainer().fit(make_images(), out=run)
    with pytest.raises(ValueError, match="members was 3 and is now 2; seed was 7 and is now 1"):
        Recipe(members=2, seed=1).create_trainer().fit(make_images(), out=run, resume=True)
    with pytest.raises(ValueError, match="to 1 epochs: it has 2"):
        Recipe().create_trainer().fit(make_images(), epochs=1, out=run, resume=True)
    with (
        RunDirectory(run).lock(True),
        pytest.raises(BlockingIOError, match="another process is"),
    ):
        Recipe().create_trainer().fit(make_images(), out=run, resume=True)
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def flip_a_weight(path):
    weights = torch.load(path)["members"][0]["model"]["5.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, bytes(4) + weights[4:]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged, cut short"),
        (lambda path: path.write_text("hello"), "damaged, cut short"),
        (flip_a_weight, "damaged, cut short"),
        (lambda path: torch.save(ONE, path), "not a dcl_fast checkpoint"),
        (
            lambda path: torch.save(ONE.state_dict(), path),
            "a PyTorch file, but not a dcl_fast checkpoint",
        ),
        (lambda path: torch.save(torch.load(path) | {"format": 99}, path), "has format 99"),
    ],
)
def test_a_bad_checkpoint_is_named(run, spoil, message):
    spoil(run / "checkpoint.pt")
    with pytest.raises(ValueError, match=message):
        Recipe().create_trainer().fit(make_images(), out=run, resume=True)
    assert len(rows(run)) == 2


def test_a_failed_write_keeps_the_last_good_checkpoint(run):
    before, limits = (run / "checkpoint.pt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not write .*checkpoint\.pt .*File too large"):
            Recipe().create_trainer().fit(make_images(), epochs=3, out=run, resume=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (run / "checkpoint.pt").read_bytes() == before
    assert not list(run.glob(".partial*"))


def poison(*members):
    def callback(trainer, record):
        if record["epoch"] == 1:
            for member in members:
                trainer.optimizers[member].param_groups[0]["weight_decay"] = math.inf

    return callback


@devices
@pytest.mark.parametrize("weighting", ["layer", "element", "uniform"])
def test_a_diverged_member_is_reported_and_passes_nothing_on(device, weighting, tmp_path, capsys):
    trainer = Recipe(device=device).create_trainer(
        weighting=weighting, callbacks=[poison(0)], progress=True
    )
    record = trainer.fit(make_images(), make_images(), epochs=3, out=tmp_path)[-1]
    assert record["diverged"] == [0]
    assert flattened(trainer.models[1:])[0].isfinite().all()
    assert math.isfinite(record["ensemble_loss"] + record["distance"])
    assert rows(tmp_path)[-1]["val_accuracy"][0] is None
    assert "diverged and left out: members [0]" in capsys.readouterr().out


def test_if_all_diverge_the_run_fails_and_keeps_its_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="every member reached NaN or Inf in epoch 2"):
        Recipe().create_trainer(callbacks=[poison(0, 1, 2)]).fit(
            make_images(), epochs=3, out=tmp_path, checkpoint_every=1
        )
    content = load_checkpoint(tmp_path / "checkpoint.pt")
    assert content["epoch"] == 1
    assert content["members"][0]["model"]["0.weight"].isfinite().all()


def test_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    history = (
        Recipe()
        .create_trainer()
        .fit(make_images(), make_images(), epochs=2, out=tmp_path, tensorboard=True)
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [e.value for e in events.Scalars("distance")] == pytest.approx(
        [r["distance"] for r in history]
    )
    assert {"val_accuracy", "train_loss", "largest_alpha/0.weight"} <= set(events.Tags()["scalars"])


def test_a_plateau_scheduler_sees_only_validation_losses():
    trainer = Recipe().create_trainer(scheduler=ReduceLROnPlateau)
    history = trainer.fit(make_images(), make_images(), epochs=4, eval_every=2)
    scheduler = trainer.components.optimizers[1].scheduler
    assert (scheduler.last_epoch, scheduler.best) == (
        2,
        min(r["val_loss"][1] for r in history[1::2]),
    )


def test_resuming_a_run_that_lost_its_checkpoint_keeps_its_metrics(run):
    (run / "checkpoint.pt").unlink()
    with pytest.raises(FileNotFoundError, match=r"checkpoint\.pt is missing"):
        Recipe().create_trainer().fit(make_images(), out=run, resume=True)
    assert len(rows(run)) == 2


def test_accuracy_ignores_padding():
    assert compute_accuracy(torch.eye(3), torch.tensor([0, 0, -100])) == 0.5
