"""Labelled image files: decoded once if that takes little memory, and otherwise at each use."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from dcl_fast.data.tensor_data import INDEX_BITS
from dcl_fast.vision import folders
from dcl_fast.vision.crops import CroppedData, boxes
from dcl_fast.vision.images import ImageData, Preprocessing

MOST_RESIDENT = 2 << 30  # bytes of decoded images
_MOST_WORKERS = 8


class FileData(Dataset[tuple[Tensor, Tensor]]):
    """Decodes a sample when it is asked for. It has ImageData's augmentation, and crops from the
    whole photo."""

    def __init__(
        self,
        paths: Sequence[Path],
        labels: Tensor,
        preprocessing: Preprocessing,
        flip: bool = False,
        pad: int = 0,
        least: float = 1,
    ) -> None:
        # One array: a forked worker would copy a list of objects, by counting references to them.
        self._paths, self.labels = np.array([os.fsencode(path) for path in paths]), labels
        self.preprocessing, self.flip, self.pad, self.least = preprocessing, flip, pad, least

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        key, inputs = torch.randint(1 << 31, (1,)) << INDEX_BITS, self.preprocessing

        def crop(aspect: float) -> list[float]:
            return [part.item() for part in boxes(key, self.least, aspect)]

        path = Path(os.fsdecode(self._paths[index]))
        pixels = folders.read(path, inputs.size, len(inputs.mean), crop if self.least < 1 else None)
        one = ImageData(pixels[None], self.labels[index, None], inputs, self.flip, self.pad)
        images, labels = one.get_batch(key)
        return images[0], labels[0]


Images = ImageData | FileData
Source = Tensor | list[Path]  # [N, height, width, channels] uint8, or files to stream


def is_large(count: int, size: int, channels: int) -> bool:
    return count * size * size * channels > MOST_RESIDENT


def opened(paths: list[Path], size: int, channels: int, streams: bool) -> Source:
    """Either way, a file that is no image is named now."""
    if not streams:
        return folders.decode(paths, size, channels)
    folders.check(paths, size, channels)
    return paths


def labelled(
    source: Source,
    labels: Tensor,
    preprocessing: Preprocessing,
    flip: bool = False,
    pad: int = 0,
    least: float = 1,
) -> Images:
    """Random crops keep at `least` that share of an image."""
    if not isinstance(source, Tensor):
        return FileData(source, labels, preprocessing, flip, pad, least)
    data = ImageData(source, labels, preprocessing, flip, pad)
    return CroppedData(data, least) if least < 1 else data


def of_files(paths: list[Path], labels: Tensor, preprocessing: Preprocessing) -> Images:
    """For a trained network."""
    shape = preprocessing.size, len(preprocessing.mean)
    return labelled(opened(paths, *shape, is_large(len(paths), *shape)), labels, preprocessing)


def labels_of(data: Images) -> Tensor:
    return data.labels if isinstance(data, FileData) else data.tensors[1]


def workers_for(data: Images, asked: int | None = None, processes: int = 1) -> int:
    if not isinstance(data, FileData):
        return 0
    return (
        max(1, min(_MOST_WORKERS, (os.cpu_count() or 1) // processes)) if asked is None else asked
    )
