"""The order of work under the CUDA schedules, checked without a GPU."""

import sys
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations, pairwise

import pytest
import torch
from cases import DEVICES
from fake_cuda import list_tensors
from plain_loop import Recipe, assert_same_state, make_images
from small_jobs import get_selection_reason
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset, default_collate

import dcl_fast as dcl
from dcl_fast.data import order
from dcl_fast.devices import uses_tf32_convolutions
from dcl_fast.exchange.engine import Engine
from dcl_fast.execution import cuda_graph
from dcl_fast.optim.member import OptimizerSet
from dcl_fast.training.callbacks import logging
from dcl_fast.training.loop import TrainingLoop


def use_dense_model(recipe):
    recipe.make_model = lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(72, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3)
    )
    return recipe


def test_members_overlap_and_synchronize_only_at_exchanges(fake_cuda, monkeypatch):
    events = []  # the row of an update or None for an exchange, and its clock
    end_step, exchange = OptimizerSet.end_step, Engine.exchange

    def record_update(self, row):
        events.append((row, fake_cuda.stream.enqueue_work()))
        end_step(self, row)

    def record_exchange(*arguments):
        events.append((None, fake_cuda.stream.enqueue_work()))
        exchange(*arguments)

    recipe = Recipe(members=5, dropout=0.3)
    expected = recipe.run_plain_loop(make_images(), 3)
    monkeypatch.setattr(OptimizerSet, "end_step", record_update)
    monkeypatch.setattr(Engine, "exchange", record_exchange)
    trainer = recipe.create_trainer(schedule="streams", lanes=3)
    trainer.fit(make_images(), make_images(20), epochs=3)
    assert trainer.summary["schedule"] == "streams"
    assert [row for row, _ in events].count(None) == 4
    for (first, earlier), (second, later) in combinations(events, 2):
        if None in (first, second) or first == second:
            assert earlier < later
    # The run's first step is a round of its own, and the next three form one.
    for (first, earlier), (second, later) in combinations(events[5:20], 2):
        assert (earlier < later) == (first % 3 == second % 3)
    assert fake_cuda.stream is fake_cuda.main_stream
    assert all(clock <= fake_cuda.main_stream.clock for _, clock in events)
    assert_same_state(trainer.models, expected)


def test_stream_waits_for_a_batch_that_was_made_on_the_device(fake_cuda):
    creation_clocks, use_clocks = [], []

    def collate(samples):
        creation_clocks.append(fake_cuda.stream.enqueue_work())
        return default_collate(samples)

    def compute_loss(model, batch):
        use_clocks.append(fake_cuda.stream.enqueue_work())
        return model(batch[0]).sum()

    trainer = Recipe().create_trainer(schedule="streams", step=compute_loss)
    trainer.fit(list(make_images(16)), epochs=1, collate_fn=collate)
    assert (trainer.summary["schedule"], len(creation_clocks)) == ("streams", 6)
    assert all(first < second for first, second in zip(creation_clocks, use_clocks, strict=True))


def test_streams_overlap_inside_a_graph_and_write_to_no_common_memory(fake_cuda):
    trainer = Recipe(members=5, dropout=0.2).create_trainer(schedule="graphs", lanes=3)
    trainer.fit(make_images(64), epochs=3)
    tape = max((graph.tape for graph in fake_cuda.graphs), key=len)
    accesses = defaultdict(list)  # by address: whether it is a write, and its clock
    for func, args, kwargs, result, clock in tape:
        written = list_tensors(result, args[0] if func._schema.is_mutable else ())
        for is_write, tensors in ((True, written), (False, list_tensors(args, kwargs))):
            for tensor in filter(torch.Tensor.numel, tensors):
                accesses[tensor.data_ptr()].append((is_write, clock))
    for address_accesses in accesses.values():
        for (wrote, earlier), (writes, later) in combinations(address_accesses, 2):
            assert not (wrote or writes) or earlier <= later
    assert any(not (first[-1] <= second[-1]) for first, second in pairwise(tape))


def halve_momentum(trainer, record):
    for optimizer in trainer.optimizers:
        optimizer.param_groups[0]["momentum"] /= 2


def freeze_first_layers(trainer, record):
    for model in trainer.models:
        model[0].requires_grad_(False)
        model[1].eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"callbacks": [halve_momentum]},
        {"callbacks": [freeze_first_layers]},
        {"optimizer": lambda p, member: torch.optim.AdamW(p, 0.01 * (1 + member), eps=1e-3)},
        {"optimizer": lambda p: torch.optim.RMSprop(p, 0.001, eps=1e-3)},
        {"scheduler": lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=99)},
        {"clip_grad_norm": 0.1, "accumulate": 2, "every": 1},
        {"beta": lambda steps, member: 1 / (steps + member)},
        {"extrapolate": True},
    ],
)
def test_graph_freezes_nothing_that_changes(fake_cuda, options):
    captured, eager = (
        Recipe(members=2).create_trainer(schedule=schedule, **options)
        for schedule in ("graphs", "sequential")
    )
    actual, expected = (t.fit(make_images(100), make_images(20), 3)[-1] for t in (captured, eager))
    assert captured.summary["schedule"] == "graphs"
    assert fake_cuda.replay_count
    assert_same_state(captured.models, eager.models, rtol=1e-3, atol=1e-4)
    for name in ("train_loss", "val_loss", "ensemble_loss"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)


@pytest.mark.parametrize("recipe", [Recipe(dropout=0.2), use_dense_model(Recipe())])
@pytest.mark.parametrize("make_data", [make_images, lambda: list(make_images())])
def test_capture_changes_no_bit_and_a_resume_is_exact(
    fake_cuda, recipe, make_data, tmp_path, monkeypatch
):
    recipe.create_trainer().fit(make_data(), steps=5, out=tmp_path)
    (resumed := recipe.create_trainer()).fit(make_data(), steps=30, out=tmp_path, resume=True)
    assert resumed.summary["schedule"] == "graphs"
    assert fake_cuda.replay_count
    monkeypatch.setattr(cuda_graph, "_MAX_GRAPH_COUNT", 0)
    (uncaptured := recipe.create_trainer()).fit(make_data(), steps=30)
    assert_same_state(resumed.models, uncaptured.models)


class CountingLinear(nn.Linear):
    call_count = 0

    def forward(self, inputs):
        self.call_count += 1
        return super().forward(inputs.flatten(1))


@pytest.mark.parametrize(
    ("options", "make_model", "expected_schedule"),
    [
        ({"loss": lambda output, target: output.square().mean()}, None, "graphs"),
        ({"optimizer": torch.optim.Adam, "callbacks": [freeze_first_layers]}, None, "graphs"),
        ({"optimizer": torch.optim.RMSprop}, None, "graphs"),
        ({}, lambda: CountingLinear(72, 3), "streams"),
    ],
)
def test_auto_captures_only_a_verified_step(fake_cuda, options, make_model, expected_schedule):
    recipe = Recipe()
    recipe.make_model = make_model or recipe.make_model
    (trainer := recipe.create_trainer(**options)).fit(make_images(), epochs=1)
    assert trainer.summary["schedule"] == expected_schedule


class Attention(nn.Linear):
    def forward(self, inputs):
        heads = inputs[:, None].expand(-1, 2, -1, -1).contiguous() * self.bias[0]
        return super().forward(
            nn.functional.scaled_dot_product_attention(heads, heads, heads).mean((1, 2))
        )


@pytest.mark.parametrize(
    ("make_model", "shape", "reason"),
    [
        (lambda: Attention(4, 3), (16, 4), "can be traced and captured"),
        (lambda: Attention(4, 3), (1024, 4), "not graphs, as a trace would lose fused"),
        (lambda: nn.Linear(1 << 21, 12), (1 << 21,), "not graphs, as one member's step keeps"),
    ],
)
def test_auto_traces_no_step_that_would_get_slower(fake_cuda, make_model, shape, reason):
    trainer = dcl.Trainer(make_model, 2, batch_size=4, device="cpu", progress=False)
    trainer.fit(TensorDataset(torch.randn(4, *shape), torch.tensor([0, 1, 2, 0])), epochs=1)
    assert reason in get_selection_reason(trainer)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rnn_class", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_do_not_run_in_float16(device, rnn_class):
    dtypes = set()

    def compute_loss(model, batch):
        inputs = model[0](batch[0])
        outputs = model[1](inputs)[0]
        dtypes.add((inputs.dtype, outputs.dtype))
        return outputs.square().mean()

    def make_model():
        return nn.Sequential(nn.Linear(3, 4), rnn_class(4, 4))

    options = {"precision": "bfloat16", "device": device, "progress": False}
    trainer = dcl.Trainer(make_model, 2, step=compute_loss, **options)
    assert trainer._objective.keeps_rnns_in_float32 == (device == "cuda")
    trainer._objective = replace(trainer._objective, keeps_rnns_in_float32=True)
    trainer.fit(TensorDataset(torch.randn(8, 5, 3)), epochs=1)
    assert dtypes == {(torch.bfloat16, torch.float32)}


@pytest.mark.parametrize(("capability", "allow_tf32"), [(9, True), (9, False), (7, True)])
def test_first_line_says_when_float32_means_tf32(capability, allow_tf32, monkeypatch, capsys):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(logging, "uses_tf32_convolutions", lambda _: uses_tf32_convolutions(gpu))
    with torch.backends.cudnn.flags(allow_tf32=allow_tf32):
        Recipe().create_trainer(progress=True).fit(make_images(), epochs=1)
    is_printed = "float32 with TF32 convolutions" in capsys.readouterr().out
    assert is_printed == (allow_tf32 and capability == 9)


def count_host_work(fake_cuda, monkeypatch, recipe):
    """Count, in a round after the captures: graph launches, other operators, reads of a device
    value, and calls of Python or C functions."""
    counts, run_round = Counter(), TrainingLoop._run_round

    class OperatorCounter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts["operators"] += not func.is_view
            counts["reads"] += torch.Tag.data_dependent_output in func.tags
            return func(*args, **kwargs or {})

    def count_call(frame, event, function):
        counts["calls"] += event.endswith("call")
        counts["reads"] += event == "c_call" and function.__name__ in ("tolist", "cpu")

    def run_counted_round(self):
        round_index, replay_count = trainer.steps // recipe.every, fake_cuda.replay_count
        if round_index == 4:
            with OperatorCounter():
                return run_round(self)
        if round_index != 5:
            return run_round(self)
        sys.setprofile(count_call)
        step_count = run_round(self)
        sys.setprofile(None)
        counts["launches"] = fake_cuda.replay_count - replay_count
        return step_count

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_run_round", run_counted_round)
        patch.setattr(order, "_CPU_WINDOW_SIZE", order._DEVICE_WINDOW_SIZE)
        fake_cuda.computes_replays = False
        trainer = recipe.create_trainer(schedule="graphs")
        trainer.fit(make_images(6 * recipe.every * recipe.batch_size), epochs=1)
    assert trainer.summary["schedule"] == "graphs"
    return counts


@pytest.mark.parametrize(("is_dense", "every"), [(True, 2), (True, 10), (False, 1)])
def test_round_reads_nothing_and_its_host_calls_do_not_grow_with_k(
    fake_cuda, monkeypatch, is_dense, every
):
    recipes = (Recipe(members=member_count, every=every) for member_count in (8, 256))
    small, large = (
        count_host_work(fake_cuda, monkeypatch, use_dense_model(recipe) if is_dense else recipe)
        for recipe in recipes
    )
    print(f"T={every}: {dict(small)} at K=8, {dict(large)} at K=256")
    assert small == large
    assert (small["launches"], small["reads"]) == (2, 0)
    assert small["operators"] <= 12
