"""An exported file: a plain state dict, with a card that says how to use it."""

import json
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from dcl_fast.checkpoint.files import CHECKPOINT_FILE
from dcl_fast.checkpoint.migrations import migrate_model_metadata
from dcl_fast.runs.files import write_atomically
from dcl_fast.torch_internals import get_state_dict_metadata, set_state_dict_metadata
from dcl_fast.vision import folders, hub, networks
from dcl_fast.vision.images import ImageData, Preprocessing

FORMAT = 1
_KEY = "dcl_fast"
_GEOMETRY = {"resize": "shorter side", "crop": "centre", "interpolation": "bilinear"}
_MOST_FINGERPRINTS = 64 << 20  # characters; a safetensors header holds 100 MB


@dataclass(frozen=True)
class Card:
    """What it takes to use a trained network. It travels in checkpoints and exports."""

    model: str
    classes: list[str]
    preprocessing: Preprocessing
    dataset: str  # the identity of the data that it was trained on
    training_images: str | None  # their fingerprints, if they were files
    architecture: dict[str, Any] | None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, classes and image size."""
        return len(self.preprocessing.mean), len(self.classes), self.preprocessing.size

    def build(self, state: Mapping[str, Tensor] | None = None) -> nn.Module:
        if self.architecture and hub.is_hub(self.model):
            model = hub.build(self.architecture)
        else:
            model = networks.build(self.model, *self.shape)
        if state is not None:
            model.load_state_dict(state)
        return model

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return fields | fields.pop("preprocessing")  # type: ignore[no-any-return]

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Card":
        preprocessing = Preprocessing(stored["size"], tuple(stored["mean"]), tuple(stored["std"]))
        stored = migrate_model_metadata(stored)
        origin = stored["dataset"], stored["training_images"], stored["architecture"]
        return cls(stored["model"], stored["classes"], preprocessing, *origin)


def check_target(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".safetensors", ".pt", ".pth"):
        raise ValueError(f"the file's name must end in .safetensors or .pt, got {path.name}")
    if path.name == CHECKPOINT_FILE and path.exists():
        raise ValueError(f"{path} is a run's checkpoint; choose another name")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; choose another name, or pass --force")


def save(weights: Mapping[str, Any], card: Card | None, path: Path, unfinished: str | None) -> None:
    """The card rides in safetensors' metadata, or in the attribute where a PyTorch state dict
    keeps its own, so loaders that know nothing of it are not disturbed."""
    is_safetensors = path.suffix.lower() == ".safetensors"
    state = OrderedDict(weights)
    for name, value in weights.items():
        if isinstance(value, Tensor) and value.layout is torch.strided:
            state[name] = value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        elif is_safetensors:
            raise ValueError(f"'{name}' is no dense tensor, so it needs a .pt file")
    about: dict[str, Any] = {"format": FORMAT, "unfinished": unfinished}
    if card:
        about |= card.to_dict() | _GEOMETRY
        about["architecture"] = card.architecture or networks.architecture(card.model, *card.shape)
        if len(card.training_images or "") > _MOST_FINGERPRINTS:
            about["training_images"] = None
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as new, new.open("wb") as file:
        if is_safetensors:
            file.write(safetensors.torch.save(state, {"format": "pt", _KEY: json.dumps(about)}))
        else:
            own = get_state_dict_metadata(weights) or {}
            set_state_dict_metadata(state, {**own, _KEY: about})
            torch.save(state, file)


def read(path: Path, trusted_model: str | None) -> tuple[nn.Module, Card]:
    """A file alone never gets a module imported: the user must name the same one."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; make a file of a run with `dcl-fast export`")
    state = networks.read_weights(path)
    about = (get_state_dict_metadata(state) or {}).get(_KEY)
    about = json.loads(about) if isinstance(about, str) else about
    if about and about["format"] > FORMAT:
        raise ValueError(f"{path} has format {about['format']}; it needs a newer dcl_fast")
    if not about or "model" not in about:
        raise ValueError(
            f"{path} is not an export of a `dcl-fast train` run, so its network is not known; load "
            "it into your own with load_state_dict"
        )
    card = Card.from_dict(about)
    if networks.is_users(card.model) and card.model != trusted_model:
        raise ValueError(
            f"{path} is built by your own code; to run that, pass --model {card.model}, or in "
            f"Python model='{card.model}'"
        )
    with torch.random.fork_rng([]):
        return card.build(state).eval(), card


class Classifier(NamedTuple):
    network: nn.Module  # on the CPU, in eval mode
    preprocess: Callable[[str | os.PathLike[str] | Image.Image], Tensor]  # [channels, size, size]
    classes: list[str]  # in the order of its outputs


def _preprocess(inputs: Preprocessing, image: str | os.PathLike[str] | Image.Image) -> Tensor:
    source = image if isinstance(image, Image.Image) else Path(image)
    pixels, first = folders.read(source, inputs.size, len(inputs.mean)), torch.zeros(1).long()
    return ImageData(pixels[None], first, inputs).get_batch(first)[0][0].contiguous()


def load(path: str | os.PathLike[str], model: str | None = None) -> Classifier:
    """The network in a file of `dcl-fast export`, its preprocessing, and its classes.

    Args:
        model: If the network is yours, its "module:function", which allows that to be imported.
    """
    network, card = read(Path(path), model)
    return Classifier(network, partial(_preprocess, card.preprocessing), card.classes)
