"""Every schedule trains as the plain loop does, and `auto` selects only what keeps that true."""

import itertools
import random
import threading

import pytest
import torch
from cases import needs_gpu, on_gpu
from plain_loop import Recipe, assert_same_state, make_images
from torch import nn
from torch.utils.data import TensorDataset

import dcl_fast as dcl
from dcl_fast.execution.tracing import graph
from dcl_fast.training.loop import TrainingLoop

EAGER_SCHEDULES = [
    ("cpu", "sequential"),
    ("cpu", "threads"),
    on_gpu("cuda", "sequential"),
    on_gpu("cuda", "streams"),
]
TRACED_SCHEDULES = [
    ("cpu", "traced"),
    ("cpu", "vmap"),
    on_gpu("cuda", "vmap"),
    on_gpu("cuda", "graphs"),
]


@pytest.mark.parametrize(("device", "schedule"), EAGER_SCHEDULES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_eager_schedule_equals_the_plain_loop_bit_for_bit(device, schedule, precision, threads):
    threads(1)
    recipe = Recipe(members=5, dropout=0.0 if schedule == "threads" else 0.3, device=device)
    trainer = recipe.create_trainer(schedule=schedule, lanes=2, precision=precision)
    trainer.fit(make_images(), make_images(20, seed=2), epochs=3)
    assert trainer.summary["schedule"] == schedule
    expected = recipe.run_plain_loop(make_images(), 3, precision == "bfloat16")
    assert_same_state(trainer.models, expected)


@pytest.mark.parametrize(("device", "schedule"), TRACED_SCHEDULES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_traced_schedule_equals_the_plain_loop_to_rounding(
    device, schedule, channels_last, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    recipe = Recipe(device=device)
    trainer = recipe.create_trainer(schedule=schedule, channels_last=channels_last)
    actual = trainer.fit(make_images(), make_images(20), epochs=2)[-1]
    expected = recipe.create_trainer(schedule="sequential").fit(make_images(), make_images(20), 2)
    assert trainer.summary["schedule"] == schedule
    assert_same_state(trainer.models, recipe.run_plain_loop(make_images(), 2), rtol=1e-4, atol=1e-5)
    for name in ("train_loss", "train_accuracy", "val_loss", "val_accuracy", "ensemble_loss"):
        assert actual[name] == pytest.approx(expected[-1][name], rel=1e-4)


@pytest.mark.parametrize("inplace", [False, True])
def test_moving_relu_after_pooling_changes_no_bit(inplace, threads, monkeypatch):
    threads(1)
    recipe, relu_widths, move_relu = Recipe(), [], graph._move_relu_after_pooling
    recipe.make_model = lambda: nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.ReLU(inplace), nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(16, 3)
    )

    def record_widths(module):
        move_relu(module)
        nodes = (node for node in module.graph.nodes if "relu" in node.name)
        relu_widths.extend(node.args[0].meta["val"].shape[-1] for node in nodes)

    monkeypatch.setattr(graph, "_move_relu_after_pooling", record_widths)
    (trainer := recipe.create_trainer()).fit(make_images(40), epochs=2)
    assert (trainer.summary["schedule"], relu_widths) == ("traced", [2])
    assert_same_state(trainer.models, recipe.run_plain_loop(make_images(40), 2))


def test_channels_last_changes_only_rounding():
    recipe, is_contiguous = Recipe(members=4), set()
    expected, make_model = recipe.run_plain_loop(make_images(40), 1), recipe.make_model

    def make_observed_model():
        model = make_model()
        model[0].register_forward_hook(lambda _, __, out: is_contiguous.add(out.is_contiguous()))
        return model

    recipe.make_model = make_observed_model
    (trainer := recipe.create_trainer(channels_last=None)).fit(make_images(40), epochs=1)
    assert_same_state(trainer.models, expected, rtol=1e-4, atol=1e-5)
    assert is_contiguous == {False}


def test_eager_schedule_compiles_once_for_all_members():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    recipe = Recipe(members=4)
    trainer = recipe.create_trainer(compile=True, schedule="threads")
    trainer.fit(make_images(40), epochs=1)
    assert trainer.summary["schedule"] == "threads"
    assert_same_state(
        trainer.models, recipe.run_plain_loop(make_images(40), 1), rtol=1e-4, atol=1e-5
    )
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("schedule", ["sequential", "traced"])
def test_member_depends_on_its_index_and_not_on_k(schedule, threads):
    threads(1)
    trainers = [Recipe(k, dropout=0.2).create_trainer(beta=0, schedule=schedule) for k in (2, 5)]
    for trainer in trainers:
        trainer.fit(make_images(), epochs=2)
        assert trainer.summary["schedule"] == schedule
    assert_same_state(trainers[0].models, trainers[1].models[:2])


class RandomScale(nn.Linear):
    """Draws from Python's generator after `delay` calls."""

    def __init__(self, delay=0):
        super().__init__(4, 2)
        self.call_count, self.delay = 0, delay

    def forward(self, inputs):
        self.call_count += 1
        return super().forward(inputs * (random.random() if self.call_count > self.delay else 1))


def make_vectors():
    return TensorDataset(torch.randn(32, 4), torch.randint(2, (32,)))


def make_convolution(*layers):
    return nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 4), nn.Flatten(), *layers)


SHARED_NORM = nn.BatchNorm1d(4, affine=False)


class CustomSGD(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("make_model", "options", "schedule", "reason"),
    [
        (lambda: nn.Linear(4, 2), {}, "vmap", "small networks"),
        (lambda: nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), {}, "vmap", "small networks"),
        (lambda: nn.Linear(4, 2), {"step": lambda m, b: m(b[0]).sum()}, "vmap", "small networks"),
        (lambda: nn.Linear(4, 1 << 19), {}, "traced", "a shallow network"),
        (make_convolution, {}, "traced", "a shallow network"),
        (lambda: make_convolution(*[nn.Tanh()] * 100), {}, "threads", "draws no random numbers"),
        (lambda: make_convolution(nn.Dropout()), {}, "traced", "draw random numbers concurrently"),
        (lambda: RandomScale(99), {}, "threads", "not vmap, as the step modifies Python state"),
        (lambda: nn.Linear(4, 2), {"members": 1}, "traced", "a small network"),
        (make_convolution, {"members": 1}, "sequential", "no other is faster"),
        (make_convolution, {"optimizer": CustomSGD}, "sequential", "a custom optimizer"),
        (RandomScale, {}, "sequential", "not threads, as the model draws random numbers"),
        (RandomScale, {"schedule": "threads"}, "sequential", "not threads, as the model draws"),
        (
            lambda member: nn.Sequential(nn.Dropout(member / 4), nn.Linear(4, 2)),
            {},
            "sequential",
            "the step varies by member",
        ),
        (lambda: nn.Sequential(SHARED_NORM, nn.Linear(4, 2)), {}, "sequential", "share buffers"),
    ],
)
def test_first_line_names_the_schedule_and_the_reason(
    make_model, options, schedule, reason, threads, capsys
):
    threads(2)
    trainer = dcl.Trainer(make_model, **{"members": 2, "device": "cpu"} | options)
    trainer.fit(make_vectors(), epochs=1)
    first_line = capsys.readouterr().out.splitlines()[0]
    assert trainer.summary["schedule"] == schedule
    assert all(part in first_line for part in (schedule, reason, trainer.precision)), first_line


def test_trial_steps_do_not_change_the_members():
    trainer = dcl.Trainer(lambda: RandomScale(99), 2, batch_size=16, progress=False)
    trainer.fit(make_vectors(), epochs=1)
    assert [model.call_count for model in trainer.models] == [2, 2]


def test_model_that_rejects_channels_last_still_trains():
    class FlatteningConvolution(nn.Conv2d):
        def forward(self, inputs):
            return super().forward(inputs).view(len(inputs), -1)

    trainer = dcl.Trainer(lambda: FlatteningConvolution(2, 4, 3), 2, progress=False)
    assert trainer.fit(make_images(), epochs=2)[-1]["steps"] == 2


def test_threads_detect_a_model_that_starts_to_draw(threads):
    threads(2)
    trainer = dcl.Trainer(lambda: RandomScale(3), 2, batch_size=8, device="cpu", progress=False)
    with pytest.warns(UserWarning, match="began to draw"):
        trainer.fit(make_vectors(), epochs=3)


def test_threads_equal_sequential_after_a_callback_enables_dropout(threads):
    def enable_dropout(trainer, record):
        for model in trainer.models:
            model[3].p = 0.5

    threads(1)
    trainers = [
        Recipe().create_trainer(schedule=schedule, lanes=2, callbacks=[enable_dropout])
        for schedule in ("threads", "sequential")
    ]
    for trainer in trainers:
        trainer.fit(make_images(), epochs=2)
    assert trainers[0].summary["schedule"] == "threads"
    assert_same_state(trainers[0].models, trainers[1].models)


def test_threads_overlap_members_and_divide_the_cores(threads):
    threads(4)
    barrier, thread_counts, call_indices = (
        threading.Barrier(2, timeout=60),
        set(),
        itertools.count(),
    )

    def compute_loss(model, batch):
        if next(call_indices) in (2, 3):  # the second step; in the first, one member runs alone
            barrier.wait()
        thread_counts.add((threading.get_ident(), torch.get_num_threads()))
        return model(batch[0]).sum()

    options = {"every": 10, "schedule": "threads", "device": "cpu", "progress": False}
    trainer = dcl.Trainer(lambda: nn.Linear(4, 2), 2, step=compute_loss, **options)
    trainer.fit(make_vectors(), epochs=1, batch_size=16)
    assert trainer.summary["schedule"] == "threads"
    assert [count for _, count in thread_counts] == [2, 2]
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize(("device", "schedule"), EAGER_SCHEDULES)
def test_exception_in_one_member_reaches_the_caller(device, schedule):
    def compute_loss(model, batch):
        if model is trainer.models[2] and trainer.steps:
            raise KeyError("member 2")
        return model(batch[0]).sum()

    trainer = Recipe(4, device=device).create_trainer(step=compute_loss, schedule=schedule, lanes=2)
    with pytest.raises(KeyError, match="member 2"):
        trainer.fit(make_images())
    assert trainer.components.selector.name == schedule
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dcl-worker")]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("schedule", ["streams", "graphs"])
def test_round_does_not_wait_for_the_device(schedule, monkeypatch):
    run_round = TrainingLoop._run_round

    def run_checked_round(self):  # from after the captures to before the end of the epoch
        torch.cuda.set_sync_debug_mode("error" if 12 <= trainer.steps < 36 else "default")
        return run_round(self)

    monkeypatch.setattr(TrainingLoop, "_run_round", run_checked_round)
    trainer = Recipe(members=40, device="cuda").create_trainer(schedule=schedule)
    try:
        assert trainer.fit(make_images(320), epochs=1)[-1]["steps"] == 40
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.summary["schedule"] == schedule


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("schedule", ["streams", "graphs"])
def test_activation_memory_grows_with_the_lanes_and_not_with_k(schedule):
    def measure_peak_bytes(member_count):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        recipe = Recipe(member_count, device="cuda", batch_size=1 << 16)
        trainer = recipe.create_trainer(schedule=schedule, lanes=2)
        trainer.fit(make_images(1 << 18), epochs=1)
        assert trainer.summary["schedule"] == schedule
        return torch.cuda.max_memory_reserved()

    assert measure_peak_bytes(16) < 1.5 * measure_peak_bytes(2)
