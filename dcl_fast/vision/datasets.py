"""Loads a run's images: a built-in data set or a folder, split for training and evaluation."""

import base64
import gzip
import os
import zlib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from dcl_fast.devices import require_memory
from dcl_fast.runs.extras import optional
from dcl_fast.vision import files, folders, networks
from dcl_fast.vision.config import DATASETS, Config
from dcl_fast.vision.exported import Card
from dcl_fast.vision.files import Images, Source
from dcl_fast.vision.images import Preprocessing, statistics

FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_FASHION_FILES = [
    f"{split}-{part}-ubyte"
    for split in ("train", "t10k")
    for part in ("images-idx3", "labels-idx1")
]
_DEFAULT_MAX_SIZE = 224
_STREAMED_CROP = 0.35
_LISTED = 20  # classes
_TEST_SHARE = 0.2  # of a folder that sets nothing apart

Split = tuple[Tensor, Tensor]  # [N, height, width, channels] uint8, and [N] labels


@dataclass
class Data:
    identity: str  # a built-in name, or a checksum that stays when the folder moves
    classes: list[str]
    train: Images
    test: Images
    validation: Images | None
    min_crop: float
    # Of a folder: the fingerprints of the images that are not for testing, and the others' sum.
    fingerprints: str | None = None
    test_checksum: int | None = None

    def describe(self) -> str:
        counts = files.labels_of(self.train).bincount(minlength=len(self.classes)).tolist()
        named = [f"{name} ({count:,})" for name, count in zip(self.classes, counts, strict=True)]
        more = f" and {len(named) - _LISTED:,} more" * (len(named) > _LISTED)
        splits = {"training": self.train, "validation": self.validation, "test": self.test}
        sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items() if split)
        sizes += " images" + " (streamed)" * isinstance(self.train, files.FileData)
        return f"{sizes} in {len(named):,} classes: {', '.join(named[:_LISTED])}{more}"

    @property
    def preprocessing(self) -> Preprocessing:
        return self.train.preprocessing


def _read_idx(path: Path) -> Tensor:
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, IndexError) as error:
        raise ValueError(f"{path} is damaged or cut short; fetch it again ({error})") from None


def _find_fashion(root: Path) -> list[Path] | None:
    for folder in (root, root / "FashionMNIST" / "raw"):
        for ending in (".gz", ""):
            paths = [folder / (name + ending) for name in _FASHION_FILES]
            if all(path.is_file() for path in paths):
                return paths
    return None


def _download(name: str, root: Path, wanted: str) -> None:
    torchvision = optional("torchvision", f"downloading {name}")
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".download.lock"):  # one process of a machine fetches for all
            getattr(torchvision.datasets, name)(root, download=True)
    except (OSError, RuntimeError) as error:
        raise OSError(
            f"could not download {name}. Put {wanted} in {root}, or name the folder that has "
            "it with "
            f"--data-dir. ({' '.join(str(error).split())[:200]})"
        ) from None


def load_fashion(root: Path) -> tuple[Split, Split]:
    if _find_fashion(root) is None:
        _download("FashionMNIST", root, ", ".join(f"{name}.gz" for name in _FASHION_FILES))
    images, labels, test_images, test_labels = map(_read_idx, _find_fashion(root) or ())
    return (images[..., None], labels.long()), (test_images[..., None], test_labels.long())


def _load_mini() -> tuple[Split, Split]:
    with (
        (resources.files(__package__) / "fashion_mini" / "sample.npz").open("rb") as file,
        np.load(file) as arrays,
    ):
        train, test = (
            (
                torch.from_numpy(arrays[f"{split}_images"]),
                torch.from_numpy(arrays[f"{split}_labels"]).long(),
            )
            for split in ("train", "test")
        )
    return train, test


def _load_cifar(name: str, root: Path) -> tuple[Split, Split, list[str]]:
    kind = getattr(optional("torchvision", f"reading {name}").datasets, name)
    if not (root / kind.base_folder).is_dir():
        _download(name, root, f"the archive {kind.url}")
    try:
        train, test = kind(root, train=True), kind(root, train=False)
    except RuntimeError:
        raise ValueError(
            f"{root / kind.base_folder} is damaged; delete it to fetch it again"
        ) from None
    first, second = (
        (torch.from_numpy(s.data).contiguous(), torch.tensor(s.targets)) for s in (train, test)
    )
    return first, second, train.classes


def _hold_out(labels: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Indices kept and held out, class by class. The seed is fixed: runs with different seeds are
    scored on the same images."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held = torch.zeros(len(labels), dtype=torch.bool)
    by_class = order[labels[order].argsort(stable=True)]
    for rows in by_class.split(labels.unique(return_counts=True)[1].tolist()):
        held[rows[: min(len(rows) - 1, max(1, round(share * len(rows))))]] = True
    if not held.any():
        raise ValueError("there are too few images to hold any out: each class has one")
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]


def _listing(found: folders.Files, classes: list[str]) -> tuple[list[Path], Tensor]:
    numbers = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in found if name not in numbers]:
        raise ValueError(f"the model was not trained on the classes {unknown[:5]}")
    labels = [numbers[name] for name, paths in found.items() for _ in paths]
    return [path for paths in found.values() for path in paths], torch.tensor(labels)


def _load_folder(
    config: Config, size: int | None, known: list[str] | None
) -> tuple[list[tuple[Source, Tensor]], int, list[str], tuple[str, str, int]]:
    train_files, test_files = folders.scan(root := Path(config.dataset))
    classes = sorted({*train_files, *(test_files or ())})
    if classes != known and (unseen := [name for name in classes if name not in train_files]):
        spelt = {name.casefold(): name for name in train_files}.get(unseen[0].casefold())
        raise ValueError(
            f"class '{spelt}' in {root} is spelt '{unseen[0]}' in the other split; rename one"
            if spelt
            else f"the held-out images in {root} have classes that the training images lack: "
            f"{unseen[:5]}. Both splits need a folder for each class"
        )
    if len(classes) < 2:
        raise ValueError(
            f"{root} has one class, '{classes[0]}'; it needs a folder for each of two or more"
        )

    def divided(paths: list[Path], labels: Tensor, share: float) -> list[tuple[list[Path], Tensor]]:
        return [
            ([paths[i] for i in rows.tolist()], labels[rows]) for rows in _hold_out(labels, share)
        ]

    train = _listing(train_files, classes)
    if size is None:
        side = folders.usual_size(train[0])
        size = networks.suited_size(config, side) or min(side, _DEFAULT_MAX_SIZE)
    train, test = (
        (train, _listing(test_files, classes)) if test_files else divided(*train, _TEST_SHARE)
    )
    tested = folders.fingerprints(test[0])
    seen = b"".join(sorted(set(folders.fingerprints(train[0])) - set(tested)))
    marks = base64.b64encode(seen).decode(), zlib.crc32(b"".join(tested))
    streams = files.is_large(len(train[0]) + len(test[0]), size, 3)
    train, *validation = divided(*train, config.val_fraction) if config.val_fraction else [train]
    return (
        [
            (files.opened(paths, size, 3, streams), labels)
            for paths, labels in (train, test, *validation)
        ],
        size,
        classes,
        (folders.identity(train_files), *marks),
    )


def _resized(images: Tensor, size: int | None) -> Tensor:
    if size in (None, images.shape[1]):
        return images
    assert size is not None
    needed = len(images) * size * size * images.shape[3]
    require_memory(
        needed, images.device, f"{len(images)} images of {size} pixels", "lower --image-size"
    )
    planes = F.interpolate(
        images.permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True
    )
    return planes.permute(0, 2, 3, 1).contiguous()


def _load_named(config: Config) -> tuple[list[Split], list[str]]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dcl_fast"
    root = Path(config.data_dir or cache)
    if config.dataset.startswith("cifar"):
        train, test, classes = _load_cifar(config.dataset.upper(), root)
    else:
        train, test = _load_mini() if config.dataset == "fashion-mini" else load_fashion(root)
        classes = list(FASHION_CLASSES)
    splits = [train, test]
    if config.val_fraction:
        kept, held = (
            (train[0][rows], train[1][rows]) for rows in _hold_out(train[1], config.val_fraction)
        )
        splits = [kept, test, held]
    return splits, classes


def _statistics(source: Source, size: int) -> tuple[tuple[float, ...], ...]:
    if not isinstance(source, Tensor):  # the images that `statistics` would pick
        source = folders.decode(source[:: max(1, len(source) * size * size * 3 >> 26)], size, 3)
    return statistics(source)


def load(config: Config, known: Card | None = None) -> Data:
    """A run that has been trained on it already keeps the classes and preprocessing `known`."""
    marks: list[Any] = []
    splits: list[tuple[Source, Tensor]]
    size = known.preprocessing.size if known else config.image_size
    if config.dataset in DATASETS:
        (named, classes), identity = _load_named(config), config.dataset
        _, side, _, channels = named[0][0].shape
        size = size or networks.suited_size(config, side) or side
        splits = [(_resized(images, size), labels) for images, labels in named]
    else:
        channels, seen = 3, known.classes if known else None
        splits, size, classes, (identity, *marks) = _load_folder(config, size, seen)
    train, test, *rest = splits
    if known:
        preprocessing = known.preprocessing
    else:
        mean, std = networks.weights_statistics(config, channels) or _statistics(train[0], size)
        preprocessing = Preprocessing(size, mean, std)
    least = config.min_crop or (1.0 if isinstance(train[0], Tensor) else _STREAMED_CROP)
    return Data(
        identity,
        classes,
        files.labelled(*train, preprocessing, config.flip, config.pad, least),
        files.labelled(*test, preprocessing),
        files.labelled(*rest[0], preprocessing) if rest else None,
        least,
        *marks,
    )


def load_test(config: Config, card: Card, home: Path | None) -> Images:
    """The test images, prepared and labelled for a trained model. Those that it has seen are left
    out. Where they are not known, the data that it was trained on, at `home`, must be unchanged.
    """
    classes, preprocessing, trained_on = card.classes, card.preprocessing, card.dataset
    seen = card.training_images
    channels = len(preprocessing.mean)
    if config.dataset in DATASETS:
        (_, (images, labels), *_), names = _load_named(config)
        if names != classes:
            raise ValueError(f"the model's classes are not those of {config.dataset}")
        if images.shape[3] != channels:
            raise ValueError(
                f"the model takes {channels} channel(s); {config.dataset} has {images.shape[3]}"
            )
        return files.labelled(_resized(images, preprocessing.size), labels, preprocessing)
    whole, apart = folders.scan(root := Path(config.dataset))
    paths, labels = _listing(apart or whole, classes)
    rows: Any = torch.arange(len(paths))
    if seen is not None:
        raw, size = base64.b64decode(seen), folders.FINGERPRINT_BYTES
        trained = {raw[start : start + size] for start in range(0, len(raw), size)}
        rows = rows[[mark not in trained for mark in folders.fingerprints(paths)]]
        if not len(rows):
            raise ValueError(f"every image in {root} is one that the model was trained on")
    elif (
        home
        and root.is_relative_to(home)
        and (
            folders.identity(whole) != trained_on if root == home else not folders.is_held_out(root)
        )
    ):
        raise ValueError(
            f"{root} is not the folder as it was in training, and this run does not record which "
            "images it saw; name a folder of test images with --dataset"
        )
    elif not apart and folders.identity(whole) == trained_on:
        rows = _hold_out(labels, _TEST_SHARE)[1]
    return files.of_files([paths[i] for i in rows.tolist()], labels[rows], preprocessing)
