"""Trains one run from a Config."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from dcl_fast.checkpoint.compatibility import describe_differences
from dcl_fast.checkpoint.files import CHECKPOINT_FILE, load_checkpoint
from dcl_fast.checkpoint.migrations import migrate_run_options
from dcl_fast.checkpoint.run_directory import CONFIG_FILE
from dcl_fast.data.order import count_batches
from dcl_fast.devices import get_fastest_precision, resolve_device
from dcl_fast.distributed import DistributedContext
from dcl_fast.exchange.average import norm_layers
from dcl_fast.exchange.beta import GivenBeta
from dcl_fast.runs.text import printable
from dcl_fast.training.callbacks.base import Callback
from dcl_fast.training.communicator import PAPER_BETA
from dcl_fast.training.trainer import Trainer
from dcl_fast.vision import datasets, files, hub, networks
from dcl_fast.vision.config import SGD_RATE, Config, read_file, resolve
from dcl_fast.vision.exported import Card

# With BatchNorm, and without: transformers and their like lose what they have learnt at the first.
FINE_TUNING_RATES = {"adamw": (0.001, 0.0001), "sgd": (0.01, 0.001)}


def card_of(config: Config, data: datasets.Data, known: Card | None = None) -> Card:
    card = Card(
        config.model, data.classes, data.preprocessing, data.identity, data.fingerprints, None
    )
    built = known and known.architecture
    return replace(card, architecture=built or networks.architecture(config.model, *card.shape))


def rate_factor(config: Config, steps_per_epoch: int) -> Callable[[int], float]:
    """The learning rate at a step, over its peak."""
    total = config.epochs * steps_per_epoch
    # A cut falls between two epochs, unless the run is too short for that to keep its place.
    unit = steps_per_epoch if config.epochs >= 5 else 1
    cuts = [round(share * total / unit) * unit for share in config.milestones]
    rise = max(1, round(config.warmup * total))

    def factor(step: int) -> float:
        risen = min(1, (step + 1) / rise)
        if config.lr_schedule == "steps":
            return risen * config.lr_decay ** sum(step >= cut for cut in cuts)
        left = min(1, max(0, total - step) / (total - rise + 1))
        return min(
            risen, left if config.lr_schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
        )

    return factor


def peak_rate(config: Config, model: nn.Module) -> float:
    if config.lr is not None:
        return config.lr
    if config.recipe != "fine-tune":
        return SGD_RATE if config.optimizer == "sgd" else 0.001
    return FINE_TUNING_RATES[config.optimizer][not norm_layers(model)]


def _optimizer(config: Config, parameters: list[Tensor], model: nn.Module) -> Optimizer:
    rate = peak_rate(config, model) * config.members ** (
        config.lr_scaling if config.beta != 0 else 0
    )
    decay, fused = config.weight_decay, not networks.is_users(config.model)
    if config.optimizer == "sgd":
        nesterov = config.nesterov and config.momentum > 0
        return torch.optim.SGD(
            parameters, rate, config.momentum, weight_decay=decay, nesterov=nesterov, fused=fused
        )
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], rate, fused=fused)


def _check_fits(card: Card) -> None:
    size, channels = card.preprocessing.size, len(card.preprocessing.mean)
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            output = card.build().eval()(torch.zeros(1, channels, size, size))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"{card.model} cannot take images of {size} pixels and {channels} channel(s); try "
            f"--image-size. ({error})"
        ) from None
    if not isinstance(output, Tensor) or output.shape != (1, len(card.classes)):
        raise ValueError(
            f"{card.model} must return one score for each of {len(card.classes)} classes"
        )


def make_trainer(
    config: Config,
    data: datasets.Data,
    group: Any = None,
    progress: bool = True,
    known: Card | None = None,
    callbacks: Sequence[Callback] = (),
) -> Trainer:
    """With a `known` card, a checkpoint is about to replace the weights, so none are fetched."""
    card = card_of(config, data, known)
    _check_fits(card)
    factor = rate_factor(config, count_batches(len(data.train), config.batch_size))
    beta: GivenBeta | None = config.beta
    if config.beta_follows_lr and config.beta != 0:
        peak = config.beta or PAPER_BETA
        beta = lambda step: peak * factor(step)  # noqa: E731

    # bfloat16, like a fused optimizer, is not known to suit a user's network.
    precision = config.precision
    if precision == "auto" and not networks.is_users(config.model):
        precision = get_fastest_precision(resolve_device(config.device))
    said = {""}

    def make_model() -> nn.Module:
        is_hub, size = hub.is_hub(config.model), card.preprocessing.size
        if known or not config.pretrained:
            model = card.build()
            note = f"{config.model} starts from random weights; --pretrained loads its own" * (
                is_hub and not known
            )
        elif is_hub and config.pretrained == "imagenet" and card.architecture:
            model = hub.pretrained(config.model, card.architecture["arguments"])
            note = f"Loaded the weights of {config.model}, for images of {size} pixels"
        else:
            model = card.build()
            weights = networks.pretrained_weights(config.model, config.pretrained)
            note = networks.load_pretrained(model, weights)
        if progress and note not in said and DistributedContext(group).rank == 0:
            said.add(note)
            print(printable(note), flush=True)
        return model

    smoothing = config.label_smoothing
    return Trainer(
        make_model,
        config.members,
        beta,
        config.every,
        config.weighting,
        extrapolate=config.extrapolate,
        optimizer=lambda parameters, model: _optimizer(config, parameters, model),
        loss=nn.CrossEntropyLoss(label_smoothing=smoothing) if smoothing else F.cross_entropy,
        scheduler=lambda optimizer: LambdaLR(optimizer, factor),
        scheduler_interval="step",
        clip_grad_norm=config.clip_grad_norm,
        callbacks=callbacks,
        batch_size=config.batch_size,
        shared_batches=config.shared_batches,
        shared_init=config.shared_init,
        seed=config.seed,
        device=config.device,
        schedule=config.schedule,
        lanes=config.lanes,
        precision=precision,
        compile=config.compile,
        group=group,
        progress=progress,
    )


def stored_config(run: Path) -> Config:
    if not (run / CONFIG_FILE).is_file():
        raise FileNotFoundError(f"{run} is not a run folder: it has no {CONFIG_FILE}")
    return resolve(migrate_run_options(read_file(run / CONFIG_FILE)))


def stored_card(run: Path) -> Card:
    return Card.from_dict(
        load_checkpoint(run / CHECKPOINT_FILE, verifies_checksums=False)["metadata"]
    )


def resumed_config(run: Path, chosen: dict[str, Any]) -> Config:
    """The run's own options, with those changes that leave its training the same."""
    stored = stored_config(run)
    if chosen.get("device") == "cpu" or not torch.cuda.is_available():  # it may be a GPU's run
        if stored.device.startswith("cuda"):
            stored = replace(stored, device="auto")
        if stored.schedule in ("streams", "graphs"):
            stored = replace(stored, schedule="auto", lanes=None)
    config = replace(stored, **chosen)
    then, now = (
        {f"--{name.replace('_', '-')}": value for name, value in each.fixed().items()}
        for each in (stored, replace(config, model=networks.canonical(config.model)))
    )
    if found := describe_differences(then, now):
        raise ValueError(f"cannot resume {run}: {found}")
    return config


def train(
    config: Config,
    out: Path,
    resume: bool = False,
    group: Any = None,
    progress: bool = True,
    data: datasets.Data | None = None,
    callbacks: Sequence[Callback] = (),
) -> Trainer:
    ranks = DistributedContext(group)
    config = replace(config, model=networks.canonical(config.model))
    known = ranks.run_on_main(
        lambda: stored_card(out) if resume and (out / CHECKPOINT_FILE).exists() else None
    )
    if data is None:
        loaded: list[datasets.Data] = []
        ranks.all_gather(lambda: loaded.append(datasets.load(config, known)))
        data = loaded[0]
    if progress and ranks.rank == 0:
        print(printable(data.describe()), flush=True)
    config = replace(config, min_crop=data.min_crop)
    trainer = make_trainer(config, data, group, progress, known, callbacks)
    # The file repeats the run on other hardware too, so it names the precision that `auto` chose.
    text = replace(config, precision=trainer.precision).to_yaml()
    trainer.fit(
        data.train,
        data.validation or data.test,
        config.epochs,
        out=out,
        resume=resume,
        checkpoint_every=config.checkpoint_every,
        eval_every=config.eval_every,
        workers=files.workers_for(data.train, config.workers, ranks.world_size),
        tensorboard=config.tensorboard,
        metadata={**config.fixed(), **card_of(config, data, known).to_dict()},
        files={CONFIG_FILE: text},
    )
    return trainer
