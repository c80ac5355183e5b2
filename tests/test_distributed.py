"""Exchanges and training across real Gloo processes on loopback."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager
from datetime import timedelta
from itertools import product
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from cases import (
    DTYPES,
    WEIGHTINGS,
    flattened,
    needs_gpu,
    random_moves,
    random_values,
    small_models,
)
from plain_loop import Recipe, assert_same_state, make_images
from processes import TORCHRUN, context
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import dcl_fast as dcl
from dcl_fast.bench import ranks as bench_ranks
from dcl_fast.bench.exchange import Case
from dcl_fast.bench.shapes import skeleton
from dcl_fast.checkpoint.files import load_checkpoint
from dcl_fast.cli.main import _explain
from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange import distributed


def _rank(rank, size, store, backend, body, arguments):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=120), size, rank)
    body(rank, dist.group.WORLD, *arguments)
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def on_ranks(tmp_path_factory):
    def run(size, body, *arguments, backend="gloo"):
        store = tmp_path_factory.mktemp("group") / "store"
        arguments = (size, store, backend, body, arguments)
        torch.multiprocessing.start_processes(
            _rank, arguments, size, start_method=context.get_start_method()
        )

    return run


def equals_one_exchange(rank, group, counts, device):
    distributed.BUCKET_BYTES[device] = 4096
    sizes, mine = (
        [700, 0, 3, 2500, 64, 100, 9, 300],
        slice(sum(counts[:rank]), sum(counts[: rank + 1])),
    )
    rng = random.Random(0)
    for dtype in DTYPES:
        for weighting in WEIGHTINGS:
            for backend, finite in product(("native", "torch"), (False, True)):
                before = random_values(rng, sum(counts), sizes, dtype)
                before[: counts[0], :700] = torch.nan  # all of one rank's members
                before = before.nan_to_num(1, 2, 3) if finite else before
                flat = before[mine].to(device, copy=True)
                communicator = dcl.Communicator.from_flat(
                    flat, sizes, 0.3, 1, weighting, group, backend=backend
                )
                assert communicator.step()
                parts = DistributedContext(group).concatenate([(flat.cpu(), communicator.alpha)])
                oracle.assert_exchanged(
                    before, torch.cat([x for x, _ in parts]), sizes, 0.3, weighting
                )
                if weighting == "layer":
                    oracle.assert_alpha(before, torch.cat([a.cpu() for _, a in parts], 1), sizes)


@pytest.mark.parametrize("counts", [(1, 1), (1, 3, 2)])
def test_the_result_equals_one_exchange_over_all_members(on_ranks, counts):
    on_ranks(len(counts), equals_one_exchange, counts, "cpu")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("backend", "counts"), [("gloo", (1, 2)), ("nccl", (3,))])
def test_the_same_on_a_gpu(on_ranks, backend, counts):
    on_ranks(len(counts), equals_one_exchange, counts, "cuda", backend=backend)


def gathered(group, flat):
    return torch.cat(DistributedContext(group).all_gather(flat.cpu))


def extrapolates(rank, group, counts):
    distributed.BUCKET_BYTES["cpu"] = 4096
    sizes, first, rng = [700, 0, 3, 2500, 64, 100, 9, 300], sum(counts[:rank]), random.Random(0)
    for dtype, weighting, backend in product(DTYPES, ("layer", "uniform"), ("native", "torch")):
        previous, before = random_moves(rng, sum(counts), sizes, dtype)
        before[: counts[0], :700] = torch.nan  # all of one rank's members
        flat = previous.repeat(counts[rank], 1)
        communicator = dcl.Communicator.from_flat(
            flat, sizes, 1, 1, weighting, group, extrapolate=True, backend=backend
        )
        communicator.exchange()
        previous = flat[0].clone()
        flat.copy_(before[first : first + counts[rank]])
        communicator.exchange()
        oracle.assert_extrapolated(previous, before, gathered(group, flat), sizes, weighting)


@pytest.mark.parametrize("counts", [(1, 1), (1, 3, 2)])
def test_extrapolation_equals_that_over_all_members(on_ranks, counts):
    on_ranks(len(counts), extrapolates, counts)


def unlike_kernels(rank, group):
    flat = torch.randn(2, 5000)
    communicator = dcl.Communicator.from_flat(
        flat, [5000], 1, group=group, extrapolate=True, backend=("native", "torch")[rank]
    )
    torch.manual_seed(rank)
    for _ in range(60):
        flat += 0.01 * torch.randn_like(flat)
        communicator.exchange()
        assert communicator.distance < 1e-6


def test_a_stretch_does_not_amplify_rounding_that_differs_between_ranks(on_ranks):
    on_ranks(2, unlike_kernels)


def betas_and_distance(rank, group):
    before, betas = torch.randn(5, 3000), [0.0, 0.0, 0.25, 0.5, 1.0]
    mine = slice(0, 2) if rank == 0 else slice(2, 5)
    flat = before[mine].clone()
    for beta in (betas, betas[mine], lambda member: betas[member]):
        communicator = dcl.Communicator.from_flat(
            flat.copy_(before[mine]), [3000], beta, group=group
        )
        assert communicator.distance == pytest.approx(oracle.distance(before), rel=1e-5)
        communicator.exchange()
        oracle.assert_exchanged(before, gathered(group, flat), [3000], betas)
    communicator.beta = lambda steps: rank / 2
    flat.copy_(before[mine])
    communicator.exchange()
    oracle.assert_exchanged(before, gathered(group, flat), [3000], [0, 0, 0.5, 0.5, 0.5])
    flat.copy_(before[mine] if rank else torch.nan)
    assert communicator.distance == pytest.approx(oracle.distance(before[2:]), rel=1e-5)
    with pytest.raises(ValueError, match="beta has 3 values, but there are 5 members, 2 of them"):
        dcl.Communicator.from_flat(flat, [3000], betas[:3], group=group)


def test_betas_by_member_and_distance_over_all_ranks(on_ranks):
    on_ranks(2, betas_and_distance)


def chooses(rank, group):
    data = make_images(480)

    class Logger(dcl.Callback):  # on one rank only, as loggers often are
        def on_exchange(self, trainer):
            pass

    hooks = [] if rank else [Logger(), lambda trainer, record: None]
    spread, alone = (
        Recipe(members=4).create_trainer(every=None, shared_init=None, group=each, callbacks=hooks)
        for each in (group, None)
    )
    for each in (spread, alone):
        assert each.fit(data, epochs=2)[0]["extrapolate"]
    found = [each.components.coupling.state_dict() for each in (spread, alone)]
    assert found[0]["generalization_gap"] == pytest.approx(found[1]["generalization_gap"], abs=0.02)
    assert (found[0]["extrapolate"], found[0]["members_are_apart"]) == (
        found[1]["extrapolate"],
        False,
    )


def test_ranks_choose_the_coupling_as_one_process_does(on_ranks):
    on_ranks(2, chooses)


def changing_models(rank, group):
    everyone = small_models(4)
    mine = everyone[2 * rank : 2 * rank + 2]
    communicator = dcl.Communicator(mine, group=group)
    for change in (
        lambda: rank and [model.to(memory_format=torch.channels_last) for model in mine],
        lambda: rank or mine[0].double().float(),
        lambda: [model[1].requires_grad_(False) for model in mine],
    ):
        change()
        before = torch.cat(DistributedContext(group).all_gather(lambda: flattened(mine)[0]))
        communicator.exchange()
        after = torch.cat(DistributedContext(group).all_gather(lambda: flattened(mine)[0]))
        oracle.assert_exchanged(before, after, flattened(mine)[1])


def test_one_rank_may_move_or_reorder_its_parameters(on_ranks):
    on_ranks(2, changing_models)


def traffic(rank, group):
    distributed.BUCKET_BYTES["cpu"] = 1 << 16
    tight = {"beta": 1, "extrapolate": True}
    blends = [("layer", {}, 1), ("element", {}, 2), ("uniform", {}, 1), ("uniform", {}, 2)]
    for weighting, blend, models in (*blends, ("layer", tight, 1), ("uniform", tight, 1)):
        for members in (1, 8):
            flat = torch.randn(members, 200_000).bfloat16()
            if models == 2 and rank:
                flat[0, 7] = torch.inf
            sizes = [20_000] * 10 if blend else [150_000, 50_000]  # a stretch needs whole layers
            communicator = dcl.Communicator.from_flat(
                flat, sizes, weighting=weighting, group=group, **blend
            )
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                communicator.exchange()
            sent = sum(call.args[0].nbytes for call in all_reduce.call_args_list)
            assert sent == pytest.approx(models * 800_000, rel=1e-3)
            held = sum(tensor.nbytes for tensor in communicator._engine.state.workspaces)
            assert held < 4 * (1 << 16)


def test_traffic_does_not_grow_with_k_and_buckets_bound_the_memory(on_ranks):
    on_ranks(2, traffic)


def objects(rank, group):
    entered, sent = [], []

    @contextmanager
    def guard(device):
        entered.append(device)
        yield
        entered.pop()

    def watched(real):
        def call(*args, **kwargs):
            assert entered == [torch.device("cuda", rank)]
            sent.append(args[0])
            return real(*args, **kwargs)

        return call

    names = "all_gather_object", "send_object_list", "recv_object_list"
    with (
        mock.patch.object(torch.cuda, "device", guard),
        mock.patch.multiple(dist, **{name: watched(getattr(dist, name)) for name in names}),
    ):
        ranks = DistributedContext(group, torch.device("cuda", rank))
        mine = [f"member {index}" for index in ranks.get_member_indices(8)]
        everyone = ranks.gather_to_main(mine)
        assert everyone == [f"member {index}" for index in range(8) if rank == 0]
        assert ranks.scatter_from_main(everyone) == mine
    assert max(str(each).count("member") for each in sent) == 1


def test_objects_leave_from_a_ranks_own_gpu_and_members_one_at_a_time(on_ranks):
    on_ranks(3, objects)


def disagreements(rank, group):
    model = nn.Linear(3, 2)
    for options, message in (
        ({"beta": 0.1 + rank / 10}, "disagree on beta: rank 0 has 0.1 and rank 1 has 0.2"),
        ({"beta": 1, "extrapolate": bool(rank)}, "disagree on extrapolate"),
        ({"every": 1 + rank}, "disagree on every"),
        ({"weighting": WEIGHTINGS[rank]}, "disagree on weighting"),
        (
            {"models": [nn.Linear(3, 2 + rank)]},
            r"layer 0: rank 0 has 'weight' .*\[2, 3\].* rank 1 has .*\[3, 3\]",
        ),
        ({"models": [nn.Linear(3, 2, bias=not rank)]}, "layer 1: .* rank 1 has nothing"),
        ({"beta": 2.0 * rank}, "beta must be from 0 to 1"),
        ({"models": [model] * (1 + rank)}, "are the same object"),
    ):
        with pytest.raises(ValueError, match=message):
            dcl.Communicator(**{"models": [model]} | options, group=group)

    communicator, before = dcl.Communicator([model], group=group), model.weight.clone()
    communicator.beta = 0.1 + rank / 10
    with pytest.raises(ValueError, match="disagree on beta"):
        communicator.exchange()
    communicator.beta = 0.1
    model.bias.requires_grad_(rank == 0)
    with pytest.raises(ValueError, match="disagree on layer 1"):
        communicator.exchange()
    assert torch.equal(model.weight, before)
    with pytest.raises(ValueError, match="disagree on epochs"):
        Recipe().create_trainer(group=group).fit(make_images(), epochs=1 + rank)


def test_ranks_that_disagree_all_get_an_error(on_ranks):
    on_ranks(2, disagreements)


def wrapped_members(rank, group):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    replicas = [DistributedDataParallel(model) for model in small_models(2, dtype=torch.bfloat16)]
    with pytest.raises(ValueError, match="DDP keeps them equal"):
        dcl.Communicator(replicas[:1], group=group)
    with pytest.raises(ValueError, match="pass a seed="):
        dcl.communicate(replicas)
    before, sizes = flattened(replicas)
    dcl.Communicator(replicas).exchange()
    first, second = DistributedContext(group).all_gather(lambda: flattened(replicas)[0])
    oracle.assert_exchanged(before, first, sizes)
    assert torch.equal(first, second)

    mesh = init_device_mesh("cpu", (2,))
    shards = [fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2)]
    with pytest.raises(TypeError, match="member 0 is sharded by FSDP"):
        dcl.communicate(shards)
    with pytest.raises(TypeError, match="layer 'weight' of member 0 is a DTensor"):
        dcl.communicate([dict(shard.named_parameters()) for shard in shards])


def test_ddp_members_are_exchanged_and_sharded_ones_refused(on_ranks):
    on_ranks(2, wrapped_members)


def fit(rank, group, out, epochs):
    trainer = Recipe(members=4, dropout=0.2).create_trainer(group=group)
    trainer.fit(make_images(), make_images(20), epochs, out=out, resume=True)


def test_training_resumes_exactly_on_the_same_ranks_and_to_rounding_on_others(on_ranks, tmp_path):
    on_ranks(2, fit, tmp_path / "whole", 3)
    for name, ranks in (("same", 2), ("other", 3)):
        on_ranks(2, fit, tmp_path / name, 1)
        on_ranks(ranks, fit, tmp_path / name, 3)
    whole, same, other = (
        load_checkpoint(tmp_path / n / "checkpoint.pt") for n in ("whole", "same", "other")
    )
    alone = Recipe(members=4, dropout=0.2).create_trainer()
    record = alone.fit(make_images(), make_images(20), 3)[-1]
    loaded = Recipe(members=4).create_trainer().models
    for content in (whole, other):
        for model, member in zip(loaded, content["members"], strict=True):
            model.load_state_dict(member["model"])
        assert_same_state(loaded, alone.models, rtol=1e-4, atol=1e-5)
        for name in ("val_loss", "ensemble_loss", "distance"):
            assert content["record"][name] == pytest.approx(record[name], rel=1e-4)
    torch.testing.assert_close(
        *([m["model"] for m in c["members"]] for c in (whole, same)), rtol=0, atol=0
    )


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield (x := torch.randn(4)), x.sum(0, keepdim=True)


def streams_stops_and_runaways(rank, group):
    class Stop(dcl.Callback):
        def on_exchange(self, trainer):
            if trainer.steps == 20:
                trainer.stop()

    def fit(group, callbacks):
        trainer = dcl.Trainer(
            lambda: nn.Linear(4, 1),
            3,
            weighting="uniform",
            optimizer=lambda p, member: torch.optim.SGD(p, 0.05 if member else 2),
            loss=nn.MSELoss(),
            every=10,
            callbacks=callbacks,
            group=group,
            device="cpu",
            progress=False,
        )
        return trainer.fit(Endless(), steps=999)[-1]

    spread, alone = fit(group, [Stop()] * rank), fit(None, [Stop()])
    assert (spread["steps"], spread["diverged"]) == (20, [0])
    assert spread["train_loss"] == pytest.approx(alone["train_loss"], rel=1e-4, nan_ok=True)


def test_ranks_deal_a_stream_stop_together_and_drop_a_lone_runaway(on_ranks):
    on_ranks(2, streams_stops_and_runaways)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NCCL error in: a.cpp:1, remote process exited or there was a network error", "died"),
        ("NCCL error in: a.cpp:1, invalid usage\nDuplicate GPU detected", "communicate.*Duplicate"),
    ],
)
def test_only_a_lost_connection_is_put_down_to_another_process(text, expected):
    assert re.search(expected, _explain(dist.DistBackendError(text)))


def test_when_a_rank_dies_the_other_stops_and_torchrun_resumes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = ["-m", "dcl_fast", "train", "--device", "cpu", "-k", "3", "--image-size", "8"]
    ranks = [
        subprocess.Popen(
            [sys.executable, *command, "--epochs", "999", "--out", tmp_path],
            env=os.environ | shared | {"RANK": str(rank)},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        while not (tmp_path / "checkpoint.pt").exists():
            assert all(rank.poll() is None for rank in ranks), ranks[0].stderr.read()
            time.sleep(0.05)
        ranks[1].kill()
        message = ranks[0].communicate(timeout=60)[1]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
    assert ranks[0].returncode == 1
    assert "another process died" in message
    assert "Traceback" not in message

    epochs = load_checkpoint(tmp_path / "checkpoint.pt")["epoch"] + 1
    resume = [
        *TORCHRUN,
        "--nproc-per-node=2",
        *command,
        "--resume",
        tmp_path,
        "--epochs",
        str(epochs),
    ]
    output = subprocess.check_output(resume, text=True)
    assert output.count(f"epoch {epochs}/{epochs}") == output.count("3 members in 2 processes") == 1
    assert len(json.loads((tmp_path / "summary.json").read_text())["member_accuracy"]) == 3


def bench(rank, group):
    case = Case("50k-net", skeleton("50k-net"), 1, torch.float32, torch.device("cpu"))
    for weighting in WEIGHTINGS:
        timings = bench_ranks.measure(case, weighting, group)["seconds"]
        assert set(timings) == {"ours", "all-reduce", "PeriodicModelAverager"}


def test_the_benchmark_across_ranks(on_ranks):
    on_ranks(2, bench)


def destroyed(rank, world):
    group = dist.new_group()
    communicator, watched = dcl.Communicator([nn.Linear(2, 2)], group=group), weakref.ref(group)
    communicator.exchange()
    dist.destroy_process_group(group)
    del group
    assert watched() is None
    with pytest.raises(RuntimeError, match="has been destroyed"):
        communicator.exchange()


def test_a_communicator_does_not_keep_its_group_alive(on_ranks):
    on_ranks(2, destroyed)
