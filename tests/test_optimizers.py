"""Any optimizer and scheduler runs as the user wrote it, and the passes stay batched."""

import random
from functools import partial

import pytest
import torch
from cases import on_gpu
from plain_loop import assert_same_state
from small_jobs import (
    CustomModel,
    assert_matches_sequential,
    create_trainer,
    get_selection_reason,
    list_learning_rates,
    make_mlp,
    make_vectors,
)
from torch import nn
from torch.optim import SGD, Adafactor, Adam, AdamW, Muon, Optimizer, RMSprop, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from dcl_fast.optim.stacked import StackedOptimizer


def make_two_groups(parameters, member):
    groups = [{"params": parameters[:2], "weight_decay": 0.1 * member}, {"params": parameters[2:]}]
    return AdamW(groups, 0.02, (0.9 - member / 10, 0.99))


def make_partial_momentum(parameters, member):
    groups = [{"params": parameters[:2], "momentum": 0}, {"params": parameters[2:]}]
    return SGD(groups, 0.1 / (1 + member), 0.9)


def make_optimizer_list(parameters, matrix_class=Muon):
    matrices = [parameter for parameter in parameters if parameter.ndim == 2]
    vectors = [parameter for parameter in parameters if parameter.ndim != 2]
    return [matrix_class(matrices, lr=0.02), AdamW(vectors, 0.01)]


@pytest.mark.parametrize(
    ("optimizer", "is_stacked"),
    [
        (partial(SGD, lr=0.1), True),
        (partial(Adam, lr=0.02, weight_decay=0.1), True),
        (partial(AdamW, lr=0.02, weight_decay=0.1), True),
        (lambda p, member: SGD(p, 0.1 / (1 + member), 0.9, weight_decay=0.01, nesterov=True), True),
        (lambda p, member: SGD(p, 0.1, 0.3 * (1 + member)), True),
        (lambda p, member: Adam(p, 0.02, eps=0.1**member, weight_decay=0.1), True),
        (make_two_groups, True),
        (make_partial_momentum, True),
        (partial(SGD, lr=0.1, momentum=0.9, dampening=0.5), False),
        (partial(Adam, lr=0.02, amsgrad=True), False),
        (partial(Adafactor, lr=0.02), False),
        (lambda p, member: (RMSprop, Adam, SGD)[member](p, 0.01), False),
        (partial(make_optimizer_list, matrix_class=RMSprop), False),
    ],
)
def test_only_stock_elementwise_optimizers_step_on_a_stack(optimizer, is_stacked, monkeypatch):
    calls, step = [], StackedOptimizer.step
    monkeypatch.setattr(StackedOptimizer, "step", lambda *args: calls.append(1) or step(*args))
    scheduler = partial(lr_scheduler.ExponentialLR, gamma=0.9)
    assert_matches_sequential(optimizer=optimizer, scheduler=scheduler, scheduler_interval="step")
    assert len(calls) == (12 if is_stacked else 0)


def make_sequential_scheduler(optimizer):
    parts = lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 9)
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def make_counting_scheduler(optimizer):
    calls = []
    return lr_scheduler.LambdaLR(optimizer, lambda _: calls.append(1) or 1 / len(calls))


class MomentumWarmup(lr_scheduler.LRScheduler):
    def get_lr(self):
        self.optimizer.param_groups[0]["momentum"] = min(0.9, self.last_epoch / 10)
        return self.base_lrs


@pytest.mark.parametrize(
    ("scheduler", "interval"),
    [
        (lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=13), "step"),
        (lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, base_momentum=0.0), "step"),
        (lambda o, member: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + member * step)), "step"),
        (lambda o, member: lr_scheduler.MultiStepLR(o, [4 * (member + 1)]), "step"),
        (lambda o: lr_scheduler.MultiStepLR(o, [random.randint(1, 9)]), "step"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda step: random.random()), "step"),
        (make_counting_scheduler, "step"),
        (make_sequential_scheduler, "step"),
        (MomentumWarmup, "step"),
        (MomentumWarmup, "epoch"),
        (lambda o, member: lr_scheduler.ExponentialLR(o, 1 / (1 + member)), "epoch"),
        (lambda o: lr_scheduler.ReduceLROnPlateau(o, threshold=0.9, patience=0), "epoch"),
    ],
)
def test_scheduler_matches_sequential(scheduler, interval):
    options = {"optimizer": partial(SGD, lr=0.05, momentum=0.9), "shared_init": False}
    assert_matches_sequential(scheduler=scheduler, scheduler_interval=interval, **options)


class AssigningSGD(Optimizer):
    """Replaces the storage of each parameter at every step."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - self.param_groups[0]["lr"] * parameter.grad


class LangevinSGD(SGD):
    @torch.no_grad()
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.add_(torch.randn_like(parameter), alpha=0.01)


class OptimisticSGD(SGD):
    """Keeps a reference to the last gradient, without copying it."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            previous = self.state[parameter].get("gradient", parameter.grad)
            parameter.add_(2 * parameter.grad - previous, alpha=-0.05)
            self.state[parameter]["gradient"] = parameter.grad


def clamp_parameters(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.data.clamp_(-0.2, 0.2)


def make_hooked_optimizer(parameters):
    optimizer = SGD(parameters, 0.05)
    optimizer.register_step_post_hook(clamp_parameters)
    return optimizer


@pytest.mark.parametrize(
    ("device", "schedule"),
    [("cpu", "vmap"), ("cpu", "graphs"), on_gpu("cuda", "graphs")],
)
@pytest.mark.parametrize(
    "optimizer",
    [AssigningSGD, LangevinSGD, OptimisticSGD, make_hooked_optimizer, partial(RMSprop, eps=1e-3)],
)
def test_passes_stay_traced_under_any_optimizer(optimizer, device, schedule, eager_steps, request):
    if (device, schedule) == ("cpu", "graphs"):
        fake_cuda = request.getfixturevalue("fake_cuda")
    options = {"optimizer": optimizer, "schedule": schedule, "device": device}
    assert_matches_sequential(lambda: make_mlp(nn.LayerNorm(8)), schedule, **options)
    assert len(eager_steps) == 3 * 12  # only those of the sequential fit
    if (device, schedule) == ("cpu", "graphs"):
        assert fake_cuda.replay_count >= 10


def test_custom_optimizer_draws_alike_on_threads():
    assert_matches_sequential(
        expected_schedule="threads", optimizer=LangevinSGD, schedule="threads", lanes=2
    )


def test_global_hook_is_called():
    with register_optimizer_step_post_hook(clamp_parameters):
        trainer = assert_matches_sequential(beta=0)
    assert all(parameter.abs().max() <= 0.2 for parameter in trainer.models[2].parameters())


class HeavyBall(AssigningSGD):
    """Keeps a view of the previous weights, which a stack must not overwrite."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            current = parameter.data
            previous = self.state[parameter].get("previous", current)
            parameter.data = current - 0.05 * parameter.grad + 0.5 * (current - previous)
            self.state[parameter]["previous"] = current


class FlatViewSGD(SGD):
    """Updates through views that it takes at construction."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.views = [parameter.data.view(-1) for parameter in parameters]

    def step(self):
        for view, parameter in zip(self.views, self.param_groups[0]["params"], strict=True):
            view.add_(parameter.grad.view(-1), alpha=-0.05)


@pytest.mark.parametrize(
    ("optimizer", "reason"), [(HeavyBall, "was reallocated"), (FlatViewSGD, "holds a view")]
)
def test_optimizer_that_keeps_views_of_the_parameters_runs_eagerly(optimizer, reason):
    trainer = assert_matches_sequential(expected_schedule="sequential", optimizer=optimizer)
    assert reason in get_selection_reason(trainer)


def test_optimizer_that_keeps_gradients_between_steps():
    class DecayingGradients(SGD):
        def zero_grad(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.mul_(0.5)

    assert_matches_sequential(optimizer=partial(DecayingGradients, lr=0.05), clip_grad_norm=1.0)


def test_gradients_outside_the_optimizer_do_not_accumulate_in_the_clipped_norm():
    trainer = assert_matches_sequential(optimizer=lambda p: SGD(p[2:], 0.1), clip_grad_norm=0.5)
    assert all(parameter.grad is None for parameter in trainer.models[0].parameters())


def test_attribute_set_by_an_optimizer_hook_reaches_the_next_step():
    def make_optimizer(parameters, model):
        optimizer = SGD(parameters, 0.05)
        optimizer.register_step_post_hook(lambda *_: setattr(model, "scale", 0.9 * model.scale))
        return optimizer

    make_model = partial(CustomModel, lambda m, x: x * m.scale, scale=lambda: 3.0)
    assert_matches_sequential(make_model, None, optimizer=make_optimizer)


def test_state_set_by_one_members_hook_reaches_the_next_member_in_the_same_step():
    state = {}

    def count_step(*_):
        state["count"] += 1
        if state["count"] == 14:  # the second member's fifth step
            settings["scale"] = 3.0

    def make_optimizer(parameters):
        optimizer = SGD(parameters, 0.05)
        optimizer.register_step_post_hook(count_step)
        return optimizer

    settings = {}
    assert_matches_sequential(
        partial(
            CustomModel, lambda m, x: m.norm(x) * settings["scale"], norm=partial(nn.BatchNorm1d, 8)
        ),
        reset=lambda: (state.update(count=0), settings.update(scale=1.0)),
        optimizer=make_optimizer,
    )


def test_scheduler_function_that_sets_an_attribute_runs_between_steps():
    def make_scheduler(optimizer, model):
        def compute_factor(step):
            model.scale = 1.0 if step < 6 else 2.0
            return 1.0

        return lr_scheduler.LambdaLR(optimizer, compute_factor)

    make_model = partial(CustomModel, lambda m, x: x * m.scale)
    assert_matches_sequential(make_model, scheduler=make_scheduler, scheduler_interval="step")


def test_muon_with_adamw_equals_the_two_in_a_plain_loop():
    scheduler = partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=7)
    options = {"optimizer": make_optimizer_list, "scheduler": scheduler, "beta": 0}
    trainer = create_trainer(members=1, schedule="sequential", **options)
    (model := make_mlp()).load_state_dict(trainer.models[0].state_dict())
    inputs, targets = (tensor[:1].repeat_interleave(8, 0) for tensor in make_vectors().tensors)
    trainer.fit(torch.utils.data.TensorDataset(inputs, targets), steps=6)
    optimizers = make_optimizer_list(list(model.parameters()))
    schedulers = [scheduler(optimizer) for optimizer in optimizers]
    for _ in range(6):
        nn.functional.cross_entropy(model(inputs), targets).backward()
        for part in (*optimizers, *schedulers):
            part.step()
        model.zero_grad()
    assert_same_state(trainer.models, [model])
    assert isinstance(trainer.optimizers[0][0], Muon)
    assert list_learning_rates(trainer) == [o.param_groups[0]["lr"] for o in optimizers]


class CustomLayoutSGD(Optimizer):
    """Its state_dict has neither "state" nor "param_groups"."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.velocities = [torch.zeros_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for parameter, velocity in zip(group["params"], self.velocities, strict=True):
            parameter.add_(velocity.mul_(0.9).add_(parameter.grad), alpha=-group["lr"])

    def state_dict(self):
        return {"velocities": self.velocities}

    def load_state_dict(self, state):
        self.velocities = state["velocities"]


@pytest.mark.parametrize(("device", "schedule"), [("cpu", "vmap"), on_gpu("cuda", "graphs")])
@pytest.mark.parametrize("optimizer", [make_optimizer_list, CustomLayoutSGD, AssigningSGD])
def test_resume_is_exact(optimizer, device, schedule, tmp_path):
    scheduler = partial(lr_scheduler.StepLR, step_size=2, gamma=0.7)
    create = partial(create_trainer, optimizer=optimizer, scheduler=scheduler, device=device)
    (unbroken := create()).fit(make_vectors(), steps=10)
    create().fit(make_vectors(), steps=5, out=tmp_path)
    (resumed := create()).fit(make_vectors(), steps=10, out=tmp_path, resume=True)
    assert resumed.summary["schedule"] == schedule
    assert_same_state(resumed.models, unbroken.models)


def test_resume_with_another_list_of_optimizers_is_refused(tmp_path):
    create_trainer(optimizer=make_optimizer_list).fit(make_vectors(), steps=1, out=tmp_path)
    trainer = create_trainer(optimizer=partial(make_optimizer_list, matrix_class=SGD))
    with pytest.raises(ValueError, match="optimizer was 'Muon, AdamW' and is now 'SGD, AdamW'"):
        trainer.fit(make_vectors(), steps=2, out=tmp_path, resume=True)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: AdamW(model.parameters(), 0.5),
        lambda model, lr=0.5: AdamW(model.parameters(), lr),
        lambda model, member: AdamW(model.parameters(), 0.5 * member),
        lambda member, parameters: AdamW(parameters, 0.5 * member),
    ],
)
def test_factory_receives_its_arguments_by_name(optimizer):
    trainer = create_trainer(optimizer=optimizer)
    (group,) = trainer.optimizers[1].param_groups
    assert group["lr"] == 0.5
    assert set(group["params"]) == set(trainer.models[1].parameters())
