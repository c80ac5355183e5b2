"""The networks whose exchange is timed, and the training step that it is set against."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import nn

from dcl_fast.bench import small_networks
from dcl_fast.bench.timing import interleave, seconds
from dcl_fast.devices import get_fastest_precision
from dcl_fast.vision import networks
from dcl_fast.vision.values import squash


def _gpt2() -> nn.Module:
    blocks = [nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)]
    return nn.Sequential(
        nn.Embedding(50257, 768), nn.Embedding(1024, 768), *blocks, nn.LayerNorm(768)
    )


_SYNTHETIC: dict[str, Callable[[], nn.Module]] = {
    "gpt2": _gpt2,
    "huge-layer": lambda: nn.Linear(8192, 8192, bias=False),
    "tiny-layers": lambda: nn.Sequential(*(nn.LayerNorm(8 + i % 121) for i in range(2500))),
    "50k-net": lambda: nn.Sequential(nn.Linear(196, 160), nn.Linear(160, 110), nn.Linear(110, 10)),
}
REAL = ("resnet18", "densenet121", "mobilenet_v2", "efficientnet_b3", "gpt2")
STANDARD = (*REAL, "huge-layer", "tiny-layers", "50k-net")


def _build(name: str) -> nn.Module:
    """A synthetic shape, or any network that `dcl-fast train` knows, at ImageNet's size."""
    make = {squash(known): make for known, make in _SYNTHETIC.items()}.get(squash(name))
    return make() if make else networks.build(name, 3, 1000, 224)


def skeleton(name: str) -> nn.Module:
    return _build(name).to(torch.device("meta"))


@cache
def step_seconds(
    name: str, device: torch.device, batch_size: int, shape: tuple[int, ...] | None
) -> float | None:
    """One member's training step with SGD, in the hardware's fastest precision. None for a mere
    shape, and for a network that cannot take the samples."""
    if squash(name) in map(squash, ("gpt2", "huge-layer", "tiny-layers")):
        return None
    shape = shape or ((196,) if squash(name) == "50knet" else (3, 224, 224))
    model = _build(name).to(device)
    x = small_networks.random_samples(model, (batch_size, *shape)).to(device)
    if x.ndim == 4 and not networks.is_users(name):
        model.to(memory_format=torch.channels_last)
        x = x.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0, 0.9)

    def step() -> None:
        with torch.autocast(
            device.type, torch.bfloat16, get_fastest_precision(device) == "bfloat16"
        ):
            output = model(x)
        output.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    try:
        step()
    except Exception:
        return None
    return interleave({name: partial(seconds, step, device)}, 2, 0.3)[name].median
