"""Random resized crops, drawn from samples' keys."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dcl_fast.seeding import hash_int64
from dcl_fast.vision.images import ImageData

_MOST_STRETCH = math.log(4 / 3)


def boxes(keys: Tensor, least: float, aspect: float = 1) -> tuple[Tensor, ...]:
    """Left, top, width and height, as shares of an image that is `aspect` times as wide as high.
    A box covers from `least` of the largest square in the image to all of it."""
    bits = hash_int64(keys)
    area, stretch, x, y = ((bits >> shift & 0x7FFF) / 0x7FFF for shift in (1, 16, 31, 46))
    side = (least + (1 - least) * area).sqrt()
    stretch = ((stretch - 0.5) * _MOST_STRETCH).exp()
    width = (side * stretch * min(1, 1 / aspect)).clamp(max=1)
    height = (side / stretch * min(1, aspect)).clamp(max=1)
    return x * (1 - width), y * (1 - height), width, height


class CroppedData(ImageData):
    """Crops on the device that holds the images."""

    def __init__(self, data: ImageData, least: float) -> None:
        images, labels = data.tensors
        super().__init__(images, labels, data.preprocessing, data.flip, data.pad)
        self.least = least

    def get_batch(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = super().get_batch(keys)
        left, top, width, height = (part[:, None, None] for part in boxes(keys, self.least))
        size = images.shape[2]
        centres = (torch.arange(size, device=keys.device) + 0.5) / size
        places = torch.broadcast_tensors(left + width * centres, top + height * centres[:, None])
        grid = 2 * torch.stack(places, 3) - 1
        crops = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return crops.contiguous(memory_format=torch.channels_last), labels
