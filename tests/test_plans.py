"""`communicate` keeps a plan for members that it sees again: never a stale one, and no member."""

import copy
import gc
import weakref

import pytest
import torch
from cases import DEVICES, flattened, small_models
from test_embedding import CHANGES
from torch import nn

import dcl_fast as dcl
from dcl_fast.exchange import plans, watch

devices = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _no_plans():
    plans._plans.clear()
    plans._seen.clear()


def planned(models, **options):
    for _ in range(2):
        dcl.communicate(models, **options)
    assert len(plans._plans) == 1
    return models


def assert_as_a_first_call(models, **options):
    """Mappings are planned at each call."""
    named = [{n: p for n, p in m.named_parameters() if p.requires_grad} for m in models]
    copies = [{name: p.detach().clone() for name, p in each.items()} for each in named]
    expected = dcl.communicate(copies, seed=3, **options)
    torch.testing.assert_close(dcl.communicate(models, seed=3, **options), expected)
    torch.testing.assert_close(named, copies, rtol=1e-6, atol=1e-7)


@devices
def test_a_kept_plan_follows_the_arguments(device):
    models = planned(small_models(3, device, torch.bfloat16))
    (kept,) = plans._plans.values()
    for beta in (0.3, [0.0, 0.5, 1.0], 0.0, [0.1, 0.0, 0.2]):
        assert_as_a_first_call(models, beta=beta)
    assert list(plans._plans.values()) == [kept]
    for options in ({"weighting": "element"}, {"include": "4.*"}, {"include": ["0.*", "1.*"]}):
        for _ in range(3):
            assert_as_a_first_call(models, **options)
    assert_as_a_first_call(models[::-1], beta=[0.0, 0.5, 1.0])


@devices
@pytest.mark.parametrize(
    "dlpack", [watch.DLPACK_EXCHANGE_API, 1], ids=["as installed", "no usable dlpack"]
)
@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_plan_is_never_stale(device, change, dlpack, monkeypatch):
    monkeypatch.setattr(watch, "DLPACK_EXCHANGE_API", dlpack)
    models = planned(small_models(3, device))
    for model in models:
        CHANGES[change](model)
    gc.collect()
    for _ in range(2):
        assert_as_a_first_call(models)


def test_a_renamed_layer_and_a_changed_predicate_are_noticed():
    models, wanted = planned(small_models(2)), {"0.weight"}
    for _ in range(3):
        dcl.communicate(models, include=wanted.__contains__)
    wanted.add("4.bias")
    assert len(dcl.communicate(models, include=wanted.__contains__)) == 2
    models[1][4]._parameters["offset"] = models[1][4]._parameters.pop("bias")
    with pytest.raises(ValueError, match="members differ"):
        dcl.communicate(models)


def test_autograd_sees_the_writes_of_a_kept_plan():
    models = planned([nn.Linear(2, 2) for _ in range(2)])
    loss = models[1].weight.square().sum()
    dcl.communicate(models)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@devices
def test_a_kept_plan_keeps_nothing_alive(device):
    models = small_models(3, device)
    models[0][0].weight.register_hook(lambda gradient, model=models[0]: gradient)
    models[0].register_forward_hook(lambda *_, model=models[0]: None)
    planned(models)
    memory = weakref.ref(models[1][0].weight.untyped_storage())
    models[1].double()
    assert memory() is None
    first = weakref.ref(models.pop(0))
    gc.collect()
    assert first() is None
    assert not plans._plans


def test_few_plans_are_kept_and_none_for_members_seen_once():
    models = [nn.Linear(2, 2) for _ in range(30)]
    for other in models[1:]:
        dcl.communicate([models[0], other])
    assert not plans._plans
    for other in models[1:]:
        for _ in range(2):
            dcl.communicate([models[0], other])
    assert len(plans._plans) == plans._MOST_PLANS
    before, copies = flattened(models)[0], copy.deepcopy(models)
    dcl.communicate([copies[0], copies[-1]])
    assert torch.equal(flattened(models)[0], before)
