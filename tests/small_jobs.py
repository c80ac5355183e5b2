"""Small networks and data for the Trainer's tests, and a comparison with eager execution."""

import pytest
import torch
from plain_loop import assert_same_state
from torch import nn
from torch.utils.data import TensorDataset

import dcl_fast as dcl


def make_vectors(count=44):
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(count))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def make_mlp(*middle_layers):
    return nn.Sequential(nn.Linear(6, 8), *middle_layers, nn.Tanh(), nn.Linear(8, 3))


class CustomModel(nn.Module):
    """A user's class, which applies `function(self, hidden)` between two layers. Each keyword
    argument is the factory of an attribute."""

    def __init__(self, function, **attribute_factories):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(6, 8), nn.Linear(8, 3), function
        for name, factory in attribute_factories.items():
            setattr(self, name, factory())

    def forward(self, inputs):
        return self.last(self.function(self, self.first(inputs)))


def create_trainer(make_model=make_mlp, members=3, **options):
    defaults = {"batch_size": 8, "every": 4, "device": "cpu", "progress": False}
    return dcl.Trainer(make_model, members, **defaults | options)


def get_selection_reason(trainer):
    return trainer.components.selector.reason


def assert_matches_sequential(
    make_model=make_mlp,
    expected_schedule="vmap",
    data=None,
    reset=lambda: None,
    fit=None,
    **options,
):
    """Fit under `options` and under the sequential schedule, and return the first Trainer.

    `expected_schedule` is the one that must have run last; None means any but vmap.
    """
    trainers = []
    for schedule in (options.pop("schedule", "auto"), "sequential"):
        reset()
        trainers.append(create_trainer(make_model, schedule=schedule, **options))
        trainers[-1].fit(data or make_vectors(), data or make_vectors(16), epochs=2, **fit or {})
    actual, expected = trainers
    if expected_schedule:
        assert actual.summary["schedule"] == expected_schedule, get_selection_reason(actual)
    else:
        assert actual.summary["schedule"] != "vmap"
    assert_same_state(actual.models, expected.models, rtol=1e-3, atol=1e-5)
    for name in ("lr", "train_loss", "val_loss"):
        assert actual.history[-1][name] == pytest.approx(expected.history[-1][name], rel=1e-4)
    assert list_learning_rates(actual) == list_learning_rates(expected)
    return actual


def list_learning_rates(trainer):
    return [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]
