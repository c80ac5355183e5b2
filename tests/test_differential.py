"""Random small jobs with random user code must equal a plain loop under every schedule."""

import os
import random
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from cases import on_gpu
from plain_loop import assert_same_state, get_epoch_keys
from small_jobs import get_selection_reason
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer, lr_scheduler
from torch.utils.data import TensorDataset, default_collate

import dcl_fast as dcl
from dcl_fast.data.order import list_batch_sizes
from dcl_fast.data.tensor_data import INDEX_MASK
from dcl_fast.seeding import derive_seed

SAMPLE_COUNT, EPOCH_COUNT = 46, 3
# For a longer campaign, set DCL_FAST_DIFFERENTIAL_SEEDS.
SEED_COUNT = int(os.environ.get("DCL_FAST_DIFFERENTIAL_SEEDS", 16))


class Scale(nn.Module):
    """Reads an attribute of its own, and one of an object that all members share."""

    def __init__(self, settings):
        super().__init__()
        self.factor, self.settings = 1.0, settings

    def forward(self, inputs):
        return inputs * self.factor + self.settings.shift


class MaxNormLinear(nn.Linear):
    def forward(self, inputs):
        if self.training:
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(inputs)


def make_hooked_linear():
    layer = nn.Linear(6, 6)
    layer.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
    layer.register_forward_hook(lambda module, inputs, output: output.tanh())
    return layer


LAYERS = {
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "layer norm": partial(nn.LayerNorm, 6),
    "linear": partial(nn.Linear, 6, 6),
    "frozen": lambda: nn.Linear(6, 6).requires_grad_(False),
    "batch norm": lambda: nn.Sequential(nn.Tanh(), nn.BatchNorm1d(6)),
    "frozen batch norm": lambda: nn.BatchNorm1d(6).eval(),
    "hooks": make_hooked_linear,
    "max norm": partial(MaxNormLinear, 6, 6),
}
LOSSES = {
    "plain": lambda: F.cross_entropy,
    "weighted": lambda: nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2])),
    "ignoring": lambda: nn.CrossEntropyLoss(ignore_index=2, label_smoothing=0.1),
    "wrapped": lambda: lambda o, t: F.nll_loss(o.log_softmax(1), t, ignore_index=1) / 2,
    "masked": lambda: lambda o, t: (o[:, 0].square() * (t > 0)).sum() / (t > 0).sum(),
    "squares": lambda: lambda o, t: F.mse_loss(o, torch.eye(3, device=o.device)[t]),
}


class AssigningSGD(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                parameter.data = parameter.data - group["lr"] * parameter.grad


class NoisySGD(SGD):
    def step(self):
        for parameter in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            parameter.grad += 0.01 * torch.randn_like(parameter)
        super().step()


def make_projecting_optimizer(parameters, member, model):
    def project_weights(*_):
        model[0].weight.data.clamp_(-0.4, 0.4)

    optimizer = SGD(parameters, 0.05, 0.5)
    optimizer.register_step_post_hook(project_weights)
    return optimizer


def make_switching_optimizer(parameters, member, model):
    calls = []

    def switch_factor(*_):
        calls.append(None)
        model[1].factor = 1.0 if len(calls) < 3 else 0.7

    optimizer = SGD(parameters, 0.05)
    optimizer.register_step_pre_hook(switch_factor)
    return optimizer


OPTIMIZERS = {
    "sgd": lambda p, member, model: SGD(p, 0.05, 0.9, weight_decay=0.01),
    "sgd by member": lambda p, member, model: SGD(p, 0.05 / (1 + member)),
    "adam": lambda p, member, model: Adam(p, 0.01, eps=1e-3),
    "adamw by member": lambda p, member, model: AdamW(p, 0.01 * (1 + member), eps=1e-3),
    "adagrad": lambda p, member, model: Adagrad(p, 0.05, eps=1e-3),
    "partial": lambda p, member, model: SGD(p[2:], 0.05),
    "list": lambda p, member, model: [SGD(p[:2], 0.05, 0.9), AdamW(p[2:], 0.01, eps=1e-3)],
    "assigning": lambda p, member, model: AssigningSGD(p),
    "noisy": lambda p, member, model: NoisySGD(p, 0.05),
    "projecting": make_projecting_optimizer,
    "switching": make_switching_optimizer,
}


class HarmonicLR(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base_lr / (1 + self.last_epoch / 4) for base_lr in self.base_lrs]


SCHEDULERS = {
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "milestones by member": lambda o, member: lr_scheduler.MultiStepLR(o, [1 + member], 0.5),
    "lambda by member": lambda o, member: lr_scheduler.LambdaLR(o, lambda i: 0.9 ** (i * member)),
    "custom": lambda o: HarmonicLR(o),
}


def set_factors(models, settings):
    for model in models:
        model[1].factor = 0.8


def scale_through_data(models, settings):
    models[-1][0].weight.data = 0.9 * models[-1][0].weight.data


def freeze_first_layers(models, settings):
    for model in models:
        model[0].requires_grad_(False)


def add_hooks(models, settings):
    for model in models:
        model[-1].register_forward_hook(lambda module, inputs, output: 0.9 * output)


EDITS = {
    "none": None,
    "attribute": set_factors,
    "one member's attribute": lambda models, settings: setattr(models[-1][1], "factor", 0.5),
    "shared setting": lambda models, settings: setattr(settings, "shift", 0.3),
    "data": scale_through_data,
    "freeze": freeze_first_layers,
    "hooks": add_hooks,
}


@dataclass
class Pair:
    inputs: torch.Tensor
    targets: torch.Tensor


def convert_data(form, data, loss):
    """Return the data, and the options of the Trainer and of the fit."""
    if form in ("tensors", "samples"):
        return (data if form == "tensors" else list(data)), {"loss": loss}, {}
    if form == "dicts":
        options = {"step": lambda model, batch: loss(model(batch["x"]), batch["y"])}
        return [{"x": inputs, "y": target} for inputs, target in data], options, {}
    if form == "objects":
        options = {"step": lambda model, batch: loss(model(batch.inputs), batch.targets)}
        return data, options, {"collate_fn": lambda samples: Pair(*default_collate(samples))}

    def collate_transposed(samples):
        inputs, targets = default_collate(samples)
        return inputs.T, targets

    options = {"step": lambda model, batch: loss(model(batch[0].T), batch[1])}
    return data, options, {"collate_fn": collate_transposed}


class RandomJob:
    def __init__(self, seed, device):
        rng, self.seed, self.device = random.Random(seed), seed, device
        self.layers = rng.sample(list(LAYERS), 2)
        self.loss_name, self.optimizer = rng.choice(list(LOSSES)), rng.choice(list(OPTIMIZERS))
        self.scheduler, self.interval = rng.choice(list(SCHEDULERS)), rng.choice(["step", "epoch"])
        self.member_count, self.batch_size = rng.randint(1, 4), rng.choice([9, 12, 20])
        # With BatchNorm or a constraint, two batches are not the same computation as a larger one.
        can_accumulate = {"batch norm", "hooks", "max norm"}.isdisjoint(self.layers)
        self.accumulate = rng.choice([1, 1, 2]) if can_accumulate else 1
        self.clip_grad_norm, self.edit = rng.choice([None, 0.3]), rng.choice(list(EDITS))
        self.edit_hook = rng.choice(["on_exchange", "on_epoch_end"])
        self.form = rng.choice(["tensors", "tensors", "samples", "dicts", "objects", "transposed"])
        self.exchange = {"beta": 0.3, "every": 3, "weighting": rng.choice(["layer", "uniform"])}
        if self.edit not in ("data", "freeze") and rng.random() < 0.5:
            self.exchange |= {"beta": 1, "every": 2, "extrapolate": True}
        self.inputs = torch.randn(SAMPLE_COUNT, 4, generator=torch.Generator().manual_seed(seed))
        self.targets = torch.arange(SAMPLE_COUNT) * 3 // SAMPLE_COUNT  # sorted by class
        self.loss = LOSSES[self.loss_name]()
        if isinstance(self.loss, nn.Module):
            self.loss.to(device)

    def __repr__(self):
        return repr({k: v for k, v in vars(self).items() if not isinstance(v, torch.Tensor)})

    @property
    def is_traceable(self):
        members_differ = self.edit == "one member's attribute" and self.member_count > 1
        return not (members_differ or "max norm" in self.layers or self.form == "objects")

    def make_model(self, settings):
        layers = [LAYERS[name]() for name in self.layers]
        return nn.Sequential(nn.Linear(4, 6), Scale(settings), *layers, nn.Linear(6, 3))

    def create_edit(self, settings):
        """Return a function (hook, models) that applies the edit at that hook's first call."""
        pending = [EDITS[self.edit]]

        def apply_edit(hook, models):
            if hook == self.edit_hook and pending and (edit := pending.pop()):
                edit(models, settings)

        return apply_edit

    def run_trainer(self, schedule):
        settings = SimpleNamespace(shift=0.0)
        apply_edit = self.create_edit(settings)

        class Editor(dcl.Callback):
            def on_exchange(self, trainer):
                apply_edit("on_exchange", trainer.models)

            def on_epoch_end(self, trainer, record):
                apply_edit("on_epoch_end", trainer.models)

        dataset = TensorDataset(self.inputs, self.targets)
        data, options, fit_options = convert_data(self.form, dataset, self.loss)
        trainer = dcl.Trainer(
            partial(self.make_model, settings),
            self.member_count,
            optimizer=OPTIMIZERS[self.optimizer],
            scheduler=SCHEDULERS[self.scheduler],
            scheduler_interval=self.interval,
            clip_grad_norm=self.clip_grad_norm,
            accumulate=self.accumulate,
            callbacks=[] if self.edit == "none" else [Editor()],
            batch_size=self.batch_size,
            seed=self.seed,
            device=self.device,
            schedule=schedule,
            lanes=2,
            progress=False,
            **self.exchange | options,
        )
        trainer.fit(data, data, EPOCH_COUNT, **fit_options)
        return trainer

    def run_plain_loop(self):
        """Return the models, and their training losses in the last epoch."""
        settings = SimpleNamespace(shift=0.0)
        apply_edit = self.create_edit(settings)
        inputs, targets = self.inputs.to(self.device), self.targets.to(self.device)
        models, optimizers, schedulers = [], [], []
        for member in range(self.member_count):
            torch.manual_seed(derive_seed(self.seed, "init", 0))
            models.append(model := self.make_model(settings).to(self.device))
            optimizer = OPTIMIZERS[self.optimizer](list(model.parameters()), member, model)
            optimizers.append(optimizer if isinstance(optimizer, list) else [optimizer])
            arguments = [member] if "by member" in self.scheduler else []
            schedulers.append([SCHEDULERS[self.scheduler](o, *arguments) for o in optimizers[-1]])
        communicator = dcl.Communicator(models, **self.exchange)
        sizes = list_batch_sizes(SAMPLE_COUNT, self.batch_size)
        sizes = [sum(sizes[i : i + self.accumulate]) for i in range(0, len(sizes), self.accumulate)]
        for epoch in range(EPOCH_COUNT):
            keys = [get_epoch_keys(SAMPLE_COUNT, self.seed, i, epoch) for i in range(len(models))]
            orders, outputs = torch.stack(keys) & INDEX_MASK, [[] for _ in models]
            for batches in orders.split(sizes, 1):
                for member, (model, indices) in enumerate(zip(models, batches, strict=True)):
                    torch.manual_seed(derive_seed(self.seed, "step", member, communicator.steps))
                    outputs[member].append(model(inputs[indices]))
                    self.loss(outputs[member][-1], targets[indices]).backward()
                    if self.clip_grad_norm:
                        nn.utils.clip_grad_norm_(model.parameters(), self.clip_grad_norm)
                    for optimizer in optimizers[member]:
                        optimizer.step()
                    model.zero_grad()
                    for scheduler in schedulers[member] if self.interval == "step" else ():
                        scheduler.step()
                if communicator.step():
                    apply_edit("on_exchange", models)
            for member_schedulers in schedulers if self.interval == "epoch" else ():
                for scheduler in member_schedulers:
                    scheduler.step()
            apply_edit("on_epoch_end", models)
        pairs = zip(outputs, orders, strict=True)
        return models, [self.loss(torch.cat(out), targets[order]).item() for out, order in pairs]


@pytest.mark.parametrize("seed", range(SEED_COUNT))
@pytest.mark.parametrize(
    ("device", "schedule"),
    [
        *(("cpu", name) for name in ("sequential", "threads", "traced", "vmap")),
        *(("cpu", name) for name in ("streams", "graphs")),  # with stand-ins
        *(on_gpu("cuda", name) for name in ("streams", "graphs")),
    ],
)
def test_trainer_equals_a_plain_loop(device, schedule, seed, request):
    if device == "cpu" and schedule in ("streams", "graphs"):
        request.getfixturevalue("fake_cuda")
    job = RandomJob(derive_seed(schedule, seed) % 10**6, device)
    trainer = job.run_trainer(schedule)
    models, train_losses = job.run_plain_loop()

    is_traced = schedule in ("traced", "vmap", "graphs")
    has_run = trainer.summary["schedule"] == schedule
    assert has_run == (job.is_traceable or not is_traced), (job, get_selection_reason(trainer))
    assert_same_state(trainer.models, models, rtol=1e-3, atol=1e-4)
    record = trainer.history[-1]
    assert record["train_loss"] == pytest.approx(train_losses, rel=1e-4), job
    inputs, targets = job.inputs.to(device), job.targets.to(device)
    expected = [job.loss(model.eval()(inputs), targets).item() for model in trainer.models]
    assert record["val_loss"] == pytest.approx(expected, rel=1e-5), job
