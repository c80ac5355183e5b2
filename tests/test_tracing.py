"""A traced step computes what the members' own code does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from cases import DEVICES
from plain_loop import assert_same_state, make_images
from small_jobs import (
    CustomModel,
    assert_matches_sequential,
    create_trainer,
    make_mlp,
    make_vectors,
)
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.optim import AdamW, lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from dcl_fast.data.tensor_data import TensorData
from dcl_fast.execution import presets
from dcl_fast.execution.tracing.random import StatelessRandomMode


class CausalTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 8, padding_idx=0), nn.Linear(8, 7)
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(5))
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.encoder(self.embedding(tokens), self.mask)).transpose(1, 2)


class GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        return inputs.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


def make_hooked_model():
    model = make_mlp()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    return model


def fill_new_tensor(model, hidden):
    result = torch.zeros(len(hidden), 8)
    result[:, :4] = hidden[:, 4:]
    return result


def run_rnn(model, hidden):
    return model.rnn(hidden[None].expand(2, -1, -1))[0][1]


SHARED_BACKBONE = nn.Linear(6, 6).requires_grad_(False)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_mlp(nn.BatchNorm1d(8), nn.ReLU(True)),
        lambda: make_mlp(nn.BatchNorm1d(8).eval()),
        lambda: make_mlp(nn.LayerNorm(8), nn.GELU(), nn.GroupNorm(2, 8), nn.PReLU()),
        lambda: make_mlp(nn.Linear(8, 8).requires_grad_(False)),
        lambda: make_mlp(layer := nn.Linear(8, 8), nn.SiLU(), layer),
        lambda: make_mlp(register_parametrization(nn.Linear(8, 8), "weight", nn.Tanh())),
        lambda: nn.Sequential(SHARED_BACKBONE, make_mlp()),
        lambda: CustomModel(lambda m, x: x, unused=lambda: nn.Linear(2, 2)),
        lambda: CustomModel(lambda m, x: x * m.scale, scale=lambda: torch.arange(8.0) / 8),
        lambda: CustomModel(lambda m, x: x * torch.tensor([0.5, 2.0] * 4)),
        lambda: CustomModel(run_rnn, rnn=lambda: nn.GRU(8, 8)),
        lambda: CustomModel(run_rnn, rnn=lambda: nn.LSTM(8, 8)),
        lambda: CustomModel(lambda m, x: GradientReversal.apply(x)),
        lambda: CustomModel(lambda m, x: checkpoint(torch.sin, x, use_reentrant=False)),
        lambda: CustomModel(fill_new_tensor),
        lambda member: CustomModel(lambda m, x: x, name=lambda: f"member {member}"),
        make_hooked_model,
    ],
)
def test_user_model_is_batched(make_model):
    assert_matches_sequential(make_model)


class ShiftedTokens(TensorData):
    """Its inputs and targets are overlapping views, with gaps between their rows."""

    def get_batch(self, keys):
        (tokens,) = super().get_batch(keys)
        return tokens[:, :-1], tokens[:, 1:]


@pytest.mark.parametrize("schedule", ["vmap", "traced"])
def test_batches_with_gaps_between_their_rows(schedule):
    data = ShiftedTokens(torch.randint(7, (24, 6)))
    assert_matches_sequential(CausalTransformer, schedule, data, schedule=schedule)


def test_attention_with_a_mask_and_tied_embeddings_is_batched():
    tokens = torch.randint(7, (24, 6))
    data = TensorDataset(tokens[:, :-1], tokens[:, 1:])
    assert_matches_sequential(CausalTransformer, data=data, clip_grad_norm=1)


def test_gpt2_is_batched():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0)
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 6))]
    assert_matches_sequential(lambda: transformers.GPT2LMHeadModel(config), data=data)


def pad_samples(samples):
    sequences, targets = zip(*samples, strict=True)
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True), torch.stack(targets)


class MeanPooling(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).mean(1)


@pytest.mark.parametrize(("long_indices", "expected_schedule"), [(range(44), None), ([21], "vmap")])
def test_batches_of_unequal_shapes(long_indices, expected_schedule):
    data = [
        (inputs.repeat(1 + index if index in long_indices else 1, 1), target)
        for index, (inputs, target) in enumerate(make_vectors())
    ]
    options = {"optimizer": AdamW, "fit": {"collate_fn": pad_samples}}
    assert_matches_sequential(lambda: MeanPooling(6, 3), expected_schedule, data, **options)


def make_noisy_model():
    return CustomModel(lambda m, x: m.dropout(x) + torch.randn_like(x) / 9, dropout=nn.Dropout)


def test_run_with_dropout_resumes_exactly_from_any_step(tmp_path):
    def make_scheduler(optimizer):
        parts = lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)
        return lr_scheduler.SequentialLR(optimizer, parts, [3])

    create = partial(
        create_trainer, make_noisy_model, optimizer=AdamW, scheduler=make_scheduler, every=5
    )
    (unbroken := create()).fit(make_vectors(), make_vectors(16), steps=14)
    for steps in (2, 6, 11, 14):
        resumed = create()
        resumed.fit(make_vectors(), make_vectors(16), steps=steps, out=tmp_path, resume=True)
    assert unbroken.summary["schedule"] == resumed.summary["schedule"] == "vmap"
    assert_same_state(resumed.models, unbroken.models)
    assert resumed.history[-1]["val_loss"] == unbroken.history[-1]["val_loss"]


def test_members_draw_their_own_masks_however_they_are_grouped():
    trainers = []
    for member_count, schedule in ((2, "traced"), (5, "vmap")):
        options = {"beta": 0, "shared_init": True, "shared_batches": True}
        trainers.append(
            create_trainer(make_noisy_model, member_count, schedule=schedule, **options)
        )
        trainers[-1].fit(make_vectors(16), epochs=1)
        assert trainers[-1].summary["schedule"] == schedule
    assert_same_state(trainers[0].models, trainers[1].models[:2], rtol=1e-4, atol=1e-6)
    assert len({model.first.weight.sum().item() for model in trainers[1].models}) == 5


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (lambda x: F.dropout(x, 0.2), 1, 0.25),
        (lambda x: torch.native_dropout(x, 0.2, True)[0], 1, 0.25),
        (lambda x: torch.bernoulli(x * 0.3), 0.3, 0.21),
        (lambda x: torch.rand(len(x)), 0.5, 1 / 12),
        (lambda x: torch.rand(len(x), dtype=torch.bfloat16), 0.5, 1 / 12),
        (lambda x: x.clone().uniform_(2, 4), 3, 1 / 3),
        (lambda x: torch.randn_like(x), 0, 1),
        (lambda x: x.clone().normal_(2, 0.5), 2, 0.25),
        (lambda x: torch.randint(3, 7, x.shape), 4.5, 1.25),
        (lambda x: torch.randperm(len(x)) / len(x), 0.5, 1 / 12),
    ],
)
def test_stateless_draws_have_their_distribution_and_are_independent(draw, mean, variance):
    samples = []
    for seed in (0, 1):
        with StatelessRandomMode(torch.tensor(seed, dtype=torch.int32)):
            samples += [draw(torch.ones(100_000)) for _ in range(2)]
    assert samples[0].dtype == draw(torch.ones(2)).dtype
    values = torch.stack([*samples, samples[0].roll(1)]).float()
    assert values.mean(1).tolist() == pytest.approx([mean] * 5, abs=0.015)
    assert values.var(1).tolist() == pytest.approx([variance] * 5, rel=0.02)
    assert (values.corrcoef() - torch.eye(5)).abs().max() < 0.015


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_stateless_rand_excludes_one(dtype):
    with StatelessRandomMode(torch.tensor(1, dtype=torch.int32)):
        values = torch.rand(100_000, dtype=dtype)
    assert 0.99 < values.max() < 1


def test_checkpointed_dropout_has_the_same_mask_in_both_passes():
    def drop_values(hidden):
        return F.dropout(hidden.sin())

    functions = (
        lambda m, x: checkpoint(drop_values, x, use_reentrant=False),
        lambda m, x: drop_values(x),
    )
    trainers = [create_trainer(partial(CustomModel, function)) for function in functions]
    for trainer in trainers:
        trainer.fit(make_vectors(16), epochs=1)
        assert trainer.summary["schedule"] == "vmap"
    assert_same_state(trainers[0].models, trainers[1].models)


def test_compiled_trace_changes_only_rounding():
    data = make_vectors(16)
    assert_matches_sequential(lambda: make_mlp(nn.BatchNorm1d(8)), data=data, compile=True)


class FrozenBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "make_layers",
    [
        lambda: [nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)],
        lambda: [nn.BatchNorm2d(4, affine=False, track_running_stats=False), nn.AvgPool2d(2)],
        lambda: [
            FrozenBatchNorm(4),
            nn.Conv2d(4, 4, 3, groups=4, bias=False).requires_grad_(False),
        ],
        lambda: [nn.Conv2d(4, 6, (1, 2), dilation=2, groups=2), nn.Conv2d(6, 4, 1)],
        lambda: [nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.GroupNorm(3, 6), nn.Conv2d(6, 4, 1)],
        lambda: [nn.Conv2d(4, 1, 1), nn.Upsample(scale_factor=2), nn.Conv2d(1, 4, 12)],
    ],
)
def test_members_are_batched_as_channel_groups(make_layers, channels_last, device, monkeypatch):
    def make_model():
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
        return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), *make_layers(), nn.Tanh(), *head)

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(presets, "_BATCHED_OPERATOR_BYTES", {})
    options = {"schedule": "vmap", "channels_last": channels_last, "device": device}
    assert_matches_sequential(make_model, data=make_images(20), **options)
