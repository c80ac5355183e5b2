"""A checkpoint's keys are those of the schema, whatever the names in the code are."""

import shutil
from pathlib import Path
from typing import get_type_hints

import pytest
import torch
from plain_loop import assert_same_state
from small_jobs import create_trainer, make_vectors
from torch import nn
from torch.utils.data import TensorDataset

import dcl_fast as dcl
from dcl_fast.checkpoint import schema
from dcl_fast.checkpoint.files import load_checkpoint

STORED = Path(__file__).parent / "stored"


def assert_matches_schema(checkpoint):
    member, rank = checkpoint["members"][0], checkpoint["ranks"][0]
    for state, state_class in (
        (checkpoint, schema.Checkpoint),
        (checkpoint["position"], schema.PositionState),
        (checkpoint["coupling"], schema.CouplingState),
        (member, schema.MemberState),
        (member["divergence"], schema.DivergenceState),
        (rank, schema.RankState),
    ):
        assert state.keys() == get_type_hints(state_class).keys()
    assert rank["executor"].keys() == {"name", "reason", "job_key", "options", "restart_count"}
    assert checkpoint["format"] == schema.FORMAT


def test_new_checkpoint_matches_the_schema(tmp_path):
    trainer = create_trainer(callbacks=[dcl.EarlyStopping(), lambda trainer, record: None])
    trainer.fit(make_vectors(), make_vectors(16), epochs=1, out=tmp_path)
    checkpoint = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert_matches_schema(checkpoint)
    assert list(checkpoint["ranks"][0]["callbacks"]) == ["EarlyStopping 1", "function 1"]


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/checkpoint.pt")), ids=lambda p: p.parent.name
)
def test_migrated_checkpoint_matches_the_schema(path):
    assert torch.load(path)["format"] < schema.FORMAT
    assert_matches_schema(load_checkpoint(path))


class ExchangeCounter(dcl.Callback):
    state_key = "StepCounter"  # its class name when the stored run was written
    count = 0

    def on_exchange(self, trainer):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def fit_with_dropout(output_directory, step_count):
    """0.2.0 wrote traced-fit-format-2 with this job, and stopped after 8 steps."""

    def make_model():
        model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.25), nn.Tanh(), nn.Linear(4, 2))
        for index, weight in enumerate(model.parameters()):
            weight.data = (torch.arange(weight.numel()) + index + 1.0).cos().view_as(weight)
        return model

    inputs = torch.linspace(-2, 2, 88).sin().view(44, 2)
    data = TensorDataset(inputs, (inputs.prod(1) > 0.3).long())
    trainer = create_trainer(make_model, every=None, callbacks=[ExchangeCounter()])
    trainer.fit(data, steps=step_count, out=output_directory, resume=True)
    return trainer


def test_traced_run_of_format_2_resumes_with_its_masks_coupling_and_callback_state(tmp_path):
    directory = shutil.copytree(STORED / "traced-fit-format-2", tmp_path / "stored")
    resumed, unbroken = fit_with_dropout(directory, 12), fit_with_dropout(tmp_path / "new", 12)
    assert resumed.summary["schedule"] == "vmap"
    assert resumed.summary["coupling"] == unbroken.summary["coupling"]
    assert resumed.callbacks[0].count == unbroken.callbacks[0].count == 7
    assert_same_state(resumed.models, unbroken.models, rtol=1e-5, atol=1e-6)


def test_subclass_does_not_inherit_a_state_key():
    class PatientStopping(dcl.EarlyStopping):
        pass

    assert PatientStopping.state_key == "PatientStopping"
