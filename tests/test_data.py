"""DataLoaders, streams, step counts, and checkpoints inside an epoch."""

import json
import random
import shutil
from collections import defaultdict
from itertools import count, islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from plain_loop import Recipe, assert_same_state, get_epoch_keys, make_images
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import dcl_fast as dcl
from dcl_fast.checkpoint import manager
from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.data.order import RandpermOrder, ShuffledOrder
from dcl_fast.data.tensor_data import INDEX_BITS, INDEX_MASK

CPU = torch.device("cpu")


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 65, 127, 1000, 4097])
def test_an_order_has_every_sample_once(size):
    for member in range(3):
        assert sorted((get_epoch_keys(size, 0, member, 1) & INDEX_MASK).tolist()) == list(
            range(size)
        )


@pytest.mark.parametrize("size", [10, 127, 129, 1000])
def test_orders_are_as_random_as_shuffles(size):
    """Chi-squared over its degrees of freedom: where a sample goes, and the gap to the next."""
    members, order = 4000, ShuffledOrder(size, size, 0)
    order.set_epoch(0)
    keys = order.get_keys(range(members), range(1), CPU)
    x = keys & INDEX_MASK
    for values, cells in (
        (x[:, 0], size),
        (x[:, -1], size),
        ((x[:, 1] - x[:, 0]) % size - 1, size - 1),
    ):
        counts = values.bincount(minlength=cells).double()
        excess = ((counts - members / cells).square().sum() / (members / cells)) / (cells - 1) - 1
        assert excess < 4 * (2 / (cells - 1)) ** 0.5
    assert (keys >> INDEX_BITS & 1).double().mean() == pytest.approx(0.5, abs=0.01)


def test_an_order_is_made_a_round_at_a_time():
    order = ShuffledOrder(4_000_000_000, 32, 0)
    order.set_epoch(0)
    keys = order.get_keys(range(1024), range(10**8, 10**8 + 10), CPU)
    assert keys.untyped_storage().nbytes() == 1024 * 320 * 8
    assert torch.equal(keys[7, 32:64], order.get_keys([7], range(10**8 + 1, 10**8 + 2), CPU)[0])
    assert (keys & INDEX_MASK).double().mean() == pytest.approx(2e9, rel=0.01)


class Numbers(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.tensor(index), torch.tensor(0)


class Counting(IterableDataset):
    def __init__(self, length=None):
        self.length = length

    def __iter__(self):
        return ((torch.tensor(i), torch.tensor(0)) for i in islice(count(), self.length))


class Spy:
    """A Trainer that notes each member's batches."""

    def __init__(self, members=3, **options):
        self.seen = defaultdict(list)

        def step(model, batch):
            self.seen[self.trainer.models.index(model)].append(batch[0].tolist())
            return model.weight.sum()

        options = {"batch_size": 4, "beta": 0.1, "progress": False} | options
        self.trainer = dcl.Trainer(lambda: nn.Linear(1, 1), members, step=step, **options)

    def fit(self, data, **options):
        self.seen.clear()
        self.trainer.fit(data, **options)
        return list(self.seen.values())


def flat(batches):
    return [index for batch in batches for index in batch]


NUMBERS = [Numbers(), TensorDataset(torch.arange(22), torch.zeros(22))]


@pytest.mark.parametrize("data", NUMBERS)
@pytest.mark.parametrize(
    ("options", "wanted", "sizes"),
    [
        ({"batch_size": 5, "shuffle": True}, range(22), [5, 5, 5, 5, 2]),
        ({"batch_size": 5}, range(22), [5, 5, 5, 5, 2]),
        ({"batch_size": 7, "drop_last": True}, range(21), [7, 7, 7]),
        (
            {"batch_size": 3, "sampler": SubsetRandomSampler(range(4, 14))},
            range(4, 14),
            [3, 3, 3, 1],
        ),
        ({"batch_sampler": [[0, 1], [2, 3, 4], [5, 6]]}, range(7), None),
    ],
)
def test_every_member_gets_a_loaders_whole_pass_and_its_own_batches(data, options, wanted, sizes):
    seen = Spy().fit(DataLoader(data, **options), epochs=1)
    for batches in seen:
        assert sorted(flat(batches)) == list(wanted)
        assert not sizes or list(map(len, batches)) == sizes
    for step in list(zip(*seen, strict=True))[:2]:
        assert len(set(map(tuple, step))) == 3


@pytest.mark.parametrize("data", NUMBERS)
def test_a_weighted_sampler_and_set_epoch_are_obeyed(data):
    class Weighted(WeightedRandomSampler):
        def set_epoch(self, epoch):
            self.weights = torch.eye(22)[epoch] + 9 * torch.eye(22)[21]

    seen = Spy().fit(DataLoader(data, 100, sampler=Weighted([1] * 22, 400)), epochs=2)
    for batches in seen:
        assert (set(flat(batches[:4])), set(flat(batches[4:]))) == ({0, 21}, {1, 21})
        assert flat(batches).count(21) / 800 == pytest.approx(0.9, abs=0.05)
    assert sorted(seen[0]) != sorted(seen[1])


def test_a_sampler_of_whole_batches():
    sampler = BatchSampler(SequentialSampler(range(8)), 4, False)
    seen = Spy(2).fit(DataLoader(NUMBERS[1], None, sampler=sampler), epochs=1)
    assert seen == [[[0, 1, 2, 3], [4, 5, 6, 7]], [[4, 5, 6, 7], [0, 1, 2, 3]]]


class Opened(Numbers):
    def __getitem__(self, index):
        return torch.tensor(self.offset + index), torch.tensor(0)


def open_in_worker(worker):
    get_worker_info().dataset.offset = 100


def negated(samples):
    x, y = default_collate(samples)
    return -x, y


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaders_workers_and_collation_are_obeyed(persistent):
    options = {"worker_init_fn": open_in_worker, "persistent_workers": persistent}
    loader = DataLoader(Opened(), 8, True, num_workers=1, collate_fn=negated, **options)
    for batches in Spy().fit(loader, epochs=2):
        assert sorted(flat(batches)) == sorted(2 * list(range(-121, -99)))
        assert batches[:3] != batches[3:]


def test_a_stream_is_dealt_out_and_a_second_fit_goes_on_with_it():
    spy, stream = Spy(batch_size=1), Counting()
    assert spy.fit(stream, steps=2) == [[[0], [3]], [[1], [4]], [[2], [5]]]
    assert spy.fit(stream, steps=1) == [[[6]], [[7]], [[8]]]
    assert Spy(2, shared_batches=True).fit(DataLoader(stream, 2), steps=1) == [[[0, 1]]] * 2


def test_a_stream_that_ends_loses_no_sample_and_starts_again():
    spy = Spy(batch_size=2)
    assert spy.fit(Counting(7), epochs=2) == [[[0, 1], [6]] * 2, [[2, 3]] * 2, [[4, 5]] * 2]
    assert [(r["epoch"], r["steps"]) for r in spy.trainer.history] == [(1, 2), (2, 4)]


def test_a_stream_that_runs_dry_ends_the_fit_with_a_checkpoint(tmp_path):
    class Once(IterableDataset):
        samples = iter(Counting(24))

        def __iter__(self):
            return self.samples

    with pytest.warns(UserWarning, match="ran dry after 2 steps"):
        Spy().fit(Once(), steps=9, out=tmp_path)
    assert load_checkpoint(tmp_path / "checkpoint.pt")["communicator"]["steps"] == 2


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [(None, {}, "has no length"), (0, {"steps": 1}, "no batches"), (5, {"steps": 1}, "too few")],
)
def test_a_stream_that_cannot_serve_is_refused(length, options, message):
    with pytest.raises(ValueError, match=message):
        Spy().fit(Counting(length), **options)


class Noisy(Dataset):
    x, y = make_images().tensors

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + torch.randn(()) + random.random(), self.y[index]


class Drawn(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (Noisy()[random.randrange(44)] for _ in range(self.length))


def test_a_stream_is_coupled_tightly_until_it_repeats():
    history = Recipe().create_trainer(every=None, shared_init=None).fit(Drawn(96), steps=8)
    assert [(r["steps"], r["every"], r["extrapolate"]) for r in history] == [
        (4, 1, True),
        (8, 10, False),
    ]


SOURCES = {
    "tensors": make_images,
    "data set": Noisy,
    "shuffled": lambda: DataLoader(Noisy(), 8, True, generator=torch.Generator().manual_seed(1)),
    "sampled": lambda: DataLoader(
        make_images(), 8, sampler=WeightedRandomSampler(range(44), 44, generator=torch.Generator())
    ),
    "stream": lambda: Drawn(10**9),
    "short stream": lambda: Drawn(130),
    "workers": lambda: DataLoader(Drawn(130), 8, num_workers=1),
}


@pytest.mark.parametrize(
    ("source", "schedule", "accumulate"),
    [
        *((source, "sequential", 1) for source in SOURCES),
        ("data set", "sequential", 4),
        ("short stream", "vmap", 2),
    ],
)
def test_a_checkpoint_inside_an_epoch_resumes_exactly(source, schedule, accumulate, tmp_path):
    class Crash(dcl.Callback):
        def on_exchange(self, trainer):
            if trainer.steps == 12:
                raise KeyboardInterrupt

    def fit(out, *callbacks):
        options = {"schedule": schedule, "accumulate": accumulate, "optimizer": torch.optim.Adam}
        trainer = Recipe(dropout=0.2).create_trainer(callbacks=callbacks, **options)
        every = {"log_every": 5, "checkpoint_every": 9}
        trainer.fit(SOURCES[source](), make_images(16), steps=16, out=out, resume=True, **every)
        return trainer

    whole = fit(tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", Crash())
    assert load_checkpoint(tmp_path / "broken/checkpoint.pt")["communicator"]["steps"] == 9
    resumed = fit(tmp_path / "broken")
    assert_same_state(resumed.models, whole.models)
    for name in ("steps", "epoch", "lr", "train_loss", "val_loss"):
        assert [r[name] for r in resumed.history] == [r[name] for r in whole.history]


def test_a_resume_to_the_very_step_of_a_checkpoint_makes_its_record(tmp_path):
    def crash(trainer, record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Recipe().create_trainer(callbacks=[crash]).fit(
            make_images(), steps=9, out=tmp_path, checkpoint_every=5
        )
    resumed = (
        Recipe()
        .create_trainer()
        .fit(make_images(), make_images(), steps=5, out=tmp_path, resume=True)
    )
    whole = Recipe().create_trainer().fit(make_images(), make_images(), steps=5)
    assert [(r["train_loss"], r["val_loss"]) for r in resumed] == [
        (whole[0]["train_loss"], whole[0]["val_loss"])
    ]


def test_a_resume_past_the_end_of_a_shorter_sampler_is_refused(tmp_path):
    Recipe().create_trainer().fit(DataLoader(make_images(), 8), steps=4, out=tmp_path)
    shorter = DataLoader(make_images(), 8, sampler=range(16))
    with pytest.raises(ValueError, match="at step 4 of an epoch that now has 2"):
        Recipe().create_trainer().fit(shorter, steps=9, out=tmp_path, resume=True)


def test_a_long_epoch_is_checkpointed_by_the_clock(tmp_path, monkeypatch):
    now, saved = [0.0], []

    class Slow(dcl.Callback):
        def on_exchange(self, trainer):
            now[0] += 25

    monkeypatch.setattr(manager, "monotonic", lambda: now[0])
    monkeypatch.setattr(
        manager, "save_checkpoint", lambda c, _: saved.append(c["position"]["step"])
    )
    Recipe(every=1).create_trainer(callbacks=[Slow()]).fit(make_images(64), epochs=1, out=tmp_path)
    assert saved == [3, 6, 0]


def test_the_check_for_memorising_survives_a_checkpoint_in_its_midst(tmp_path):
    class Stop(dcl.Callback):
        def on_exchange(self, trainer):
            if trainer.steps == 70:
                trainer.stop()

    def fit(**options):
        trainer = Recipe(members=2, batch_size=2).create_trainer(
            every=None, shared_init=None, callbacks=options.pop("callbacks", ())
        )
        trainer.fit(DataLoader(list(make_images(240)), 2, True), steps=121, **options)
        return trainer

    assert fit(out=tmp_path, callbacks=[Stop()]).steps == 70
    resumed, whole = fit(out=tmp_path, resume=True), fit()
    assert_same_state(resumed.models, whole.models)
    assert 0 <= resumed.components.coupling.state_dict()["generalization_gap"] < 9


def test_records_and_evaluations_by_steps(tmp_path, capsys):
    trainer = Recipe().create_trainer(progress=True)
    history = trainer.fit(
        make_images(), make_images(), steps=11, log_every=3, eval_every=6, out=tmp_path
    )
    rows = [(r["steps"], r["epoch"], "val_loss" in r) for r in history]
    assert rows == [(3, 1, False), (6, 1, True), (9, 2, False), (11, 2, True)]
    assert "step 9/11 | training: " in capsys.readouterr().out
    assert (trainer.summary["steps"], trainer.steps, trainer.epoch) == (11, 11, 1)


def test_steps_and_epochs_train_alike_and_a_scheduler_follows_the_unit():
    by_steps, by_epochs = (
        Recipe().create_trainer(scheduler_interval=None),
        Recipe().create_trainer(),
    )
    by_steps.fit(make_images(), steps=4)
    assert [r["steps"] for r in by_steps.fit(make_images(), steps=8)] == [4, 6, 12]
    by_epochs.fit(make_images(), epochs=2)
    assert_same_state(by_steps.models, by_epochs.models)


@pytest.mark.parametrize("schedule", ["sequential", "vmap"])
def test_accumulating_equals_a_larger_batch(schedule):
    def fit(**options):
        make = lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 3))  # noqa: E731
        common = {"every": 2, "clip_grad_norm": 0.5, "precision": "float32", "progress": False}
        (trainer := dcl.Trainer(make, 2, schedule=schedule, **common | options)).fit(
            make_images(), epochs=2
        )
        return trainer

    small, large = fit(batch_size=8, accumulate=4), fit(batch_size=32)
    assert small.steps == 4
    assert_same_state(small.models, large.models, rtol=1e-4, atol=1e-6)
    assert small.history[-1]["train_loss"] == pytest.approx(large.history[-1]["train_loss"])


def test_stop_ends_the_fit_within_a_round_that_has_no_exchange():
    def step(model, batch):
        if trainer.steps:  # the first step is a round of its own
            trainer.stop()
        return F.cross_entropy(model(batch[0]), batch[1])

    trainer = Recipe(members=1, every=10**6, batch_size=2).create_trainer(step=step)
    record = trainer.fit(make_images(2000), make_images(4), epochs=9)[-1]
    assert (record["steps"], len(record["val_loss"])) == (1 + 256, 1)


def test_a_callbacks_state_is_in_the_checkpoint(tmp_path):
    class Best(dcl.Callback):
        def __init__(self):
            self.state = {"losses": torch.zeros(0)}

        def on_epoch_end(self, trainer, record):
            self.state["losses"] = F.pad(
                self.state["losses"], (0, 1), value=record["train_loss"][0]
            )

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    Recipe().create_trainer(callbacks=[Best()]).fit(make_images(), epochs=2, out=tmp_path)
    trainer = Recipe().create_trainer(callbacks=[lambda *_: None, best := Best()])
    history = trainer.fit(make_images(), epochs=3, out=tmp_path, resume=True)
    assert best.state["losses"].tolist() == pytest.approx([r["train_loss"][0] for r in history])


def test_a_second_fit_goes_on_in_its_folder_unless_another_has_written_there(tmp_path):
    trainer = Recipe().create_trainer()
    for _ in range(2):
        trainer.fit(make_images(), epochs=1, out=tmp_path)
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["epoch"] for row in rows] == [1, 2]
    Recipe().create_trainer().fit(make_images(), epochs=3, out=tmp_path, resume=True)
    with pytest.raises(FileExistsError, match="already holds a run"):
        trainer.fit(make_images(), epochs=1, out=tmp_path)


def test_a_run_of_format_1_keeps_its_sample_order(tmp_path):
    from dcl_fast.cli.main import main

    order = RandpermOrder(10, 10, 0)
    order.set_epoch(1)
    assert (order.get_keys([1], range(1), CPU)[0] & INDEX_MASK).tolist() == [
        0,
        1,
        4,
        3,
        6,
        7,
        5,
        2,
        8,
        9,
    ]
    run = shutil.copytree(Path(__file__).parent / "stored/run-format-1", tmp_path / "run")
    for epochs in ("2", "3"):
        assert not main(["train", "--resume", str(run), "--epochs", epochs, "--device", "cpu"])
    # With the order of 0.1.0. Another moves these in the second or third digit.
    losses = load_checkpoint(run / "checkpoint.pt")["record"]["train_loss"]
    assert losses == pytest.approx([0.541585, 0.551204], rel=1e-3)
