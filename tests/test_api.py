"""The public calls: their checks, the op, torch.compile, and the Communicator's bookkeeping."""

import copy
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import oracle
import psutil
import pytest
import torch
from cases import DEVICES, WEIGHTINGS, flattened, needs_gpu, small_models
from torch import nn

import dcl_fast as dcl
from dcl_fast.bench.timing import footprint, launches
from dcl_fast.exchange import engine, native
from dcl_fast.exchange.engine import Engine

devices = pytest.mark.parametrize("device", DEVICES)


@devices
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_modules(device, backend, weighting):
    models = small_models(3, device)
    before, sizes = flattened(models)
    consensus = dcl.consensus(models, weighting, backend=backend)
    assert torch.equal(flattened(models)[0], before)
    assert {k: v.shape for k, v in consensus.items()} == {
        k: p.shape for k, p in models[0].named_parameters()
    }
    oracle.assert_consensus(
        before, torch.cat([v.flatten() for v in consensus.values()]), sizes, weighting
    )
    alpha = dcl.communicate(iter(models), weighting=weighting, backend=backend)
    oracle.assert_exchanged(before, flattened(models)[0], sizes, 0.1, weighting)
    if weighting == "layer":
        oracle.assert_alpha(before, alpha, sizes)
        assert alpha.device.type == device
    else:
        assert alpha is None


def test_step_exchanges_on_every_tth_call_and_resumes():
    flat = torch.randn(2, 6)
    communicator = dcl.Communicator.from_flat(flat, [6], every=3)
    assert communicator.alpha is None
    assert [communicator.step() for _ in range(7)] == [False, False, True] * 2 + [False]
    assert communicator.alpha.shape == (1, 2)
    resumed = dcl.Communicator.from_flat(flat, [6], every=3)
    resumed.load_state_dict(communicator.state_dict())
    assert [resumed.step(), resumed.step()] == [False, True]
    with pytest.raises(ValueError, match="not a Communicator's state"):
        resumed.load_state_dict({"steps": 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": -0.1}, "beta must be from 0 to 1"),
        ({"beta": 1.5}, "beta must be from 0 to 1"),
        ({"beta": float("nan")}, "beta must be from 0 to 1"),
        ({"beta": "0.1"}, "beta must be a number"),
        ({"beta": [0.1, 2]}, r"beta\[1\] must be from 0 to 1"),
        ({"beta": [0.1]}, "beta has 1 values, but there are 2 members"),
        ({"beta": lambda steps: 2}, r"beta\(1\) must be from 0 to 1|counts no steps"),
        ({"every": 0}, "every must be at least 1"),
        ({"every": 2.5}, "every must be a whole number"),
        ({"weighting": "mean"}, "weighting must be one of layer, element, uniform"),
        ({"backend": "fast"}, "backend must be one of"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_bad_hyperparameters(options, message):
    models = small_models(2)
    before = flattened(models)[0]
    for call in (dcl.Communicator,) if "every" in options else (dcl.Communicator, dcl.communicate):
        with pytest.raises((ValueError, TypeError), match=message):
            call(models, **options)
    assert torch.equal(flattened(models)[0], before)


@pytest.mark.parametrize(
    ("beta", "expected"),
    [
        ([0.1, 0.2, 0.0], [(0.1, 0.2, 0.0)] * 2),
        (torch.tensor([0.25, 0.5, 1]), [(0.25, 0.5, 1)] * 2),
        (lambda steps: steps / 10, [0.2, 0.4]),
        (lambda steps: [0, steps / 10, 1], [(0, 0.2, 1), (0, 0.4, 1)]),
        (lambda member: member / 4, [(0, 0.25, 0.5)] * 2),
        (lambda member, base=0.25: member * base, [(0, 0.25, 0.5)] * 2),
        (lambda step, member: step * member / 8, [(0, 0.25, 0.5), (0, 0.5, 1)]),
    ],
)
@pytest.mark.parametrize("given", ["at first", "later"])
def test_beta_by_member_and_by_step(path, beta, expected, given):
    flat = torch.randn(3, 20, device=path.device)
    communicator = path.communicator(flat, [20], every=2, beta=beta if given == "at first" else 0.7)
    if given == "later":
        communicator.beta = beta
    for betas in expected:
        before = flat.normal_().clone()
        assert [communicator.step(), communicator.step()] == [False, True]
        oracle.assert_exchanged(before, flat, [20], betas)
        assert communicator.beta == betas


def test_a_captured_exchange_follows_a_changed_beta(monkeypatch):
    """A graph repeats a launch with the arguments that it captured, as this does on a CPU."""
    flat, launches = torch.randn(3, 20), []
    communicator = dcl.Communicator.from_flat(flat, [20], beta=0)
    kernel = communicator._engine._stages[0]._kernel
    with monkeypatch.context() as capture:
        capture.setattr(Engine, "_capturing", lambda self: True)
        capture.setattr(kernel, "_kernel", SimpleNamespace(run=lambda *a: launches.append(a)))
        communicator.exchange()
        with pytest.raises(RuntimeError, match="set it between replays"):
            communicator.beta = 0.5
    for beta in (0.5, [0.1, 0, 1], 0, 0.25):
        communicator.beta, before = beta, flat.normal_().clone()
        kernel._kernel.run(*launches[0])
        oracle.assert_exchanged(before, flat, [20], beta)
    with pytest.raises(RuntimeError, match="counts no steps, so its beta cannot be a function"):
        communicator.beta = lambda steps: 0.1
    assert (len(launches), communicator.beta) == (1, 0.25)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_distance(device, dtype):
    models = small_models(5, device, dtype)
    models[1].to(memory_format=torch.channels_last)
    communicator = dcl.Communicator(models)
    assert communicator.distance == pytest.approx(oracle.distance(flattened(models)[0]), rel=1e-5)
    models[2][4].bias.data[0] = torch.nan
    del models[4]
    others = flattened(models)[0][[0, 1, 3]]
    assert communicator.distance == pytest.approx(oracle.distance(others), rel=1e-5)
    for model in models[1:]:
        model.load_state_dict(models[0].state_dict())
    assert communicator.distance == 0


def test_distance_copies_no_model():
    flat = torch.randn(4, 8_000_000)
    communicator = dcl.Communicator.from_flat(flat, [8_000_000])
    assert footprint(lambda: communicator.distance, flat.device) < flat[0].nbytes / 3


def test_a_communicator_pickled_by_the_first_release_opens():
    flat = torch.randn(2, 8)
    state = dcl.Communicator.from_flat(flat, [8]).__getstate__() | {"_beta": 0.5}
    del state["_extrapolate"], state["_loaded"]
    (opened := dcl.Communicator.__new__(dcl.Communicator)).__setstate__(state)
    before = flat.clone()
    opened.exchange()
    oracle.assert_exchanged(before, flat, [8], 0.5)


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(4)
    return tensor


BASE = torch.arange(32.0)


@pytest.mark.parametrize(
    ("buffers", "sizes", "message"),
    [
        (BASE.view(4, 8), [3, 4], "sizes add up to 7, but a member has 8"),
        (BASE.view(4, 8), [9, -1], r"sizes\[1\] must be at least 0"),
        (BASE.view(4, 8), [2**64, 8], "sizes add up to"),
        (BASE.view(4, 8), [4.0, 4.0], r"sizes\[0\] must be a whole number"),
        (BASE, [32], r"expected a \[K, N\] tensor"),
        ([], [], "no members"),
        ([BASE[:8], BASE[7:15]], [8], "member 0 and the buffer of member 1 overlap"),
        ([BASE[:8], BASE[8:15]], [8], "shape .* in member 1"),
        ([BASE[:8], BASE[8:16].double()], [8], "dtype torch.float64 in member 1"),
        ([BASE[:8], [0.0] * 8], [8], "member 1 is a list"),
        ([BASE[:8], torch.empty(8, device="meta")], [8], "member 1 is on the meta device"),
        ([BASE[:8], BASE[9:10].expand(8)], [8], "member 1 overlaps itself"),
        (BASE[:8].expand(2, 8), [8], "overlap"),
        (BASE.view(4, 8).long(), [8], "is torch.int64"),
        ([BASE[:8], freed()], [8], "member 1 has lost its storage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_buffers(buffers, sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dcl.communicate_flat(buffers, sizes)
    assert torch.equal(BASE, torch.arange(32.0))


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_strided_buffers(backend):
    for flat in (torch.randn(10, 3).T, torch.randn(3, 30)[:, 5:15], torch.randn(3, 20)[:, ::2]):
        before = flat.clone()
        dcl.communicate_flat(flat, [4, 6], backend=backend)
        oracle.assert_exchanged(before, flat, [4, 6])


def test_a_planned_buffer_that_loses_its_storage_is_refused():
    rows = [torch.randn(1000), torch.randn(1000)]
    communicator = dcl.Communicator.from_flat(rows, [1000])
    rows[1].untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="member 1 has lost its storage"):
        communicator.exchange()
    rows[1] = torch.randn(1000)
    rows[0].resize_(10)
    with pytest.raises(ValueError, match="shape"):
        communicator.exchange()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (nn.Linear(3, 4), r"layer 'weight' has shape .*\[4, 3\].* in member 1 but .*\[2, 3\]"),
        (nn.Linear(3, 2).double(), "layer 'weight' has dtype torch.float64 in member 1"),
        (nn.Linear(3, 2, bias=False), r"only member 0 has \['bias'\]"),
        (
            nn.Sequential(nn.Linear(3, 2)),
            "only member 0 has .*'weight'.*only member 1 has .*'0.weight'",
        ),
        ("model", "member 1 is a str"),
    ],
)
def test_members_that_differ(other, message):
    first = nn.Linear(3, 2)
    before = first.weight.clone()
    with pytest.raises((ValueError, TypeError), match=message):
        dcl.communicate([first, other])
    assert torch.equal(first.weight, before)


def test_one_model_is_not_a_list_of_members():
    with pytest.raises(TypeError, match="expected a list of members, got one Sequential"):
        dcl.communicate(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def test_auto_says_once_why_it_takes_the_torch_path(monkeypatch):
    monkeypatch.setattr(native, "unavailable", lambda device: "the driver is too old")
    engine._say_once.cache_clear()
    flat = torch.randn(2, 9)
    before = flat.clone()
    with pytest.raises(RuntimeError, match="cannot serve cpu: the driver is too old"):
        dcl.communicate_flat(flat, [9], backend="native")
    with pytest.warns(UserWarning, match="the driver is too old") as said:
        dcl.communicate_flat(flat, [9])
        dcl.communicate_flat(flat.clone(), [9])
    assert len(said) == 1
    oracle.assert_exchanged(before, flat, [9])


@devices
@pytest.mark.parametrize("weighting", WEIGHTINGS)
def test_opcheck(device, weighting):
    rows = [torch.randn(10, device=device) for _ in range(3)]
    for buffers in (rows, [torch.stack(rows)]):
        results = torch.library.opcheck(
            torch.ops.dcl_fast.exchange.default, (buffers, [4, 6], 0.1, weighting)
        )
        assert set(results.values()) == {"SUCCESS"}


@devices
@pytest.mark.parametrize("as_rows", [False, True])
def test_compiled_equals_eager(device, as_rows):
    def step(flat):
        flat.mul_(2)
        alpha = dcl.communicate_flat(flat.unbind() if as_rows else flat, [5, 12], 0.3)
        return alpha * 2, flat + 1

    eager = torch.randn(3, 17, device=device)
    compiled = eager.clone()
    for ours, theirs in zip(
        torch.compile(step, fullgraph=True)(compiled), step(eager), strict=True
    ):
        assert torch.equal(ours, theirs)
    assert torch.equal(compiled, eager)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_acts_on_the_copied_models_only(clone):
    models = small_models(2)
    communicator = dcl.Communicator(models, every=2)
    communicator.step()
    before, sizes = flattened(models)
    copied_models, copied = clone((models, communicator))
    assert copied.step()
    assert torch.equal(flattened(models)[0], before)
    oracle.assert_exchanged(before, flattened(copied_models)[0], sizes)


def test_planned_in_inference_mode_and_used_outside():
    flat = torch.randn(10, 3).T
    before = flat.clone()
    with torch.inference_mode():
        communicator = dcl.Communicator.from_flat(flat, [10])
    communicator.exchange()
    oracle.assert_exchanged(before, flat, [10])


def test_communicators_on_concurrent_threads():
    def run(flat):
        communicator = dcl.Communicator.from_flat(flat, [200_000, 7])
        for _ in range(20):
            communicator.exchange()
        return flat

    start = torch.randn(4, 200_007)
    expected = run(start.clone())
    with ThreadPoolExecutor(4) as pool:
        assert all(
            torch.equal(flat, expected) for flat in pool.map(run, [start.clone() for _ in range(4)])
        )


class Exchanging(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return dcl.communicate_flat(torch.ones(2, 300_000), [300_000])


def test_beside_and_inside_forked_dataloader_workers():
    flat = torch.randn(4, 300_000)
    dcl.communicate_flat(flat, [300_000])  # the threads exist before the fork
    for alpha in torch.utils.data.DataLoader(
        Exchanging(), num_workers=2, multiprocessing_context="fork"
    ):
        before = flat.clone()
        dcl.communicate_flat(flat, [300_000])
        oracle.assert_exchanged(before, flat, [300_000])
        assert alpha.flatten().tolist() == [0.5, 0.5]


def test_no_leak_over_100_000_exchanges():
    models = [nn.Linear(4, 4) for _ in range(2)]
    communicator = dcl.Communicator(models)

    def resident_after(count):
        for i in range(count):
            communicator.exchange()
            if i % 20 == 0:
                dcl.communicate(models)
        gc.collect()
        return psutil.Process().memory_info().rss

    start = resident_after(2_000)
    assert resident_after(100_000) - start < 1 << 20


def test_importing_loads_nothing_heavy():
    code = "import sys, dcl_fast, torch; torch.ops.dcl_fast.exchange; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"torchvision", "matplotlib", "yaml", "psutil", "torch._dynamo", "dcl_fast.training"}
    assert not heavy & set(loaded.stdout.split())


@pytest.mark.gpu
@needs_gpu
class TestOnCuda:
    def test_members_on_different_devices(self):
        with pytest.raises(ValueError, match="has device cuda:0 in member 1"):
            dcl.communicate([nn.Linear(2, 2), nn.Linear(2, 2).cuda()])

    def test_runs_on_the_current_stream_with_no_sync(self):
        before = torch.randn(4, 300_000)
        flat, source, side = torch.zeros_like(before).cuda(), before.cuda(), torch.cuda.Stream()
        communicator = dcl.Communicator.from_flat(flat, [300_000])
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            flat.copy_(source)
            communicator.exchange()
            assert not side.query()
        side.synchronize()
        oracle.assert_exchanged(before, flat, [300_000])

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_replays_in_a_graph_equal_eager_exchanges(self, dtype):
        eager = torch.randn(4, 300_007, device="cuda").to(dtype)
        replayed = eager.clone()
        ours, theirs = (dcl.Communicator.from_flat(x, [300_000, 7]) for x in (replayed, eager))
        ours.exchange()
        theirs.exchange()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ours.exchange()
        del ours
        gc.collect()
        for _ in range(3):
            graph.replay()
            theirs.exchange()
        assert torch.equal(replayed, eager)

    def test_a_graph_follows_a_changed_beta(self):
        flat = torch.randn(3, 300_000, device="cuda")
        communicator = dcl.Communicator.from_flat(flat, [300_000], beta=0)
        communicator.exchange()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            communicator.exchange()
        for beta in (0.5, [0.1, 0, 1]):
            communicator.beta, before = beta, flat.clone()
            graph.replay()
            oracle.assert_exchanged(before, flat, [300_000], beta)

    def test_a_graph_extrapolates_in_one_launch(self):
        flat, sizes = torch.randn(4, 300_007, device="cuda"), [300_000, 7]
        communicator = dcl.Communicator.from_flat(flat, sizes, beta=1, extrapolate=True)
        assert launches(communicator.exchange, flat.device) == 1
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            communicator.exchange()
        for _ in range(3):
            previous = flat[0].clone()
            before = flat.add_(torch.randn_like(flat), alpha=0.01).clone()
            graph.replay()
            oracle.assert_extrapolated(previous, before, flat, sizes)

    def test_planning_during_capture_is_an_error(self):
        flat = torch.randn(2, 8, device="cuda")
        with (
            pytest.raises(RuntimeError, match="during CUDA graph capture"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            dcl.communicate_flat(flat, [8])
