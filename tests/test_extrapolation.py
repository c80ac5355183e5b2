"""Extrapolation and its edges, on every path, against the float64 oracle."""

import copy
import io
import random

import oracle
import pytest
import torch
from cases import DEVICES, DTYPES, Path, flattened, random_moves, random_sizes, small_models
from torch import nn

import dcl_fast as dcl

weightings = pytest.mark.parametrize("weighting", ["layer", "uniform"])
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)
TIGHT = {"beta": 1, "every": 2, "extrapolate": True}


class Flat:
    """Flat members that have had one exchange, at `start`."""

    def __init__(self, path, members, start, sizes=None, weighting="layer"):
        self.sizes, self.weighting = sizes or [len(start)], weighting
        self.values = start.repeat(members, 1).to(path.device)
        self.communicator = path.communicator(self.values, self.sizes, weighting=weighting, **TIGHT)
        self.communicator.exchange()

    def exchange(self, values):
        self.values.copy_(values)
        self.communicator.exchange()
        return self.values.cpu().clone()

    def stepped(self, length=0.01):
        return (self.values.cpu() + length * torch.randn(self.values.shape)).to(self.values.dtype)

    def assert_stretches(self, values):
        state = self.communicator.state_dict()
        previous, usual = torch.cat(list(state["previous"].values())), [*state["usual"].values()]
        after = self.exchange(values)
        oracle.assert_extrapolated(previous, values, after, self.sizes, self.weighting, usual)
        plain = oracle.exchange(values, self.sizes, 1, self.weighting)
        alive = after.isfinite().all(1)
        assert (after - previous.cpu())[alive].norm() > 1.2 * (plain - previous.cpu())[alive].norm()

    def assert_averages(self, values):
        oracle.assert_exchanged(values, self.exchange(values), self.sizes, 1, self.weighting)


@weightings
@dtypes
def test_random_layouts_and_moves(path, tuning, dtype, weighting):
    for seed in range(10):
        rng = random.Random(f"{seed} {dtype} {weighting}")
        members = rng.choice((2, 3, 4, 7, 8, 9, 33, 100))
        sizes = random_sizes(rng, 100_000 // members)
        tuning.item_bytes, tuning.lag_bytes = rng.choice((-1, 512, 8192)), rng.choice((-1, 0))
        previous, before = random_moves(rng, members, sizes, dtype)
        flat = Flat(path, members, previous, sizes, weighting)
        common = oracle.assert_extrapolated(
            previous, before, flat.exchange(before), sizes, weighting
        )
        kept = torch.cat(list(flat.communicator.state_dict()["previous"].values())).cpu()
        torch.testing.assert_close(kept, common, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("weighting", "previous", "members", "expected"),
    [
        # The moves are (3, 4) and (3, -4), so the gain is 5 / 3.
        ("uniform", [1.0, 1.0], [[4.0, 5.0], [4.0, -3.0]], [6.0, 1.0]),
        # Alpha is 3/4 and 1/4, so the consensus is 3: no move, and then one of 2 against 1 and 5.
        ("layer", [0.0, 3.0], [[0.0, 2.0], [0.0, 6.0]], [0.0, 3.0]),
        ("layer", [0.0, 1.0], [[0.0, 2.0], [0.0, 6.0]], [0.0, 1 + 13**0.5]),
    ],
)
def test_cases_worked_by_hand(path, weighting, previous, members, expected):
    flat = Flat(path, 2, torch.tensor(previous), weighting=weighting)
    torch.testing.assert_close(flat.exchange(torch.tensor(members)), torch.tensor([expected] * 2))


@weightings
@pytest.mark.parametrize("length", [1e-4, 0.3], ids=["even shares", "uneven shares"])
def test_a_large_layer_over_several_exchanges(path, weighting, length):
    flat = Flat(path, 5, torch.randn(300_011), [300_000, 11], weighting)
    for _ in range(3):
        flat.assert_stretches(flat.stepped(length * torch.linspace(1, 3, 5)[:, None]))


@weightings
def test_the_first_exchange_is_a_plain_one(path, weighting):
    before = torch.randn(4, 500)
    flat = before.to(path.device, copy=True)
    path.communicator(flat, [490, 10], weighting=weighting, **TIGHT).exchange()
    oracle.assert_exchanged(before, flat, [490, 10], 1, weighting)


@weightings
@dtypes
@pytest.mark.parametrize("members", [1, 2, 7, 300])
def test_equal_members_do_not_change_whether_or_not_they_moved(path, weighting, dtype, members):
    flat = Flat(path, members, torch.randn(3000).to(dtype), [2990, 9, 1], weighting)
    for length in (0.05, 0, 0.05, 30):
        before = flat.stepped(length)[:1].repeat(members, 1)
        assert torch.equal(flat.exchange(before), before)


@weightings
def test_a_consensus_that_did_not_move_stays(path, weighting):
    start, move = torch.randn(400).sign() + 0.1 * torch.randn(400), 0.01 * torch.randn(400)
    move -= start.sign() * (start.sign() * move).mean()  # so that both have one magnitude
    flat = Flat(path, 2, start, weighting=weighting)
    torch.testing.assert_close(flat.exchange(torch.stack([start + move, start - move]))[0], start)


@weightings
def test_a_diverged_member_is_left_out_of_its_layer(path, weighting):
    flat = Flat(path, 5, torch.randn(900), [600, 300], weighting)
    for spoilt in (torch.nan, torch.inf):
        before = flat.stepped()
        before[0, 17] = spoilt
        flat.assert_stretches(before)
    kept = flat.communicator.state_dict()["previous"]
    nothing = torch.full((5, 900), torch.nan)
    assert flat.exchange(nothing).isnan().all()
    torch.testing.assert_close(flat.communicator.state_dict()["previous"], kept, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_stretch_is_rounded_without_bias(path, dtype):
    last_place = torch.finfo(dtype).eps
    flat = Flat(path, 4, torch.ones(80_000, dtype=dtype), weighting="uniform")
    # In each value one member rises by a last place: the consensus by a quarter, with a gain of 2.
    before = 1 + last_place * torch.eye(4).repeat(1, 20_000)
    moved = flat.exchange(before.to(dtype)).double() - 1
    assert float(moved.mean()) == pytest.approx(last_place / 2, rel=0.02)


def test_float16_is_not_stretched_to_infinity(path):
    flat = Flat(path, 2, torch.tensor([65000.0, 0.0]).half(), weighting="uniform")
    after = flat.exchange(torch.tensor([[65504.0, 2000.0], [65504.0, -2000.0]]).half())
    assert after.tolist() == [[65504, 0]] * 2


EDITS = {
    "all load one checkpoint": lambda x: x.copy_(torch.randn(x.shape[1])),
    "each loads its own": lambda x: x.copy_(torch.randn(x.shape)),
    "one is replaced": lambda x: x[1].copy_(torch.randn(x.shape[1])),
    "all are pruned": lambda x: x.masked_fill_(x.abs() < 0.5, 0),
    "each is perturbed": lambda x: x.add_(0.2 * torch.randn(x.shape)),
}


@weightings
@pytest.mark.parametrize("members", [2, 64])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edits_are_not_stretched_and_training_then_is_again(path, weighting, members, edit):
    flat = Flat(path, members, torch.randn(1000), weighting=weighting)
    flat.assert_stretches(flat.stepped(0.005))
    edit(before := flat.values.cpu().clone())
    flat.assert_averages(before + 0.005 * torch.randn(before.shape))
    EDITS["one is replaced"](before := flat.stepped(0.005))
    flat.assert_averages(before)
    flat.assert_stretches(flat.stepped(0.005))


def test_an_edit_before_any_move_is_known(path):
    flat = Flat(path, 4, torch.randn(1000))
    EDITS["one is replaced"](before := flat.stepped())
    flat.assert_averages(before)


def test_a_much_higher_rate_is_soon_stretched_again(path):
    flat = Flat(path, 4, torch.randn(1000))
    flat.assert_stretches(flat.stepped(1e-4))
    for _ in range(4):
        flat.assert_averages(flat.stepped(0.01))
    flat.assert_stretches(flat.stepped(0.01))


def test_forget_covers_an_edit_as_small_as_a_step(path):
    flat = Flat(path, 4, torch.randn(1000))
    flat.assert_stretches(flat.stepped())
    flat.communicator.forget()
    flat.assert_averages(flat.stepped())
    flat.assert_stretches(flat.stepped())


@pytest.mark.parametrize("device", DEVICES)
def test_results_do_not_depend_on_the_number_of_workers(device, threads, tuning):
    start, results = torch.randn(400_000), []
    before = start + torch.randn(5, 400_000) * torch.tensor([1e-4, 0.3]).repeat_interleave(200_000)
    for workers in (1, 2, 7):
        threads(workers)
        tuning.blocks = workers
        results.append(Flat(Path(device), 5, start, [200_000, 10, 199_990]).exchange(before))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


@dtypes
def test_its_only_large_state_is_one_model(dtype):
    flat = torch.empty(8, 1_000_000, dtype=dtype)
    state = dcl.Communicator.from_flat(flat, [900_000, 100_000], **TIGHT)._engine.state
    assert sum(tensor.nbytes for tensor in state.tensors()) <= flat[0].nbytes + 0.01 * flat.nbytes


@torch.no_grad()
def step(models, seed):
    generator = torch.Generator().manual_seed(seed)
    for parameter in (p for model in models for p in model.parameters() if p.requires_grad):
        parameter += 0.01 * torch.randn(parameter.shape, generator=generator).to(parameter)


def met(path, **options):
    models = small_models(4, path.device, **options)
    communicator = dcl.Communicator(models, backend=path.backend, **TIGHT)
    communicator.exchange()
    return models, communicator


@pytest.mark.parametrize("fused", [False, True])
def test_a_load_as_small_as_a_step_is_not_stretched(fused):
    models = [nn.Linear(50, 20) for _ in range(4)]
    optimizer = torch.optim.SGD([p for m in models for p in m.parameters()], 0.01, fused=fused)
    communicator = dcl.Communicator(models, **TIGHT)
    for exchange in range(12):
        previous, earlier = flattened(models)[0][0], copy.deepcopy(models[0].state_dict())
        for second in (False, True):
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
            if second and exchange in (2, 5, 6):
                models[1].load_state_dict(earlier)
            if exchange >= 8:  # from now on a part of every step
                models[0].bias.detach().clamp_(-1, 1)
            before, sizes = flattened(models)
            communicator.step()
        if exchange in (0, 2, 5, 6, 8, 9, 10):
            oracle.assert_exchanged(before, flattened(models)[0], sizes, 1)
        else:
            oracle.assert_extrapolated(previous, before, flattened(models)[0], sizes)


def test_moved_and_reordered_parameters_keep_their_previous_values(path):
    models, communicator = met(path)
    for seed, change in enumerate(
        (
            lambda: [model.to(memory_format=torch.channels_last) for model in models],
            lambda: models[1].to(memory_format=torch.contiguous_format),
            lambda: [model.double() for model in models],
        )
    ):
        change()
        previous = flattened(models)[0][0]
        step(models, seed)
        before, sizes = flattened(models)
        communicator.exchange()
        oracle.assert_extrapolated(previous, before, flattened(models)[0], sizes)


def test_a_layer_that_joins_later_starts_with_a_plain_exchange(path):
    models, communicator = met(path)
    for model in models:
        model[4].requires_grad_(False)
    communicator.exchange()
    for model in models:
        model[4].requires_grad_(True)
    for joining in (85, 0):
        previous = flattened(models)[0][0]
        previous[len(previous) - joining :] = torch.nan
        step(models, joining)
        before, sizes = flattened(models)
        communicator.exchange()
        oracle.assert_extrapolated(previous, before, flattened(models)[0], sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("through", ["state_dict", "deepcopy"])
def test_a_resume_between_exchanges_is_exact(path, dtype, through):
    models, communicator = met(path, dtype=dtype)
    for seed in range(3):
        step(models, seed)
        communicator.step()
    if through == "deepcopy":
        twins, resumed = copy.deepcopy((models, communicator))
    else:
        torch.save(communicator.state_dict(), file := io.BytesIO())
        twins = [model.requires_grad_(False) for model in copy.deepcopy(models)]
        resumed = dcl.Communicator(twins, backend=path.backend, **TIGHT)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for twin in twins:  # as a callback does, once the state is loaded
            twin.requires_grad_(True).to(memory_format=torch.channels_last)
            twin.to(memory_format=torch.contiguous_format)
    for each, exchanging in ((models, communicator), (twins, resumed)):
        for seed in range(3, 8):
            step(each, seed)
            exchanging.step()
    assert torch.equal(flattened(twins)[0], flattened(models)[0])


def test_states_of_format_1_and_of_other_members(path):
    flat = Flat(path, 3, torch.randn(100))
    with pytest.raises(ValueError, match=r"layer '0' has shape \(99,\), and theirs has \(100,\)"):
        flat.communicator.load_state_dict(Flat(path, 3, torch.randn(99)).communicator.state_dict())
    flat.assert_stretches(flat.stepped())
    flat.communicator.load_state_dict({"format": 1, "steps": 7, "exchanges": 0, "seed": 0})
    flat.assert_averages(flat.stepped())
    assert flat.communicator.step()


def test_it_can_be_switched_between_exchanges(path):
    flat = Flat(path, 3, torch.randn(100))
    flat.communicator.extrapolate = False
    assert flat.communicator.state_dict() == {"format": 1, "steps": 0, "exchanges": 1, "seed": 0}
    flat.assert_averages(flat.stepped())
    flat.communicator.extrapolate = True
    flat.assert_averages(flat.stepped())
    flat.assert_stretches(flat.stepped())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs beta=1, got 0.1: it measures the members' moves from common weights"),
        ({"beta": [1, 0.5]}, "needs beta=1"),
        ({"beta": lambda steps: 1}, "needs beta=1, got a function"),
        ({"beta": 1, "weighting": "element"}, "cannot serve weighting='element': that consensus"),
    ],
)
def test_other_blends_are_refused(options, message):
    models = [nn.Linear(2, 2) for _ in range(2)]
    with pytest.raises(ValueError, match=message):
        dcl.Communicator(models, extrapolate=True, **options)
    plain = dcl.Communicator(models, **options)
    with pytest.raises(ValueError, match=message):
        plain.extrapolate = True
    tight = dcl.Communicator(models, **TIGHT)
    with pytest.raises(ValueError, match="needs beta=1"):
        tight.beta = 0.5
    assert (plain.extrapolate, tight.beta) == (False, 1)
