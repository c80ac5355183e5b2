"""A trace is used only while the members' own code dispatches the same operators."""

import cProfile
import gc
import itertools
import logging
import os
import random
import sys
import time
import types
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_same_state
from small_jobs import (
    CustomModel,
    assert_matches_sequential,
    create_trainer,
    get_selection_reason,
    make_mlp,
    make_vectors,
)
from torch import nn
from torch.optim import SGD, Adam

import dcl_fast as dcl
from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.execution.tracing.traced_step import TracedStep

STATE = {}
LOGGER = logging.getLogger(__name__)


def reset_state():
    STATE.update(count=0, tensor=torch.zeros(()), shift=0.0, generator=np.random.default_rng(0))
    STATE["array"] = np.zeros(1)


def count_in_global(model, hidden):
    STATE["count"] += 1
    return hidden * (1 + STATE["count"] / 100)


def count_in_tensor(model, hidden):
    return hidden * (1 + STATE["tensor"].add_(1).clone() / 100)


def count_in_array(model, hidden):
    STATE["array"] += 1
    return hidden * (1 + STATE["array"][0] / 100)


def count_in_attribute(model, hidden):
    model.count = getattr(model, "count", 0) + 1
    return hidden * (1 + model.count / 100)


def assign_parameter_data(model, hidden):
    model.last.weight.data = model.last.weight.data.clamp(-0.1, 0.1)
    return hidden


def assign_activation_data(model, hidden):
    hidden.data = hidden.data.sign()
    return hidden


def seed_generator(model, hidden):
    torch.manual_seed(0)
    return hidden + torch.randn(8)


def scale_gradient_by_its_values(model, hidden):
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient / (1 + max(gradient.abs()[0].tolist())))
    return hidden


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (count_in_global, "modifies Python state"),
        (count_in_array, "modifies Python state"),
        (count_in_attribute, "modifies Python state"),
        (lambda m, x: x * STATE["generator"].random(), "modifies Python state"),
        (count_in_tensor, "aten.add_.Tensor on a tensor that is not one of the member's"),
        (assign_parameter_data, "assigns to a tensor's .data"),
        (assign_activation_data, "assigns to a tensor's .data"),
        (seed_generator, "seeds torch's generator"),
        (scale_gradient_by_its_values, "aten.div.Tensor"),
        (lambda m, x: x if x.mean() > 0 else -x, "reads a tensor's values in Python"),
        (lambda m, x: x * max(x[0].tolist()), "with tolist()"),
        (lambda m, x: x * float(x.detach().numpy().std()), "with numpy()"),
        (lambda m, x: x * torch.tensor([x.detach().std()]), "tensor() on a list of tensors"),
        (lambda m, x: x * random.random(), "NumPy's or Python's generator"),
        (lambda m, x: x * np.random.rand(), "NumPy's or Python's generator"),
        (lambda m, x: x + x[x > 0].mean(), "depends on the data"),
        (lambda m, x: x + torch.poisson(torch.ones(8)), "random operator poisson"),
        (lambda m, x: x + torch.histc(x.detach(), 8) / 64, "no batching rule"),
        (lambda m, x: x + m.first.bias.as_strided((8,), (1,), 0), "storage_offset=0"),
        (lambda m, x: (m.adjacency @ x.T).T, "a sparse tensor"),
        (lambda m, x: print(end="") or x, "calls print()"),
        (lambda m, x: LOGGER.warning("step") or x, "writes to a logger"),
        (lambda m, x: x * (time.time() > 0), "calls time.time()"),
    ],
)
def test_untraceable_step_runs_another_way_with_the_reason(function, reason):
    make_model = partial(CustomModel, function, adjacency=lambda: torch.eye(8).to_sparse())
    assert reason in get_selection_reason(
        assert_matches_sequential(make_model, None, reset=reset_state)
    )


def test_code_that_is_not_executed_does_not_prevent_tracing(eager_steps):
    def compute_loss(model, batch):
        if batch[0].ndim != 2:
            import traceback

            print(f"step {trainer.steps} at {time.time()}", file=sys.stderr)
            LOGGER.error("bad batch: %s", traceback.format_stack())
        return F.cross_entropy(model(batch[0]), batch[1])

    trainer = create_trainer(step=compute_loss)
    trainer.fit(make_vectors(), epochs=1)
    assert (trainer.summary["schedule"], eager_steps) == ("vmap", [])


def test_step_that_reads_the_trainer_runs_eagerly():
    def run_fit(schedule):
        def compute_loss(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1]) * min(1, trainer.steps / 8)

        trainer = create_trainer(step=compute_loss, schedule=schedule)
        trainer.fit(make_vectors(), epochs=2)
        return trainer

    actual = run_fit("vmap")
    assert "uses steps of dcl_fast.training.trainer" in get_selection_reason(actual)
    assert_same_state(actual.models, run_fit("sequential").models)


def test_step_that_reads_its_learning_rate_runs_eagerly():
    def make_optimizer(parameters, model):
        model.optimizer = SGD(parameters, 0.1)
        return model.optimizer

    trainer = assert_matches_sequential(
        partial(CustomModel, lambda m, x: x * 10 * m.optimizer.param_groups[0]["lr"]),
        None,
        optimizer=make_optimizer,
        scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.9),
        scheduler_interval="step",
    )
    assert "can read an optimizer" in get_selection_reason(trainer)


@pytest.mark.parametrize("kind", ["list", "iterator", "slots", "class", "print", "file"])
def test_step_with_a_side_effect_is_called_once_for_each_batch(kind, capsys, tmp_path):
    class Counter:
        __slots__ = ("count",)
        class_count = 0

    calls, iterator, counter = [], itertools.count(), Counter()
    counter.count, path = 0, tmp_path / "log.txt"

    def append_to_file():
        with path.open("a") as file:
            file.write("x")

    record_call, count_calls = {
        "list": (lambda: calls.append(1), lambda: len(calls)),
        "iterator": (lambda: next(iterator), lambda: next(iterator)),
        "slots": (lambda: setattr(counter, "count", counter.count + 1), lambda: counter.count),
        "class": (
            lambda: setattr(Counter, "class_count", Counter.class_count + 1),
            lambda: Counter.class_count,
        ),
        "print": (lambda: print("x"), lambda: capsys.readouterr().out.count("x")),
        "file": (append_to_file, lambda: len(path.read_text())),
    }[kind]

    def compute_loss(model, batch):
        record_call()
        return F.cross_entropy(model(batch[0]), batch[1])

    create_trainer(step=compute_loss).fit(make_vectors(), epochs=1)
    assert count_calls() == 3 * 6


def test_step_that_clamps_its_parameters_through_data_trains_every_member():
    def clamp_weight(model, hidden):
        model.last.weight.data.clamp_(-0.1, 0.1)
        return hidden

    trainers = [
        create_trainer(partial(CustomModel, clamp_weight), schedule=schedule)
        for schedule in ("auto", "sequential")
    ]
    for trainer in trainers:
        trainer.fit(make_vectors(), epochs=2)
    assert_same_state(trainers[0].models, trainers[1].models, rtol=1e-4, atol=1e-6)


def test_parameter_outside_the_members_is_trained():
    scale = nn.Parameter(torch.ones(()))
    trainer = assert_matches_sequential(
        expected_schedule="sequential",
        reset=lambda: scale.data.fill_(1),
        loss=lambda output, target: F.cross_entropy(scale * output, target),
        optimizer=lambda parameters: SGD([*parameters, scale], 0.1),
    )
    assert "a parameter outside the members" in get_selection_reason(trainer)
    assert scale != 1


def test_step_that_reads_another_member_runs_sequentially():
    def compute_loss(model, batch):
        return F.mse_loss(model(batch[0]), teacher[0].expand(len(batch[0]), 3))

    trainer = create_trainer(step=compute_loss, schedule="vmap", beta=0)
    teacher = [trainer.models[0][-1].bias]
    trainer.fit(make_vectors(16), epochs=1)
    assert "reads a member other than" in get_selection_reason(trainer)
    assert trainer.summary["schedule"] == "sequential"


def test_members_that_differ_only_through_a_shared_table_are_not_batched():
    scales = {}

    def make_model(member):
        model = CustomModel(lambda m, x: x * scales.get(id(m), 1.0))
        if member == 5:
            scales[id(model)] = 2.0
        return model

    trainers = [create_trainer(make_model, 8, schedule=s) for s in ("vmap", "sequential")]
    for trainer in trainers:
        trainer.fit(make_vectors(), epochs=1)
    assert "varies by member" in get_selection_reason(trainers[0])
    assert_same_state(trainers[0].models, trainers[1].models, rtol=1e-4, atol=1e-6)


def anneal_scales(trainer):
    for model in trainer.models:
        model.scale *= 0.9


def replace_last_layers(trainer):
    for model, optimizer in zip(trainer.models, trainer.optimizers, strict=True):
        model.last.requires_grad_(False)
        model.last = nn.Linear(8, 3)
        optimizer.add_param_group({"params": list(model.last.parameters())})


def halve_through_data(parameter):
    parameter.data = parameter.data / 2


# Each with whether a trace can still stand for all members.
EDITS = {
    "attribute": (anneal_scales, True),
    "one member's attribute": (lambda t: setattr(t.models[1], "scale", 0.5), False),
    "global": (lambda t: STATE.update(shift=t.steps / 10), True),
    "global tensor through data": (lambda t: STATE["tensor"].data.add_(0.1), True),
    "environment": (lambda t: os.environ.update(DCL_TEST_SHIFT=str(t.steps / 10)), True),
    "one member's learning rate": (lambda t: t.optimizers[2].param_groups[0].update(lr=1e-3), True),
    "frozen layers": (lambda t: [m.first.requires_grad_(False) for m in t.models], True),
    "new layers": (replace_last_layers, True),
    "gradient hook": (lambda t: t.models[1].first.bias.register_hook(torch.zeros_like), False),
    "optimizer state": (lambda t: t.optimizers[1].state.clear(), True),
    "weights": (lambda t: t.models[1].load_state_dict(t.models[0].state_dict()), True),
    "storage": (lambda t: halve_through_data(t.models[1].last.bias), True),
    "leftover gradient": (lambda t: t.models[1](torch.ones(2, 6)).sum().backward(), True),
}


def apply_settings(model, hidden):
    shift = STATE["shift"] + float(os.environ["DCL_TEST_SHIFT"])
    return hidden * model.scale + shift + STATE["tensor"]


@pytest.mark.parametrize("hook", ["on_exchange", "on_epoch_end"])
@pytest.mark.parametrize("edit_name", EDITS)
def test_change_by_a_callback_reaches_the_next_step(edit_name, hook, monkeypatch):
    edit, is_traceable = EDITS[edit_name]

    def reset():
        reset_state()
        monkeypatch.setenv("DCL_TEST_SHIFT", "0")

    callback_class = type("Editor", (dcl.Callback,), {hook: lambda _, trainer, *__: edit(trainer)})
    assert_matches_sequential(
        partial(CustomModel, apply_settings, scale=lambda: 1.0),
        "vmap" if is_traceable else None,
        reset=reset,
        callbacks=[callback_class()],
        optimizer=partial(Adam, lr=0.01),
    )


class DictSettings(dict):
    pass


@pytest.mark.parametrize(
    "make_settings", [DictSettings, lambda: type("Settings", (), {}), lambda: types.ModuleType("a")]
)
def test_attribute_that_a_callback_adds_reaches_the_loss(make_settings):
    holder = []
    assert_matches_sequential(
        reset=lambda: holder.insert(0, make_settings()),
        loss=lambda output, target: F.cross_entropy(
            output * getattr(holder[0], "scale", 1), target
        ),
        callbacks=[lambda *_: setattr(holder[0], "scale", 3.0)],
    )


def test_changes_between_fits_apply_and_endless_changes_end_tracing():
    class Annealer(dcl.Callback):
        def on_exchange(self, trainer):
            anneal_scales(trainer)

    make_model = partial(CustomModel, lambda m, x: x * m.scale, scale=lambda: 1.0)
    trainers = [create_trainer(make_model, schedule=s, every=1) for s in ("auto", "sequential")]
    for trainer in trainers:
        trainer.fit(make_vectors(), epochs=1)
        anneal_scales(trainer)
        trainer.fit(make_vectors(), epochs=1)
        trainer.callbacks.append(Annealer())
        trainer.fit(make_vectors(), epochs=2)
    assert_same_state(trainers[0].models, trainers[1].models, rtol=1e-4, atol=1e-6)
    assert "keeps changing (aten.mul.Tensor" in get_selection_reason(trainers[0])


def test_stale_trace_raises_and_keeps_the_last_checkpoint(tmp_path, monkeypatch):
    def compute_beta(steps):  # not a callback, and the environment is in no snapshot
        if steps >= 8:
            os.environ["DCL_TEST_SHIFT"] = "2.5"
        return 0.1

    reset_state()
    monkeypatch.setenv("DCL_TEST_SHIFT", "0")
    make_model = partial(CustomModel, apply_settings, scale=lambda: 1.0)
    trainer = create_trainer(make_model, beta=compute_beta)
    with pytest.raises(RuntimeError, match=r"aten\.add\.Tensor.*0\.0.* became .*2\.5.*outdated"):
        trainer.fit(make_vectors(48), epochs=3, out=tmp_path, checkpoint_every=1)
    assert load_checkpoint(tmp_path / "checkpoint.pt")["epoch"] == 1


def test_callback_that_keeps_views_of_the_parameters_sees_them_train():
    class Observer(dcl.Callback):
        state = None

        def on_fit_start(self, trainer):
            self.state = self.state or trainer.models[1].state_dict()

        def on_epoch_end(self, trainer, record):
            anneal_scales(trainer)  # the next executor would allocate new stacks

    make_model = partial(CustomModel, lambda m, x: x * m.scale, scale=lambda: 1.0)
    trainer = create_trainer(make_model, callbacks=[observer := Observer()])
    trainer.fit(make_vectors(), epochs=3)
    assert "holds a view of a parameter" in get_selection_reason(trainer)
    torch.testing.assert_close(observer.state, trainer.models[1].state_dict(), rtol=0, atol=0)


def test_fit_without_user_code_is_verified_a_fixed_number_of_times(monkeypatch):
    verified_members, find_difference = [], TracedStep.find_difference

    def record_member(self, member, *arguments):
        verified_members.append(member.model)
        return find_difference(self, member, *arguments)

    monkeypatch.setattr(TracedStep, "find_difference", record_member)
    trainer = create_trainer(make_mlp, 64, callbacks=[dcl.KeepBest("train_loss")])
    trainer.fit(make_vectors(400), epochs=1)
    assert trainer.summary["schedule"] == "vmap"
    assert [trainer.models.index(model) for model in verified_members] == [0, 1, 2, 3, 4]


def test_garbage_collector_callback_is_not_a_side_effect_of_the_step():
    def read_clock(phase, statistics):
        time.time()

    thresholds = gc.get_threshold()
    gc.callbacks.append(read_clock)
    gc.set_threshold(10)
    try:
        (trainer := create_trainer()).fit(make_vectors(8), epochs=1)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(read_clock)
    assert (trainer.summary["schedule"], gc.isenabled()) == ("vmap", True)


def test_fit_can_be_profiled():
    def mark_end_of_fit():
        pass

    with cProfile.Profile() as profiler:
        (trainer := create_trainer()).fit(make_vectors(16), epochs=1)
        mark_end_of_fit()
    assert trainer.summary["schedule"] == "vmap"
    assert mark_end_of_fit.__code__ in [entry.code for entry in profiler.getstats()]
