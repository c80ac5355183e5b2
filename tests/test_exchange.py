"""The arithmetic of an exchange, on every path, against the float64 oracle."""

import random

import oracle
import pytest
import torch
from cases import DEVICES, DTYPES, WEIGHTINGS, Path, random_sizes, random_values

import dcl_fast as dcl

weightings = pytest.mark.parametrize("weighting", WEIGHTINGS)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@weightings
@dtypes
def test_random_layouts_and_values(path, tuning, dtype, weighting):
    for seed in range(12):
        rng = random.Random(f"{seed} {dtype} {weighting}")
        members = rng.choice((1, 2, 3, 4, 7, 8, 9, 32, 33, 100))
        sizes = random_sizes(rng, 60_000 // members)
        before, beta = random_values(rng, members, sizes, dtype), rng.choice((0.1, 1, rng.random()))
        tuning.item_bytes, tuning.lag_bytes = rng.choice((-1, 512, 8192)), rng.choice((-1, 0))
        # Each member at its own offset, between guard values.
        rooms = torch.full((members, sum(sizes) + 16), 7, dtype=dtype, device=path.device)
        starts = [rng.choice((8, rng.randint(1, 15))) for _ in range(members)]
        rows = [room[at : at + sum(sizes)] for room, at in zip(rooms, starts, strict=True)]
        for row, values in zip(rows, before, strict=True):
            row.copy_(values)
        alpha = dcl.communicate_flat(rows, sizes, beta, weighting, backend=path.backend)
        oracle.assert_exchanged(before, torch.stack(rows), sizes, beta, weighting)
        if weighting == "layer":
            oracle.assert_alpha(before, alpha, sizes)
        for row in rows:
            row.fill_(7)
        assert (rooms == 7).all()

        named = [dict(enumerate(row.to(path.device).split(sizes))) for row in before]
        found = dcl.consensus(named, weighting, backend=path.backend)
        oracle.assert_consensus(
            before, torch.cat([found[i] for i in range(len(sizes))]), sizes, weighting
        )


@weightings
@dtypes
def test_a_beta_for_each_member(path, dtype, weighting):
    for members in (2, 7, 33):
        rng = random.Random(f"{members} {dtype} {weighting}")
        sizes = [*random_sizes(rng, 2000), 40]
        before = random_values(rng, members, sizes, dtype)
        before[:, -1] = -0.0  # which a blend by 0 would turn to 0.0
        betas = [0.0, 1.0, *(rng.random() for _ in range(members - 2))]
        after = path.exchange(before, sizes, betas, weighting)
        oracle.assert_exchanged(before, after, sizes, betas, weighting)


@weightings
@pytest.mark.parametrize(
    ("members", "sizes"),
    [(1024, [300, 1, 1030]), (3, [700_001, 64]), (4, [3, 17, 64] * 700)],
    ids=["1024 members", "a large layer", "2100 layers"],
)
def test_many_members_layers_or_values(path, weighting, members, sizes):
    before = torch.randn(members, sum(sizes))
    oracle.assert_exchanged(
        before, path.exchange(before, sizes, 0.1, weighting), sizes, 0.1, weighting
    )


@pytest.mark.parametrize(
    ("weighting", "consensus"),
    [("layer", [2.25, 0.75]), ("element", [2.4, 0.0]), ("uniform", [2.5, 1.5])],
)
def test_a_case_worked_by_hand(path, weighting, consensus):
    before = torch.tensor([[2.0, 0.0], [3.0, 3.0]])  # magnitudes 2 and 6, so alpha is 3/4 and 1/4
    expected = torch.tensor(consensus)
    torch.testing.assert_close(path.exchange(before, [2], 0.5, weighting), (before + expected) / 2)


@weightings
@dtypes
@pytest.mark.parametrize("members", [2, 7, 300])
def test_equal_members_do_not_change(path, weighting, dtype, members):
    row = torch.cat([torch.randn(500), torch.zeros(9), torch.randn(91) * torch.finfo(dtype).tiny])
    before = row.to(dtype).repeat(members, 1)
    assert torch.equal(path.exchange(before, [500, 9, 91], 1.0, weighting), before)
    before[0] = torch.nan
    assert torch.equal(path.exchange(before, [500, 9, 91], 1.0, weighting)[1:], before[1:])


@weightings
@pytest.mark.parametrize(("members", "beta"), [(3, 0.0), (1, 0.5)])
def test_beta_zero_or_one_member_changes_nothing(path, weighting, members, beta):
    before = random_values(random.Random(1), members, [50] * 12, torch.float32)
    after = path.exchange(before, [50] * 12, beta, weighting)
    assert torch.equal(oracle.bits(after), oracle.bits(before))
    if weighting == "layer":
        oracle.assert_alpha(before, path.alpha, [50] * 12)


def test_a_zero_layer_takes_all_of_alpha(path):
    before = torch.randn(3, 40)
    before[1] = 0
    torch.testing.assert_close(path.exchange(before, [40]), 0.9 * before)
    assert path.alpha[0, 1] == 1


def test_an_overflowing_sum_counts_as_diverged(path):
    before = torch.randn(3, 40)
    before[0] = 3e38
    after = path.exchange(before, [40])
    assert torch.equal(after[0], before[0])
    oracle.assert_exchanged(before[1:], after[1:], [40])


@pytest.mark.parametrize("weighting", ["layer", "element"])
@pytest.mark.parametrize("huge", [0, 19])
def test_a_huge_member_costs_the_others_no_precision(path, weighting, huge):
    before = torch.randn(20, 64)
    before[huge] *= 1e30
    others = [i for i in range(20) if i != huge]
    expected = oracle.exchange(before, [64], 0.1, weighting)[others].float()
    torch.testing.assert_close(path.exchange(before, [64], 0.1, weighting)[others], expected)


@weightings
def test_with_no_finite_member_nothing_is_written(path, weighting):
    before = torch.tensor([[torch.nan] * 5, [torch.inf] * 5])
    assert torch.equal(oracle.bits(path.exchange(before, [5], 0.1, weighting)), oracle.bits(before))


@halves
@pytest.mark.parametrize("scale", [1.0, -3e-5])
def test_stochastic_rounding_tracks_float64(path, dtype, scale):
    """Each step is far below half a unit in the last place, so round-to-nearest would not move."""
    before = (scale * torch.tensor([[1.0], [1.02]])).to(dtype).repeat(1, 40_000)
    flat, expected = before.to(path.device, copy=True), before[:, :1].double()
    communicator = path.communicator(flat, [40_000], beta=0.01)
    for _ in range(40):
        communicator.exchange()
        expected = oracle.exchange(expected, [1], 0.01)
    moved = flat.cpu().double().mean(1) - before[:, 0].double()
    torch.testing.assert_close(moved, expected[:, 0] - before[:, 0].double(), rtol=0.03, atol=0)


@halves
def test_every_16_bit_value_survives_a_round_trip(path, dtype):
    before = torch.arange(-(2**15), 2**15).short().view(dtype).repeat(2, 1)
    after = path.exchange(before, [2**16], 0.5, "uniform")
    assert torch.equal(oracle.bits(after[before != 0]), oracle.bits(before[before != 0]))


@halves
def test_rounding_bits_follow_the_seed_and_the_exchange_count(path, dtype):
    before = torch.randn(3, 999).to(dtype)
    assert torch.equal(path.exchange(before, [999], seed=5), path.exchange(before, [999], seed=5))
    assert not torch.equal(path.exchange(before, [999]), path.exchange(before, [999]))

    flat = before.to(path.device, copy=True)
    communicator = path.communicator(flat, [999], seed=3)
    communicator.exchange()
    first, state = flat.clone(), communicator.state_dict()
    flat.copy_(before)
    communicator.exchange()
    assert not torch.equal(flat, first)
    again = before.to(path.device, copy=True)
    resumed = path.communicator(again, [999])
    resumed.load_state_dict(state)
    resumed.exchange()
    assert torch.equal(again, flat)


@pytest.mark.parametrize("device", DEVICES)
@weightings
def test_results_do_not_depend_on_the_number_of_workers(device, weighting, threads, tuning):
    before, sizes, results = torch.randn(5, 400_000), [250_000, 10, 149_990], []
    for workers in (1, 2, 7):
        threads(workers)
        tuning.blocks = workers
        results.append(Path(device).exchange(before, sizes, 0.1, weighting))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


@pytest.mark.parametrize("device", DEVICES)
@dtypes
@pytest.mark.parametrize(
    ("members", "sizes"),
    [(2, [1] * 5000), (2, [4_000_000]), (256, [513, 40, 2000] * 5), (3, [9000] * 99)],
)
def test_extra_memory_is_bounded(device, dtype, members, sizes):
    flat = torch.empty(members, sum(sizes), dtype=dtype, device=device)
    state = dcl.Communicator.from_flat(flat, sizes)._engine.state
    extra = sum(tensor.nbytes for tensor in (*state.workspaces, *state.tables.values()))
    assert extra <= 0.01 * flat.nbytes + 32 * members * len(sizes) + 64


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@weightings
def test_a_layer_of_more_than_2_to_the_31_values(device, weighting):
    size = 2**31 + 1001
    flat = torch.empty(2, size + 8, dtype=torch.bfloat16, device=device)
    flat[0], flat[1] = 1, 3
    dcl.communicate_flat(flat, [size, 8], 1.0, weighting)
    expected = 2 if weighting == "uniform" else 1.5
    for chunk in flat.view(-1).split(1 << 28):
        assert chunk.min() >= expected - 2**-7
        assert chunk.max() <= expected + 2**-6


def test_a_long_sum_keeps_its_precision(path):
    """Adding one value many times rounds the same way at each step, so errors do not cancel."""
    before = torch.tensor([[0.1], [0.7]]).repeat(1, 60_000)
    path.exchange(before, [60_000])
    oracle.assert_alpha(before, path.alpha, [60_000])
