"""Everything that defines a run. Options override a config file, which overrides the recipe.

This module does not import torch, so that the command line can print its help at once.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from dcl_fast.vision.values import Parser, boolean, choice, listed, match, number, squash, whole

DATASETS = ("fashion-mini", "fashion-mnist", "cifar10", "cifar100")
MAX_IMAGE_SIZE = 1024
SGD_RATE = 0.05
_MOST_BYTES, _DEEPEST, _MOST_ALIASES = 64 << 10, 8, 100  # of a config file

_PAPER = {
    "beta": 0.1,
    "every": 10,
    "shared_init": False,
    "epochs": 200,
    "lr": 0.1,
    "milestones": (0.3, 0.6, 0.9),
    "flip": True,
    "pad": 4,
    "min_crop": 1.0,
}
RECIPES: dict[str, dict[str, Any]] = {
    "quick": {},
    "large-k": {"extrapolate": True, "every": 1, "lr_schedule": "linear", "warmup": 0.05},
    "fine-tune": {
        "optimizer": "adamw",
        "epochs": 10,
        "batch_size": 32,
        "lr_schedule": "cosine",
        "warmup": 0.1,
        "label_smoothing": 0.1,
        "flip": True,
        "min_crop": 0.8,
    },
    "paper": _PAPER,
    "authors-code": {
        **_PAPER,
        "weighting": "element",
        "nesterov": False,
        "weight_decay": 5e-4,
        "milestones": (0.3, 0.6, 0.8),
        "lr_decay": 0.2,
        "shared_batches": True,
    },
}


def _dataset(text: str) -> str:
    """A built-in name wins over a folder of that name; "./cifar10" means the folder."""
    path = Path(text).expanduser()
    if path.name == text and not (path.is_dir() and text not in DATASETS):
        return match(text, DATASETS, "data set or folder")
    return str(path.absolute())


def _path(text: str) -> str:
    return str(Path(text).expanduser().absolute())


def _pretrained(text: str) -> str | None:
    try:
        return "imagenet" if text.casefold() == "imagenet" or boolean(text) else None
    except ValueError:
        return _path(text)


def _option(default: Any, parse: Parser, group: str, help: str, *, free: bool = False) -> Any:
    """A `free` option may change when a run is resumed."""
    return field(
        default=default, metadata={"parse": parse, "group": group, "help": help, "free": free}
    )


@dataclass(frozen=True)
class Config:
    model: str = _option(
        "small-cnn",
        str,
        "what to train",
        "small-cnn, wrn-16-4, a torchvision classifier such as resnet18, a timm or Hub name "
        "such as timm/resnet18.a1_in1k, or module:function",
    )
    pretrained: str | None = _option(
        None,
        _pretrained,
        "what to train",
        "start from the network's published weights, or from this weights file",
    )
    dataset: str = _option(
        "fashion-mini",
        _dataset,
        "what to train",
        f"{', '.join(DATASETS)}, or a folder of images",
        free=True,
    )
    data_dir: str | None = _option(
        None,
        _path,
        "what to train",
        "where a named data set is kept (default: ~/.cache/dcl_fast)",
        free=True,
    )
    image_size: int | None = _option(
        None,
        whole(8, MAX_IMAGE_SIZE),
        "what to train",
        "side in pixels (default: the images' own, up to 224; or what suits published weights)",
    )
    val_fraction: float = _option(
        0.0,
        number(0, 0.9),
        "what to train",
        "hold out this share of the training data, and evaluate on it instead of the test set",
    )
    recipe: str = _option(
        "quick",
        choice(*RECIPES),
        "what to train",
        f"defaults for the options below: {', '.join(RECIPES)}. --pretrained selects fine-tune",
    )

    members: int = _option(4, whole(1, 4096), "exchange", "K, the number of networks")
    beta: float | None = _option(
        None,
        number(0, 1),
        "exchange",
        "share of the consensus that a member takes in; 0 trains independently (default: the "
        "trainer chooses how tightly to couple, unless given --beta, --every or --extrapolate; "
        "then 0.1, or 1 to extrapolate)",
    )
    every: int | None = _option(
        None,
        whole(1),
        "exchange",
        "T, the steps between exchanges (default: as for --beta; 10, or 2 to extrapolate)",
    )
    extrapolate: bool | None = _option(
        None,
        boolean,
        "exchange",
        "couple tightly: blend fully, and stretch the move to the length of the members' own",
    )
    weighting: str = _option(
        "layer", choice("layer", "element", "uniform"), "exchange", "layer, element or uniform"
    )
    beta_follows_lr: bool = _option(
        False, boolean, "exchange", "scale beta by the learning rate over its peak"
    )

    epochs: int = _option(6, whole(1), "training", "passes over the data by each member", free=True)
    batch_size: int = _option(128, whole(2), "training", "images in one member's step")
    optimizer: str = _option("sgd", choice("sgd", "adamw"), "training", "sgd or adamw")
    lr: float | None = _option(
        None,
        number(0, above=True),
        "training",
        "the peak learning rate (default: 0.05 for sgd and 0.001 for adamw; to fine-tune 0.01 and "
        "0.001, or a tenth of those for a network without BatchNorm)",
    )
    lr_scaling: float = _option(
        0.0, number(0, 1), "training", "multiply the rate by K to this power (unless beta is 0)"
    )
    lr_schedule: str = _option(
        "steps",
        choice("steps", "linear", "cosine"),
        "training",
        "steps cuts the rate at --milestones; linear and cosine lower it to 0",
    )
    warmup: float = _option(
        0.0, number(0, 1), "training", "share of the run over which the rate rises from 0"
    )
    milestones: tuple[float, ...] = _option(
        (0.667,),
        listed(number(0, 1)),
        "training",
        "shares of the run after which the rate is cut, such as 0.3,0.6,0.9",
    )
    lr_decay: float = _option(0.1, number(0, 1), "training", "factor of each cut")
    momentum: float = _option(0.9, number(0, 1), "training", "SGD's momentum")
    nesterov: bool = _option(True, boolean, "training", "Nesterov's form of momentum")
    weight_decay: float = _option(
        1e-4, number(0), "training", "weight decay; for adamw 0.05, and none on biases and norms"
    )
    label_smoothing: float = _option(
        0.0, number(0, 1), "training", "share of a label that is spread over all classes"
    )
    clip_grad_norm: float | None = _option(
        None, number(0, above=True), "training", "clip each member's gradient to this norm"
    )
    flip: bool = _option(False, boolean, "training", "mirror half of the images")
    pad: int = _option(
        0,
        whole(0, MAX_IMAGE_SIZE),
        "training",
        "pad by this many black pixels, then crop at random",
    )
    min_crop: float | None = _option(
        None,
        number(0, 1, above=True),
        "training",
        "least share of an image that a random resized crop keeps; 1 is no crop (default: 1, or "
        "0.35 for a folder that streams)",
    )
    shared_batches: bool = _option(False, boolean, "training", "give all members the same batches")
    shared_init: bool | None = _option(
        None,
        boolean,
        "training",
        "give all members the same initial weights (default: yes, unless beta is 0 or they "
        "share batches)",
    )
    seed: int = _option(
        0, whole(0), "training", "decides initial weights, data order and augmentation"
    )

    device: str = _option(
        "auto", str.lower, "hardware and output", "cpu, cuda, cuda:1, ...", free=True
    )
    schedule: str = _option(
        "auto",
        choice("auto", "sequential", "threads", "traced", "vmap", "streams", "graphs"),
        "hardware and output",
        "sequential, threads (CPU), traced, vmap, streams or graphs (CUDA)",
        free=True,
    )
    lanes: int | None = _option(
        None, whole(1), "hardware and output", "members in flight at once", free=True
    )
    precision: str = _option(
        "auto",
        choice("auto", "float32", "bfloat16"),
        "hardware and output",
        "float32 or bfloat16; auto is bfloat16 for the built-in networks, where it is native",
        free=True,
    )
    compile: bool = _option(False, boolean, "hardware and output", "use torch.compile", free=True)
    workers: int | None = _option(
        None,
        whole(0, 256),
        "hardware and output",
        "processes that decode a folder that streams (default: one a core, up to 8)",
        free=True,
    )
    checkpoint_every: int | None = _option(
        None,
        whole(1),
        "hardware and output",
        "epochs between checkpoints (default: as often as costs under 5 percent of the time)",
        free=True,
    )
    eval_every: int = _option(
        1, whole(1), "hardware and output", "epochs between evaluations", free=True
    )
    tensorboard: bool = _option(
        False,
        boolean,
        "hardware and output",
        "also log to the run folder's tensorboard/",
        free=True,
    )

    def to_yaml(self) -> str:
        return yaml.safe_dump(
            asdict(self), sort_keys=False, allow_unicode=True, default_flow_style=None
        )

    def fixed(self) -> dict[str, Any]:
        """The options that decide what a step computes."""
        return {
            name: getattr(self, name)
            for name, option in OPTIONS.items()
            if not option.metadata["free"]
        }


OPTIONS = {option.name: option for option in fields(Config)}
_ALIASES = {"k": "members", "t": "every", "learning_rate": "lr"}


def resolve(chosen: Mapping[str, Any]) -> Config:
    """Fills in whatever was not chosen from the recipe."""
    recipe = chosen.get("recipe", "fine-tune" if chosen.get("pretrained") else Config.recipe)
    values = {"recipe": recipe, **RECIPES[recipe]}
    if "momentum" in chosen or "nesterov" in chosen:
        values["optimizer"] = "sgd"
    if recipe in ("paper", "authors-code") and chosen.get("pretrained"):
        values["lr"] = 0.001
    # A recipe's rate and decay are those of its own optimizer.
    if chosen.get("optimizer", values.get("optimizer")) == "adamw":
        values |= {"lr": 0.001, "weight_decay": 0.05}
    values["lr"] = None if recipe == "fine-tune" else values.get("lr", SGD_RATE)
    if recipe == "authors-code" and squash(chosen.get("dataset", Config.dataset)).startswith(
        "fashion"
    ):
        values |= {"flip": False, "pad": 0, "image_size": 32}
    # A recipe's blend gives way as a whole to one of the other kind.
    if values.get("extrapolate"):
        if chosen.get("beta") is not None or chosen.get("extrapolate") is False:
            values |= {"extrapolate": None, "every": None}
    elif chosen.get("extrapolate"):
        values |= {"beta": None, "every": None, "shared_init": None}
    if "milestones" in chosen or "lr_decay" in chosen:
        values["lr_schedule"] = "steps"
    return Config(**{**values, **chosen})


def _check_limits(raw: bytes, path: Path) -> None:
    if len(raw) > _MOST_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_BYTES >> 10} KB, the limit for options")
    depth = aliases = 0
    for event in yaml.parse(raw, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        aliases += isinstance(event, yaml.AliasEvent)
        if depth > _DEEPEST or aliases > _MOST_ALIASES:
            raise ValueError(
                f"{path} is nested over {_DEEPEST} deep, or has over {_MOST_ALIASES} aliases"
            )


def read_file(path: Path) -> dict[str, Any]:
    """The options in a YAML file. Values stay text until their option's own parser reads them, so
    `1e-3` is a number and `no` need not be a boolean."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        _check_limits(raw, path)
        root = yaml.compose(raw, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must hold lines of the form 'option: value'")
    chosen: dict[str, Any] = {}
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        try:
            if not isinstance(key, yaml.ScalarNode):
                raise ValueError("expected an option's name")
            name = match(str(key.value), [*OPTIONS, *_ALIASES], "option")
            name = _ALIASES.get(name, name)
            place += f", {name}"
            if name in chosen:
                raise ValueError("this option is set twice")
            chosen[name] = _read_value(name, node)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    return chosen


def _read_value(name: str, node: yaml.Node) -> Any:
    option = OPTIONS[name]
    if node.tag.endswith(":null") and option.default is None:
        return None
    parts = node.value if isinstance(node, yaml.SequenceNode) and name == "milestones" else [node]
    if not all(isinstance(part, yaml.ScalarNode) and part.value for part in parts):
        raise ValueError("expected one value")
    return option.metadata["parse"](",".join(part.value for part in parts))
