"""dcl.average: one ready network from any members."""

import copy
import threading
import warnings

import pytest
import torch
import torch.distributed as dist
from cases import DEVICES
from plain_loop import assert_same_state
from test_distributed import on_ranks  # noqa: F401
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import dcl_fast as dcl


def normed():
    return nn.Sequential(
        nn.Linear(4, 6),
        nn.BatchNorm1d(6),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(6, 3),
        nn.BatchNorm1d(3),
    )


def used(make=normed, count=3, device="cpu"):
    """Members that have each seen some batches."""
    models = [make().to(device) for _ in range(count)]
    for model in models:
        for _ in range(3):
            model(torch.randn(8, 4, device=device))
    return models


def mean(models, name):
    return torch.stack([model.state_dict()[name] for model in models]).mean(0)


def assert_fitted(model, x, tolerance=0.05):
    """Each BatchNorm's statistics are those of what reaches it when the network is used."""
    with torch.no_grad():
        for layer in model:
            if hasattr(layer, "running_var"):
                torch.testing.assert_close(layer.running_var, x.var(0), rtol=2 * tolerance, atol=0)
                assert ((layer.running_mean - x.mean(0)) / x.std(0)).abs().max() < tolerance
            x = layer(x)


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_the_mean_with_refitted_statistics_and_changes_nothing(device):
    models, x = used(device=device), 3 * torch.randn(2000, 4) + 2
    before, random = copy.deepcopy(models), torch.get_rng_state()
    model = dcl.average(models, TensorDataset(x, torch.zeros(2000)))
    assert torch.equal(random, torch.get_rng_state())
    assert not any(module.training or module._forward_pre_hooks for module in model.modules())
    assert (type(model), model[1].momentum) == (nn.Sequential, 0.1)
    for name, value in model.named_parameters():
        torch.testing.assert_close(value, mean(models, name))
    assert_fitted(model, x.to(device))
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same_state(models, before)
    assert all(module.training for each in models for module in each.modules())


class Endless(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        while True:
            yield from ((row, 0) for row in self.x[torch.randperm(len(self.x))])


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: TensorDataset(x),
        lambda x: DataLoader(TensorDataset(x, x), 100),
        lambda x: DataLoader([{"input": row} for row in x], 100, shuffle=True),
        lambda x: x[torch.randperm(len(x))].split([1, 1500, 499]),
        lambda x: ((part, None) for part in x[torch.randperm(len(x))].split(100)),
        Endless,
    ],
)
def test_data_in_any_form_and_sorted_by_class(form):
    x = torch.randn(2000, 4) + 5 * (torch.arange(2000) >= 1000)[:, None]
    assert_fitted(dcl.average(used(), form(x)), x)


def test_without_data_batchnorm_is_right_or_refused():
    models = used()
    with pytest.raises(ValueError, match=r"BatchNorm1d statistics do not fit .* data="):
        dcl.average(models)
    dcl.communicate(models, beta=1)  # equal weights, with the statistics of the old ones
    with pytest.raises(ValueError, match="do not fit"):
        dcl.average([model.eval() for model in models])
    for same in (models[:1], [models[0], copy.deepcopy(models[0])]):
        assert_same_state([dcl.average(same)], models[:1])
    for data in ([], torch.randn(9, 4).split(1)):
        with pytest.raises(ValueError, match="no batch of two or more"):
            dcl.average(models, data)


@pytest.mark.parametrize("wholly", [False, True])
def test_frozen_statistics_are_kept(wholly):
    (first,) = used(count=1)
    first[1].eval()
    models = used(lambda: copy.deepcopy(first))
    for model in models:
        model[0].weight.data += torch.randn(6, 4)
        if wholly:
            model.eval()
    model = dcl.average(models, x := torch.randn(2000, 4))
    assert torch.equal(model[1].running_var, first[1].running_var)
    assert_fitted(model[2:], model[:2](x))


def test_a_scripted_networks_statistics_settle():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = used(lambda: torch.jit.script(normed()))
    x = 3 * torch.randn(512, 4) + 2
    (model := normed().eval()).load_state_dict(dcl.average(models, x).state_dict())
    assert_fitted(model, x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("wrap", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_stays_1(wrap, device):
    model = dcl.average(used(lambda: wrap(nn.Linear(4, 30)), 4, device))
    assert torch.linalg.matrix_norm(model.weight, 2).item() == pytest.approx(1, abs=1e-3)


def test_an_orthogonal_weight_stays_so():
    weight = dcl.average(used(lambda: parametrizations.orthogonal(nn.Linear(4, 4)))).weight
    torch.testing.assert_close(weight @ weight.T, torch.eye(4))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_masks_counters_caches_and_ties(dtype, device):
    def make(i):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        model.register_buffer("constant", torch.tensor([0.1, torch.finfo(dtype).min], dtype=dtype))
        model.register_buffer("steps", torch.tensor(2**40 + 1 + i))
        model.register_buffer("seen", torch.tensor([True, False]))
        model.register_buffer("level", torch.tensor(float(i)))
        model.register_buffer("cache", torch.ones(i + 1), persistent=False)
        model.bias = nn.Parameter(model.mask.clone(), requires_grad=False)
        model.last = model[0].bias * 2  # an activation, which deepcopy refuses
        return model.to(device, dtype)

    models = [make(i) for i in range(3)]
    model = dcl.average(models)
    for name in ("mask", "constant", "steps", "seen", "cache", "bias"):
        torch.testing.assert_close(getattr(model, name), getattr(models[0], name), rtol=0, atol=0)
    assert model.level == 1
    assert model[1].weight is model[0].weight
    torch.testing.assert_close(model[0].weight, mean(models, "0.weight"))


@pytest.mark.parametrize("name", ["4.bias", "1.running_var"])
@pytest.mark.parametrize("fault", [torch.nan, -torch.inf])
def test_a_diverged_member_is_left_out_whole(name, fault):
    models, x = used(), torch.randn(64, 4)
    models[0].state_dict()[name][0] = fault
    assert_same_state([dcl.average(models, x)], [dcl.average(models[1:], x)])
    with pytest.raises(FloatingPointError, match="every member"):
        dcl.average(models[:1], x)


class Closed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(4, 2), nn.Parameter(torch.randn(2))
        self.apply_linear = lambda x: self.linear(x)
        self.register_forward_hook(lambda _, __, output: output * self.gain)

    def forward(self, x):
        return self.apply_linear(x)


def _compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def _compile_part(model):
    model.linear = torch.compile(model.linear, backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="eager"),
        lambda model: model.compile(backend="eager") or model,
        _compile_forward,
        _compile_part,
    ],
)
def test_compiled_members_and_closures_give_an_ordinary_network_of_its_own(wrap):
    models, x = [Closed() for _ in range(3)], torch.randn(5, 4)
    (expected := Closed()).load_state_dict({n: mean(models, n) for n in models[0].state_dict()})
    model = dcl.average([*map(wrap, models[:2]), models[2]])
    assert type(model) is Closed
    assert_same_state([model], [expected], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(model(x), expected(x))


def test_weights_that_eval_merges_and_functions_that_need_no_copy():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += self.bias[:, None] * (-1 if mode else 1)
            return super().train(mode)

    models = used(lambda: Merging(4, 2))
    expected = mean(models, "weight") + mean(models, "bias")[:, None]
    torch.testing.assert_close(dcl.average(models).weight, expected)
    (model := nn.Linear(2, 2)).pool = nn.functional.max_pool2d  # a function with a closure
    assert dcl.average([model]).pool is model.pool


def test_lora_mappings_and_state_dicts():
    from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

    base, lora = (
        nn.Sequential(nn.Linear(4, 4)),
        LoraConfig(target_modules=["0"], init_lora_weights=False),
    )
    models = [get_peft_model(copy.deepcopy(base), lora) for _ in range(3)]
    adapters = [get_peft_model_state_dict(model) for model in models]
    expected = {name: (adapters[1][name] + adapters[2][name]) / 2 for name in adapters[0]}
    next(iter(adapters[0].values()))[0, 0] = torch.inf
    torch.testing.assert_close(dcl.average(adapters), expected)
    torch.testing.assert_close(get_peft_model_state_dict(dcl.average(models)), expected)
    for make in (normed, lambda: parametrizations.spectral_norm(nn.Linear(4, 4))):
        with pytest.raises(ValueError, match="load the members into modules"):
            dcl.average([model.state_dict() for model in used(make)])


def _locked():
    (model := nn.Linear(2, 2)).lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("models", "data", "message"),
    [
        (normed(), None, "expected a list of members"),
        ([], None, "no members"),
        ([normed(), {}], None, "all be modules, or all mappings"),
        ([nn.Linear(2, 2), nn.Linear(2, 3)], None, r"'weight' is .*\[2, 2\] in member 0"),
        ([nn.Linear(2, 2, False), nn.Linear(2, 2)], None, "'bias' is missing in member 0"),
        ([{"a": torch.ones(1)}], torch.ones(1), "cannot be run through mappings"),
        ([normed()], (torch.ones(8, 4), torch.ones(8)), "pass a TensorDataset"),
        ([_locked()], None, "copy of a member, which failed"),
    ],
)
def test_bad_input_is_named(models, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dcl.average(models, data)


def _across(rank, group):
    models, x = used(count=4), 3 * torch.randn(3000, 4) + 2
    models[0][0].weight.data[0] = torch.nan  # all that rank 0 has
    alone = [dist.new_group([each]) for each in range(2)][rank]
    mine = models[1:] if rank else [models[0]]
    wrapped = [DistributedDataParallel(model, process_group=alone) for model in mine]
    model = dcl.average(wrapped, x[:500] if rank else x[500:], group)
    torch.testing.assert_close(model[4].weight, mean(models[1:], "4.weight"))
    assert_fitted(model, x)
    dist.all_gather_object(both := [None, None], model)
    assert_same_state(both[:1], both[1:])
    with pytest.raises(ValueError, match="do not fit"):
        dcl.average(mine, group=group)
    with pytest.raises(ValueError, match="'bias' is missing in member 0"):
        dcl.average([nn.Linear(2, 2, bool(rank))], group=group)
    assert dcl.average([{"a": torch.tensor(2.0 * rank)}], group=group) == {"a": 1}


def test_across_ranks(on_ranks):  # noqa: F811
    on_ranks(2, _across)
