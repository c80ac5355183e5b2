"""Reads folders of images as people keep them."""

import os
import re
import statistics
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from dcl_fast.devices import require_memory
from dcl_fast.vision.values import squash

_TRAIN = ("train", "training")
_HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")  # the first serves
_UNLABELLED = ("pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled")
_FILLERS = "sets?|data|images?|imgs?|split|seg|single|[0-9]"  # as in "seg_train"
_ENDINGS = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".heic", ".heif"),  # HEIC is named as unreadable, not passed over
}
_COMPRESSED = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif"
_PIECE = 4096  # bytes
_CHECKED = 256  # of the images that stream, those that are decoded before training
_MOST_PIXELS = 1 << 28
_ORIENTATION = 0x0112
FINGERPRINT_BYTES = 6

Files = dict[str, list[Path]]  # by class name
Crop = Callable[[float], Sequence[float]]  # an image's aspect -> left, top, width, height as shares
T = TypeVar("T")


def _visible(folder: Path) -> Iterator[os.DirEntry[str]]:
    """Folders and images, in no order."""
    with os.scandir(folder) as entries:
        for entry in entries:
            hidden = entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir")
            if not hidden and (
                entry.is_dir() or os.path.splitext(entry.name)[1].lower() in _ENDINGS
            ):
                yield entry


def _name(path: Path | os.DirEntry[str]) -> str:
    """macOS spells accents as separate marks; a name must sort and match the same either way."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="backslashreplace"))


def _images_in(folder: Path) -> Iterator[Path]:
    for entry in sorted(_visible(folder), key=_name):
        path = folder / entry.name
        yield from _images_in(path) if entry.is_dir() else [path]


def _has_images(folder: Path) -> bool:
    return any(not entry.is_dir() or _has_images(Path(entry)) for entry in _visible(folder))


def _folders_in(folder: Path) -> list[Path]:
    """Those that hold images."""
    inner = (Path(entry) for entry in _visible(folder) if entry.is_dir())
    return sorted(filter(_has_images, inner), key=_name)


def images_at(path: Path) -> list[Path]:
    """A file, or those in a folder at any depth."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if not (found := list(_images_in(path)) if path.is_dir() else [path]):
        raise ValueError(f"{path} holds no images")
    return found


def _unwrapped(folder: Path) -> Path:
    """An archive often unpacks into one more folder."""
    while len(inner := _folders_in(folder)) == 1 and len(_folders_in(inner[0])) > 0:
        repeats = _name(inner[0]) == _name(folder)
        if not repeats and not any(map(_split_of, _folders_in(inner[0]))):
            break
        folder = inner[0]
    return folder


def _split_of(folder: Path) -> str | None:
    """Such as "train", for a folder named "Train" or "training_set"."""
    words = "|".join((*_TRAIN, *_HELD_OUT, *_UNLABELLED))
    found = re.fullmatch(f"(?:{_FILLERS})*({words})(?:{_FILLERS})*", squash(_name(folder)))
    return found and found[1]


def is_held_out(folder: Path) -> bool:
    return _split_of(folder) in _HELD_OUT


def _classes_in(folder: Path) -> Files:
    found = {_name(entry): list(_images_in(entry)) for entry in _folders_in(_unwrapped(folder))}
    if not found:
        raise ValueError(f"{folder} must hold a folder of images for each class, and it has none")
    return found


def scan(root: Path) -> tuple[Files, Files | None]:
    """The training files, and the held-out ones if the folder sets some apart."""
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    root = _unwrapped(root)
    splits = {folder: _split_of(folder) for folder in _folders_in(root)}
    others = [folder for folder, split in splits.items() if split is None]
    trains = [folder for folder, split in splits.items() if split in _TRAIN]
    held = [folder for name in _HELD_OUT for folder, split in splits.items() if split == name]
    # "train" beside "car" and "bus", with images directly in it, is a class.
    if not splits or (others and not any(map(_folders_in, (*trains, *held)))):
        return _classes_in(root), None
    if len(trains) != 1 or (others and not held):
        if others and not any(len(_folders_in(folder)) > 1 for folder in (*trains, *held)):
            return _classes_in(root), None
        raise ValueError(
            f"cannot tell classes from splits among {[_name(f) for f in splits][:8]} in {root}. "
            "Name the splits train and test; or for classes, rename those that sound like splits"
        )
    return _classes_in(trains[0]), _classes_in(held[0]) if held else None


def _each(work: Callable[[Path], T], files: list[Path], what: str) -> Iterator[T]:
    with (
        ThreadPoolExecutor(torch.get_num_threads()) as pool,
        tqdm(total=len(files), desc=what, leave=False, disable=None, delay=1) as bar,
    ):
        for first in range(0, len(files), 256):
            yield from pool.map(work, some := files[first : first + 256])
            bar.update(len(some))


def _fingerprint(path: Path) -> bytes:
    """Two pieces of compressed data tell photos apart, so a large folder need not be read whole."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        if size <= 4 * _PIECE or path.suffix.lower() not in _COMPRESSED:
            content = file.readall()
        else:
            pieces = (os.pread(file.fileno(), _PIECE, at) for at in (size // 2, size - _PIECE))
            content = b"".join([b"%d" % size, *pieces])
    return blake2b(content, digest_size=FINGERPRINT_BYTES).digest()


def fingerprints(files: list[Path]) -> list[bytes]:
    """Of their contents, whatever they are named."""
    return list(_each(_fingerprint, files, "listing images"))


def identity(found: Files) -> str:
    """The same for the same files, wherever their folder lies."""
    listing = [
        (name, _name(path), path.stat().st_size) for name, paths in found.items() for path in paths
    ]
    return f"{len(listing)} images, checksum {zlib.crc32(repr(listing).encode()):08x}"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(f"it has more than {_MOST_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


@contextmanager
def _our_limit() -> Iterator[None]:
    """Pillow's own is below a phone's 200 megapixels."""
    before, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


@_our_limit()
def usual_size(files: list[Path]) -> int:
    sides = []
    for path in files[:: max(1, len(files) // 200)]:
        with _opened(path) as image:
            sides.append(min(image.size))
    return max(8, statistics.median_low(sides))


def _upright(source: Image.Image) -> Image.Image:
    """Only the orientation is read, so that a fault in another EXIF tag does no harm."""
    source.load()
    image = source.copy()
    image.info = {key: value for key, value in source.info.items() if key == "transparency"}
    with suppress(Exception):
        image.getexif()[_ORIENTATION] = source.getexif()[_ORIENTATION]
    return ImageOps.exif_transpose(image)


def _pixels(
    path: Path | Image.Image, size: int, channels: int, crop: Crop | None = None
) -> tuple[Tensor, bool]:
    """And whether the file has more than 8 bits a value."""
    with _opened(path) if isinstance(path, Path) else nullcontext(path) as source:
        if source is not path:
            source.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a lower scale
        deep = ";16" in str(getattr(source, "tile", ""))
        image = _upright(source)
        if image.mode[0] in "IF":  # which convert() would clip rather than scale
            values, most, deep = np.asarray(image), 1 if image.mode == "F" else 65535, True
            if not 0 <= values.min() <= values.max() <= most:
                raise ValueError(
                    f"its values go from {values.min():g} to {values.max():g}, and not within 0 to "
                    f"{most}; save it with 8 bits"
                )
            levels = values * 255 + 0.5 if most == 1 else values >> 8
            image = Image.fromarray(levels.astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("RGB" if channels == 3 else "L")
        if crop is None:
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        else:
            left, top, width, height = crop(image.width / image.height)
            corners = np.array([left, top, left + width, top + height]).clip(0, 1) * (
                image.size * 2
            )
            image = image.resize((size, size), Image.Resampling.BILINEAR, tuple(corners))
        return torch.from_numpy(np.array(image)).view(size, size, channels), deep


@_our_limit()
def read(image: Path | Image.Image, size: int, channels: int, crop: Crop | None = None) -> Tensor:
    """[size, size, channels] uint8: the centre of the image, or the `crop`."""
    return _pixels(image, size, channels, crop)[0]


@_our_limit()
def check(files: list[Path], size: int, channels: int) -> None:
    """Opens every file, but decodes only a few."""

    def look(path: Path) -> None:
        with _opened(path):
            pass

    for _ in _each(look, files, "checking images"):
        pass
    decode(files[:: -(-len(files) // _CHECKED)], size, channels)


@_our_limit()
def decode(files: list[Path], size: int, channels: int) -> Tensor:
    """[N, size, size, channels] uint8."""
    needed, what = len(files) * size * size * channels, f"{len(files)} images of {size} pixels"
    require_memory(needed, torch.device("cpu"), what, "lower --image-size")
    images = torch.empty(len(files), size, size, channels, dtype=torch.uint8)
    peaks: dict[Path, int] = {}  # of the deep images
    decoded = _each(lambda path: _pixels(path, size, channels), files, "reading images")
    for row, (path, (pixels, deep)) in enumerate(zip(files, decoded, strict=True)):
        images.numpy()[row] = pixels.numpy()
        peaks |= {path: int(pixels.max())} if deep else {}
    if peaks and max(peaks.values()) < 64:
        raise ValueError(
            f"{next(iter(peaks))} and its like use under a quarter of their range, as 12-bit "
            "images in 16-bit files do, and would lose their contrast; scale them to the full range"
        )
    return images
