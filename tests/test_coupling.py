"""How the Trainer starts and couples its members, and that its defaults pay."""

import json
from dataclasses import replace
from functools import partial

import pytest
import study
import study_tasks
import torch
from cases import flattened
from plain_loop import Recipe, assert_same_state, make_images
from torch import nn
from torch.utils.data import TensorDataset

import dcl_fast as dcl
from dcl_fast.checkpoint.files import load_checkpoint, save_checkpoint

LOOSE, TIGHT, OPENING = (0.1, 10, False), (1, 2, True), (1, 1, True)
QUICK = {"seeds": 0, "independent": 4, "skip": ["ema", "batch", "longer"]}


def points(count, learnable=True, seed=0):
    """Quadrants in the first two inputs, or labels that can only be memorised."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 2 if learnable else 30, generator=generator)
    noise = torch.randint(2, (count,), generator=generator)
    return TensorDataset(x, (x.prod(1) > 0).long() if learnable else noise)


def trainer(inputs=2, members=3, **options):
    def make_model():
        return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 2))

    defaults = {"batch_size": 16, "device": "cpu", "precision": "float32", "progress": False}
    defaults["schedule"] = "sequential"
    return dcl.Trainer(options.pop("make_model", make_model), members, **defaults | options)


def blends(history):
    return [(record["beta"], record["every"], record["extrapolate"]) for record in history]


def test_one_pass_is_tight_from_the_first_step_and_says_so(capsys):
    automatic, told = trainer(progress=True), trainer(extrapolate=True, every=1)
    assert blends(automatic.fit(points(2400), epochs=1)) == [OPENING]
    told.fit(points(2400), epochs=1)
    assert_same_state(automatic.models, told.models)
    assert capsys.readouterr().out.splitlines()[1] == (
        "Members start together and couple tightly (beta 1, every 1, extrapolated), "
        "for a single epoch"
    )


def test_members_that_memorise_are_loosened_and_the_switch_is_said_once(capsys):
    history = trainer(30, progress=True).fit(points(800, learnable=False), epochs=20)
    assert blends(history) == [OPENING] + [LOOSE] * 19
    assert capsys.readouterr().out.count("Members now couple loosely") == 1


def test_a_long_first_pass_is_checked_early():
    data = points(2000, learnable=False)
    assert blends(trainer(30).fit(data, epochs=24))[0] == LOOSE


def test_members_that_generalise_stay_tight():
    assert blends(trainer().fit(points(2400), epochs=4)) == [TIGHT] * 4


def test_a_very_long_run_is_loose_after_its_first_pass():
    assert blends(trainer().fit(points(64), epochs=25)) == [OPENING] + [LOOSE] * 24


def test_held_out_data_decides_nothing():
    runs = [trainer() for _ in range(3)]
    for each, val in zip(runs, (None, points(64), points(64, seed=1)), strict=True):
        each.fit(points(960), val, epochs=3)
    assert_same_state(runs[1].models, runs[0].models)
    assert_same_state(runs[2].models, runs[0].models)


def test_a_model_that_cannot_be_evaluated_trains_loosely():
    class TrainsOnly(nn.Linear):
        def forward(self, x):
            assert self.training
            return super().forward(x)

    calls = []

    def step(model, batch):
        calls.append(1)
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    for options in ({"make_model": partial(TrainsOnly, 2, 2)}, {"step": step}):
        each = trainer(**options)
        assert blends(each.fit(points(960), epochs=2)) == [OPENING, LOOSE]
        assert "cannot be measured" in each.summary["coupling"]
    assert len(calls) == 3 * 120


@pytest.mark.parametrize(
    ("options", "blend", "together"),
    [
        ({"beta": 0.3}, (0.3, 10, False), True),
        ({"every": 4}, (0.1, 4, False), True),
        ({"beta": 1, "every": 2}, (1, 2, False), True),
        ({"extrapolate": True, "every": 3}, (1, 3, True), True),
        ({"extrapolate": False}, LOOSE, True),
        ({"beta": 0}, (0, 10, False), False),
        ({"beta": [0, 0, 0]}, ([0, 0, 0], 10, False), False),
        ({"beta": lambda member: member / 4}, ([0, 0.25, 0.5], 10, False), True),
        ({"beta": lambda steps: min(1, steps // 2)}, (1, 10, False), True),
        ({"weighting": "element"}, LOOSE, True),
        ({"shared_init": False}, LOOSE, False),
        ({"shared_batches": True}, LOOSE, False),
        ({"shared_batches": True, "extrapolate": True}, TIGHT, True),
    ],
)
def test_what_is_given_is_what_runs(options, blend, together):
    each = trainer(**options)
    assert (each.communicator.distance == 0) == together
    assert blends(each.fit(points(320), epochs=2)) == [blend] * 2


def test_beta_zero_equals_training_alone():
    three, one = trainer(beta=0), trainer(members=1)
    three.fit(points(320), epochs=2)
    one.fit(points(320), epochs=2)
    assert_same_state(three.models[:1], one.models)


def own_weights(member):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.weight, 1 + member / 100)
    return model


@pytest.mark.parametrize(
    "when", ["make_model", "before", "through data", "between", "epoch", "exchange"]
)
def test_members_given_their_own_weights_keep_them_and_do_not_meet_at_once(when):
    distances = []

    def give(each):
        for member, model in enumerate(each.models):
            if when == "through data":
                model.weight.data = own_weights(member).weight.data
            else:
                model.load_state_dict(own_weights(member).state_dict())
        distances.append(each.communicator.distance)

    class Giver(dcl.Callback):
        def on_exchange(self, each):
            if distances:
                distances.append(each.communicator.distance)
            elif when == "exchange":
                give(each)

        def on_epoch_end(self, each, record):
            if when == "epoch" and not distances:
                give(each)

    make_model = own_weights if when == "make_model" else partial(nn.Linear, 2, 2)
    frozen = partial(torch.optim.SGD, lr=0)
    each = trainer(make_model=make_model, optimizer=frozen, callbacks=[Giver()])
    if when == "between":
        each.fit(points(320), epochs=1)
    if when == "make_model":
        distances.append(each.communicator.distance)
    elif when in ("before", "through data", "between"):
        give(each)
    assert blends(each.fit(points(1600), epochs=2))[-1] == LOOSE
    assert distances[1] == pytest.approx(0.9 * distances[0], rel=0.02)


@pytest.mark.parametrize("hook", ["on_exchange", "on_epoch_end"])
def test_a_callbacks_small_edit_is_not_stretched(hook):
    def run(forgets):
        def edit(self, each, *_):
            for model in each.models:
                (model[0].weight.data if forgets else model[0].weight.detach()).mul_(0.999)
            if forgets:  # torch does not count writes through .data, so this is by hand
                each.communicator.forget()

        each = trainer(extrapolate=True, callbacks=[type("Edit", (dcl.Callback,), {hook: edit})()])
        each.fit(points(160), epochs=2)
        return each.models

    assert_same_state(run(forgets=False), run(forgets=True))


@pytest.mark.parametrize("options", [{}, {"beta": 0.2}, {"beta": lambda steps: 0.2}])
def test_a_beta_that_a_callback_sets_stays_even_over_a_resume(options, tmp_path):
    def set_once(each, record):
        if record["epoch"] == 1:
            each.communicator.beta = 0.5

    unbroken = trainer(callbacks=[set_once], **options)
    assert blends(unbroken.fit(points(320), epochs=3))[1:] == [(0.5, 10, False)] * 2
    for epochs in (1, 2, 3):
        resumed = trainer(callbacks=[set_once], **options)
        resumed.fit(points(320), epochs=epochs, out=tmp_path, resume=True)
    assert_same_state(resumed.models, unbroken.models)


def test_a_bad_setting_leaves_the_choice_automatic():
    each = trainer()
    with pytest.raises(ValueError, match="beta must be from 0 to 1"):
        each.communicator.beta = 2
    with pytest.raises(ValueError, match="beta has 2 values, but there are 3 members"):
        each.communicator.beta = [0.1, 0.2]
    assert blends(each.fit(points(64), epochs=1)) == [OPENING]


@pytest.mark.parametrize("learnable", [True, False])
@pytest.mark.parametrize("stop", [1, 2, 3])
def test_the_choice_and_its_switch_survive_a_resume(learnable, stop, tmp_path):
    batched = partial(trainer, schedule="vmap")

    def crash(each, record):
        if record["epoch"] > stop:
            raise KeyboardInterrupt

    # An odd number of steps, so that checkpoints fall between two tight exchanges.
    data, inputs, epochs = points(816, learnable), 2 if learnable else 30, 4 if learnable else 20
    options = {"epochs": epochs, "out": tmp_path, "checkpoint_every": 1, "resume": True}
    unbroken, resumed = batched(inputs), batched(inputs)
    assert blends(unbroken.fit(data, epochs=epochs))[-1] == (TIGHT if learnable else LOOSE)
    with pytest.raises(KeyboardInterrupt):
        batched(inputs, callbacks=[crash]).fit(data, **options)
    resumed.fit(data, **options)
    assert_same_state(resumed.models, unbroken.models)
    assert (
        json.loads((tmp_path / "summary.json").read_text())["coupling"]
        == unbroken.summary["coupling"]
    )
    with pytest.raises(ValueError, match=r"beta was 'automatic' and is now 0\.1"):
        trainer(inputs, beta=0.1).fit(data, **options)


def test_a_checkpoint_of_format_1_resumes_with_its_own_blend(tmp_path):
    def old():
        each = trainer(beta=0.1, shared_init=False)
        each.components.progress.sample_order = "randperm"
        return each

    unbroken = old()
    unbroken.fit(points(320), epochs=3)
    old().fit(points(320), epochs=1, out=tmp_path)
    content = load_checkpoint(tmp_path / "checkpoint.pt")
    keys = "kind", "epoch", "communicator", "settings", "metadata", "record"
    members = [{k: m[k] for k in ("model", "optimizer", "scheduler")} for m in content["members"]]
    del content["settings"]["extrapolate"]
    format_1 = {key: content[key] for key in keys} | {"format": 1, "members": members}
    save_checkpoint(format_1, tmp_path / "checkpoint.pt")
    with pytest.raises(ValueError, match="extrapolate was False and is now True"):
        trainer(extrapolate=True).fit(points(320), epochs=2, out=tmp_path, resume=True)
    trainer().fit(points(320), epochs=2, out=tmp_path, resume=True)
    resumed = old()
    resumed.fit(points(320), epochs=3, out=tmp_path, resume=True)
    assert_same_state(resumed.models, unbroken.models)


def test_tight_coupling_equals_a_plain_loop():
    recipe = Recipe(dropout=0.2, every=2)
    each = recipe.create_trainer(extrapolate=True, schedule="sequential")
    each.fit(make_images(), epochs=3)
    assert_same_state(
        each.models, recipe.run_plain_loop(make_images(), 3, beta=1, extrapolate=True)
    )
    assert len(flattened(each.models)[0].unique(dim=0)) == 1


@pytest.fixture(scope="module")
def shipped():
    return study_tasks.shipped({})


def test_each_task_of_the_study_has_a_rate():
    for task in study_tasks.TASKS.values():
        assert task.optimizer([nn.Parameter(torch.ones(1))], task.lr).defaults["lr"] > 0


def test_in_one_pass_more_members_give_a_better_network(shipped):
    task = replace(
        study_tasks.TASKS["fashion-mlp-1"],
        model=partial(study_tasks.mlp, 784, 10, 32),
        by_loss=True,
    )
    report = study.compare(task, *shipped, members=[2, 4, 8], **QUICK, coupling="auto")
    loss = {(row.kind, row.work): row.score for row in report.rows}
    assert loss["ensemble", 4] > loss["dcl", 4]
    assert loss["dcl", 2] > loss["dcl", 8]


def test_short_of_data_the_default_is_level_with_independent_training_and_tight_is_not():
    task = replace(study_tasks.TASKS["regression-10"], epochs=20)
    data = study_tasks.friedman({}, 1500)
    report = study.compare(task, *data, members=4, **QUICK, coupling=["auto", "tight"])
    alone, default, tight, _ = (row.score for row in report.rows)
    assert default < 1.01 * alone < tight
