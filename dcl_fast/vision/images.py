"""Labelled images as uint8 tensors, augmented a batch at a time on the device that holds them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dcl_fast.data.tensor_data import INDEX_BITS, TensorData


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a network's input: (pixel / 255 - mean) / std, at size x size."""

    size: int
    mean: tuple[float, ...]  # one a channel
    std: tuple[float, ...]


class ImageData(TensorData):
    """`images` is [N, height, width, channels]. Batches are normalised, and channels-last."""

    def __init__(
        self,
        images: Tensor,
        labels: Tensor,
        preprocessing: Preprocessing,
        flip: bool = False,
        pad: int = 0,
    ) -> None:
        super().__init__(images, labels)
        self.preprocessing, self.flip, self.pad = preprocessing, flip, pad
        std = torch.tensor(preprocessing.std)
        self._scale, self._shift = 1 / (255 * std), -torch.tensor(preprocessing.mean) / std

    def to(self, device: torch.device) -> "ImageData":
        moved = super().to(device)
        assert isinstance(moved, ImageData)
        moved._scale, moved._shift = self._scale.to(device), self._shift.to(device)
        return moved

    def get_batch(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = super().get_batch(keys)
        count, height, width, channels = images.shape
        if self.pad:
            choices, noise = 2 * self.pad + 1, keys >> (INDEX_BITS + 1)
            padded = F.pad(images, (0, 0, self.pad, self.pad, self.pad, self.pad))
            # [image, top, left, rows, a row's bytes]: every crop as a view, for one index to pick.
            crops = padded.flatten(2).unfold(1, height, 1).unfold(2, width * channels, channels)
            each = torch.arange(count, device=keys.device)
            images = crops[each, noise % choices, noise // choices % choices].view(images.shape)
        if self.flip:
            mirrored = (keys & (1 << INDEX_BITS)).bool().view(-1, 1, 1, 1)
            images = torch.where(mirrored, images.flip(2), images)
        # Whole rows at a time: broadcasting over three channels would defeat vectorisation.
        rows = images.reshape(count, height, -1).float()
        rows = rows.mul_(self._scale.repeat(width)).add_(self._shift.repeat(width))
        return rows.view(images.shape).permute(0, 3, 1, 2), labels


def statistics(images: Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, from counts, so that they are equal on every machine."""
    sample = images[:: max(1, images.numel() >> 26)]
    levels = torch.arange(256, dtype=torch.float64) / 255
    counts = torch.stack(
        [channel.flatten().bincount(minlength=256) for channel in sample.unbind(3)]
    )
    shares = counts.double() / counts.sum(1, keepdim=True)
    mean = shares @ levels
    std = (shares @ levels.square() - mean.square()).clamp(min=1e-4).sqrt()
    return tuple(round(x, 4) for x in mean.tolist()), tuple(round(x, 4) for x in std.tolist())
