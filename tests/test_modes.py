"""Which modules train in training mode, and how modes are switched."""

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_same_state
from small_jobs import create_trainer, make_mlp, make_vectors
from torch import nn


def make_block(is_trainable):
    block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())
    return block.requires_grad_(is_trainable)


def list_modes(block):
    return [module.training for module in block.modules()]


@pytest.mark.parametrize(
    ("make_model", "expected_modes"),
    [
        (lambda: nn.Sequential(make_block(False).eval(), make_mlp()), [False] * 4),
        (lambda: nn.Sequential(make_block(False), make_mlp()), [True] * 4),
        (lambda: nn.Sequential(make_block(True).eval(), make_mlp()), [True, True, False, True]),
        (lambda: nn.Sequential(make_block(True), make_mlp()).eval(), [True] * 4),
        (lambda: nn.Sequential(make_block(False), make_mlp()).eval(), [True, True, False, True]),
    ],
)
def test_modes_during_and_after_a_fit(make_model, expected_modes):
    observed = []
    trainer = create_trainer(
        make_model, callbacks=[lambda trainer, _: observed.append(list_modes(trainer.models[1][0]))]
    )
    for _ in range(2):
        trainer.fit(make_vectors(16), make_vectors(8), epochs=1)
        assert observed.pop() == list_modes(trainer.models[1][0]) == expected_modes
        trainer.models[1].eval()  # as for the user's own evaluation
    assert trainer.models[1][0][1].num_batches_tracked == (4 if expected_modes[2] else 0)


def test_dropout_left_in_eval_mode_stays_so():
    trainer = create_trainer(lambda: make_mlp(nn.Dropout().eval(), nn.Dropout()))
    trainer.fit(make_vectors(16), make_vectors(8), epochs=1)
    assert [layer.training for layer in trainer.models[0][1:3]] == [False, True]


def test_subtree_that_is_unfrozen_between_fits_trains_in_training_mode():
    trainer = create_trainer(lambda: nn.Sequential(make_block(False).eval(), make_mlp()))
    trainer.fit(make_vectors(16), epochs=1)
    for model in trainer.models:
        model.requires_grad_()
    trainer.fit(make_vectors(16), epochs=1)
    assert list_modes(trainer.models[0][0]) == [True, True, False, True]


def test_lora_on_a_pretrained_model_trains_with_dropout(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)

    def make_model():
        lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(transformers.GPT2LMHeadModel.from_pretrained(tmp_path), lora)

    samples = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 6))]
    (trainer := create_trainer(make_model, 2)).fit(samples, samples, steps=2)
    modules = dict(trainer.models[1].get_base_model().named_modules())
    assert modules["transformer.h.0"].training  # which activation checkpointing requires
    assert {module.training for module in modules.values() if isinstance(module, nn.Dropout)} == {
        True
    }


class MergingAdapter(nn.Module):
    """Adds its low-rank update to the frozen weight in eval mode, in place or by assignment."""

    def __init__(self, assigns_data):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8) / 3, requires_grad=False)
        self.down, self.up = nn.Parameter(torch.randn(2, 8) / 3), nn.Parameter(torch.zeros(8, 2))
        self.assigns_data, self.is_merged = assigns_data, False

    @torch.no_grad()
    def train(self, mode=True):
        if self.is_merged == mode:
            update = self.up @ self.down * (-1 if mode else 1)
            if self.assigns_data:
                self.weight.data = self.weight + update
            else:
                self.weight.add_(update)
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return F.linear(
            inputs, self.weight if self.is_merged else self.weight + self.up @ self.down
        )


@pytest.mark.parametrize("schedule", ["sequential", "vmap"])
@pytest.mark.parametrize("assigns_data", [False, True])
def test_overridden_train_method_is_called_in_both_directions(schedule, assigns_data):
    def make_model():
        return make_mlp(MergingAdapter(assigns_data))

    validated = create_trainer(make_model, schedule=schedule)
    record = validated.fit(make_vectors(), make_vectors(16), epochs=3)[-1]
    (unvalidated := create_trainer(make_model, schedule="sequential")).fit(make_vectors(), epochs=3)
    assert validated.summary["schedule"] == schedule
    assert_same_state(validated.models, unvalidated.models, rtol=1e-4, atol=1e-5)
    inputs, targets = make_vectors(16).tensors
    expected = [F.cross_entropy(model(inputs), targets).item() for model in validated.models]
    assert record["val_loss"] == pytest.approx(expected, rel=1e-4)
