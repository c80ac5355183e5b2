"""The networks that the command line can train."""

import inspect
import pkgutil
import re
from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from dcl_fast.runs.extras import optional
from dcl_fast.torch_internals import set_state_dict_metadata
from dcl_fast.vision import hub
from dcl_fast.vision.config import Config
from dcl_fast.vision.values import match, squash

SMALL_IMAGE = 64  # up to this side, a network gets the small-image stem
_ALIASES = {"resnext50": "resnext50_32x4d", "inception-v1": "googlenet"}
_INCEPTIONS = "googlenet", "inception_v3"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_MOST_ENLARGED, _LEAST_SIDE = 4, 96  # for networks that were made for large images
# By class name, the poolings that the small-image stem drops.
_EARLY_POOLS = {
    "ResNet": ("maxpool",),
    "DenseNet": ("features.pool0",),
    "GoogLeNet": ("maxpool1", "maxpool2"),
    "MobileNetV2": (),
    "MobileNetV3": (),
    "EfficientNet": (),
}


def small_cnn(channels: int, num_classes: int, image_size: int) -> nn.Module:
    def stage(convolution: nn.Conv2d, *pooling: nn.Module) -> nn.Module:
        # Pooling first leaves BatchNorm and ReLU a quarter of the values.
        return nn.Sequential(
            convolution, *pooling, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(True)
        )

    # A head with many more inputs than at 28 pixels is unstable at a learning rate of 0.1.
    side = image_size // 4 if image_size < 32 else 4
    shrink = [nn.AdaptiveAvgPool2d(side)] if image_size // 4 > side else []
    layers = OrderedDict(
        stage1=stage(nn.Conv2d(channels, 16, 4, 2, 1, bias=False)),
        stage2=stage(nn.Conv2d(16, 32, 3, 1, 1, bias=False), nn.MaxPool2d(2)),
        stage3=stage(nn.Conv2d(32, 32, 3, 1, 1, bias=False), *shrink),
        # A linear layer, written as a convolution so that its gradient stays channels-last.
        head=nn.Conv2d(32, num_classes, side),
        flatten=nn.Flatten(),
    )
    return nn.Sequential(layers)


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = (
            None if inputs == outputs else nn.Conv2d(inputs, outputs, 1, stride, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        active = self.norm1(x).relu_()
        y: Tensor = self.conv2(self.norm2(self.conv1(active)).relu_())
        return y.add_(x if self.shortcut is None else self.shortcut(active))


def wrn_16_4(channels: int, num_classes: int, image_size: int) -> nn.Module:
    """The wide residual network of Zagoruyko and Komodakis (2016), 16 deep and 4 times as wide."""
    layers: dict[str, nn.Module] = {"stem": nn.Conv2d(channels, 16, 3, padding=1, bias=False)}
    for stage, (inputs, outputs, stride) in enumerate(
        [(16, 64, 1), (64, 128, 2), (128, 256, 2)], 1
    ):
        layers[f"stage{stage}"] = nn.Sequential(
            _WideBlock(inputs, outputs, stride), _WideBlock(outputs, outputs, 1)
        )
    layers |= {"norm": nn.BatchNorm2d(256), "relu": nn.ReLU(True), "pool": nn.AdaptiveAvgPool2d(1)}
    model = nn.Sequential(
        OrderedDict(layers, flatten=nn.Flatten(), head=nn.Linear(256, num_classes))
    )
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return model


_OWN = {"small-cnn": small_cnn, "wrn-16-4": wrn_16_4}


def _torchvision() -> Any:
    return optional("torchvision", f"a network other than {' and '.join(_OWN)}").models


def is_users(name: str) -> bool:
    return ":" in name and not hub.is_hub(name)


def canonical(name: str) -> str:
    """A name that both torchvision and timm know is torchvision's."""
    if is_users(name):
        return name
    if squash(name) in map(squash, _OWN):
        return match(name, _OWN, "model")
    if ":" in name or "/" in name:
        return hub.canonical(name)
    models = _torchvision()
    known = [*_OWN, *_ALIASES, *models.list_models(models)]
    if squash(name) in map(squash, known):
        found = match(name, known, "model")
        return _ALIASES.get(found, found)
    if not hub.is_hub(name):
        name = match(name, [*hub.names(), *known], "model")
    return hub.canonical(name)


def _stem(model: nn.Module) -> tuple[str, nn.Conv2d]:
    return next((name, m) for name, m in model.named_modules() if isinstance(m, nn.Conv2d))


def _torchvision_arguments(name: str, num_classes: int, image_size: int) -> dict[str, Any]:
    if name in _INCEPTIONS:
        return {"num_classes": num_classes, "aux_logits": False, "init_weights": True}
    return {"num_classes": num_classes} | (
        {"image_size": image_size} if name.startswith("vit_") else {}
    )


def _from_torchvision(name: str, channels: int, num_classes: int, image_size: int) -> nn.Module:
    models = _torchvision()
    model: nn.Module = models.get_model(
        name, **_torchvision_arguments(name, num_classes, image_size)
    )
    path, old = _stem(model)
    shape: tuple[Any, ...] = old.kernel_size, old.stride, old.padding
    if image_size <= SMALL_IMAGE and type(model).__name__ in _EARLY_POOLS:
        shape = (3, 3), (1, 1), (1, 1)
        for pool in _EARLY_POOLS[type(model).__name__]:
            model.set_submodule(pool, nn.Identity())
    if (channels, *shape) != (old.in_channels, old.kernel_size, old.stride, old.padding):
        stem = nn.Conv2d(channels, old.out_channels, *shape, bias=old.bias is not None)  # type: ignore[misc]
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.set_submodule(path, stem)
    return model


def _from_user(name: str, **offers: int) -> nn.Module:
    try:
        make: Callable[..., nn.Module] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot load the model '{name}' (module:function): {error}") from None
    wanted = inspect.signature(make).parameters
    arguments = {key: value for key, value in offers.items() if key in wanted}
    try:
        inspect.signature(make).bind(**arguments)
    except TypeError as error:
        raise ValueError(f"'{name}' may take only {', '.join(offers)}: {error}") from None
    if not isinstance(model := make(**arguments), nn.Module):
        raise ValueError(f"'{name}' returned a {type(model).__name__}, not an nn.Module")
    return model


def build(name: str, channels: int, num_classes: int, image_size: int) -> nn.Module:
    """A new network, with weights drawn from torch's generator."""
    name = canonical(name)
    if hub.is_hub(name):
        return hub.build(hub.architecture(name, channels, num_classes, image_size))
    if is_users(name):
        return _from_user(name, channels=channels, num_classes=num_classes, image_size=image_size)
    if name in _OWN:
        return _OWN[name](channels, num_classes, image_size)
    return _from_torchvision(name, channels, num_classes, image_size)


def architecture(name: str, channels: int, num_classes: int, image_size: int) -> dict[str, Any]:
    """What a reader of an export needs to build the same network."""
    if hub.is_hub(name):
        return hub.architecture(name, channels, num_classes, image_size)
    if is_users(name) or name in _OWN:
        offers = {"channels": channels, "num_classes": num_classes, "image_size": image_size}
        return {"library": "dcl_fast" if name in _OWN else None, "name": name, "arguments": offers}
    with torch.random.fork_rng([]):
        model = _from_torchvision(name, channels, num_classes, image_size)
    path, stem = _stem(model)
    shape = {key: getattr(stem, key) for key in ("kernel_size", "stride", "padding")}
    shape |= {
        "in_channels": channels,
        "out_channels": stem.out_channels,
        "bias": stem.bias is not None,
    }
    pools = _EARLY_POOLS.get(type(model).__name__, ())
    return {
        "library": "torchvision",
        "name": name,
        "arguments": _torchvision_arguments(name, num_classes, image_size),
        "convolutions": {path: shape},
        "identities": list(pools) if image_size <= SMALL_IMAGE else [],
    }


def suited_size(config: Config, side: int) -> int | None:
    """The size for a network that was made for large images, given the data's usual `side`.

    It is the weights' own. Small images are enlarged only so far, as time grows with their area.
    """
    if hub.is_hub(name := canonical(config.model)):
        own, is_fixed = hub.describe(name).size, hub.describe(name).is_fixed
    elif (config.pretrained, config.recipe) == ("imagenet", "fine-tune") and _is_torchvisions(name):
        models = _torchvision()
        own = models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
        is_fixed = name.startswith(("vit_", "maxvit"))
    else:
        return None
    enlarged = max(_LEAST_SIDE, -(-_MOST_ENLARGED * side // 32) * 32)
    return own if is_fixed else min(own, enlarged)


def weights_statistics(config: Config, channels: int) -> tuple[tuple[float, ...], ...] | None:
    """The mean and deviation that pretrained weights expect, if they are known."""
    if not config.pretrained:
        return None
    if hub.is_hub(name := canonical(config.model)):
        both = hub.describe(name).mean, hub.describe(name).std
        return tuple(each if len(each) == channels else (fmean(each),) * channels for each in both)
    if config.pretrained == "imagenet" and name in _INCEPTIONS:
        return ((0.5,) * channels,) * 2  # torchvision's weights for these expect -1 to 1
    return _IMAGENET if channels == 3 else None


def _is_torchvisions(name: str) -> bool:
    return not (hub.is_hub(name) or is_users(name) or name in _OWN)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    """Its metadata goes where a PyTorch state dict keeps its own."""
    # Through a descriptor, because safetensors takes only a path that is UTF-8.
    with path.open("rb") as raw, safetensors.safe_open(f"/dev/fd/{raw.fileno()}", "pt") as file:
        names = file.keys()
        state = OrderedDict((name, file.get_tensor(name)) for name in names)
        set_state_dict_metadata(state, file.metadata() or {})
    return state


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            return _read_safetensors(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or not a safetensors or PyTorch weights file"
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(value, Tensor) for value in state.values()
    ):
        raise ValueError(f"{path} is not a plain state dict")
    return state


@cache
def pretrained_weights(name: str, source: str) -> dict[str, Tensor]:
    if source != "imagenet":
        return read_weights(Path(source))
    if not _is_torchvisions(name):
        raise ValueError(f"{name} has no ImageNet weights; give --pretrained a weights file")
    models = _torchvision()
    weights = models.get_model_weights(name).DEFAULT
    try:
        return dict(models.get_model(name, weights=weights).state_dict())
    except OSError as error:
        raise OSError(
            f"could not download {weights.url} ({error}). Put that file in "
            f"{Path(torch.hub.get_dir()) / 'checkpoints'}, or give --pretrained a weights file"
        ) from None


def _unwrapped(key: str) -> str:
    """Without what DataParallel, DDP and torch.compile put before a name."""
    return re.sub(r"^(module\.)+", "", key.replace("_orig_mod.", ""))


def load_pretrained(model: nn.Module, stored: dict[str, Tensor]) -> str:
    """Says what it loaded. The first and last layers keep their own new weights if their shapes
    have changed. Any other misfit means that the file is for another network."""
    state = model.state_dict()
    own = {_unwrapped(key): key for key in state}
    weights = {own.get(_unwrapped(key), _unwrapped(key)): value for key, value in stored.items()}
    ends = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    misfits = [
        key
        for key, value in state.items()
        if not key.endswith("num_batches_tracked")
        and (key not in weights or weights[key].shape != value.shape)
    ]
    renewed = {key.rpartition(".")[0] for key in misfits}
    if wrong := [key for key in misfits if key.rpartition(".")[0] not in ends[:1] + ends[-1:]]:
        raise ValueError(
            f"the pretrained weights are for another network: {len(wrong)} tensors do not "
            f"fit, such as '{wrong[0]}'"
        )
    # Leftovers inside the network's own modules mean a deeper network of the same family.
    tops = {key.partition(".")[0] for key in state} - {end.partition(".")[0] for end in renewed}
    if extra := [key for key in weights if key not in state and key.partition(".")[0] in tops]:
        raise ValueError(f"the pretrained weights are for another network: it has no '{extra[0]}'")
    fitting = {
        k: v for k, v in weights.items() if k in state and k.rpartition(".")[0] not in renewed
    }
    if not fitting:
        raise ValueError("the pretrained weights are for another network: none of them fits")
    model.load_state_dict(fitting, strict=False)
    reset = f"reset {', '.join(sorted(renewed))}" if renewed else "reset no layer"
    return f"Loaded {len(fitting)} of the network's {len(state)} tensors pretrained, and {reset}"
