"""The tasks of study.py. Each is small enough for a member to train in a few CPU seconds."""

import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from dcl_fast.data.tensor_data import INDEX_BITS, TensorData
from dcl_fast.vision import datasets, networks
from dcl_fast.vision.config import Config, resolve
from dcl_fast.vision.images import ImageData


def sgd(parameters, lr, decay=1e-4):
    return torch.optim.SGD(parameters, lr, 0.9, weight_decay=decay, nesterov=True, fused=True)


def adamw(parameters, lr):
    return torch.optim.AdamW(parameters, lr, fused=True)


@dataclass(frozen=True)
class Task:
    data: Callable  # the folders of the data sets -> the training data and the held-out data
    model: Callable
    epochs: int
    batch_size: int
    lr: float = 0.05
    optimizer: Callable = sgd
    loss: Callable = F.cross_entropy
    by_loss: bool = False  # scored by the loss, rather than by accuracy in %
    sizes: tuple = (4, 16)
    recipe: str = "large-k"  # whose rate schedule it has


def _images(config, count):
    data = datasets.load(config)
    images, labels = (tensor[:count] for tensor in data.train.tensors)
    return ImageData(images, labels, data.preprocessing, config.flip, config.pad), data.test


def fashion(folders, count, **augmentation):
    options = {"data_dir": folders["fashion"], "image_size": 14, **augmentation}
    return _images(Config(dataset="fashion-mnist", **options), count)


def shipped(folders):
    return _images(Config(), None)


def readme(folders):
    """Scored on all 10,000 test images: the shipped 1,000 cannot show half a point."""
    train, _ = shipped(folders)
    test = datasets.load(Config(dataset="fashion-mnist", data_dir=folders["fashion"])).test
    return train, ImageData(*test.tensors, train.preprocessing)


def cifar(folders, count, size=16):
    """Of the training images and half of the test images, the first `count`; and the other half."""
    data = datasets.load(Config(dataset=folders["cifar"], image_size=size))
    shuffled = [
        [
            tensor[torch.randperm(len(part), generator=torch.manual_seed(0))]
            for tensor in part.tensors
        ]
        for part in (data.train, data.test)
    ]
    images, labels = map(torch.cat, zip(*shuffled, strict=True))
    held_out = len(data.test) // 2
    count = min(count, len(labels) - held_out)
    return (
        ImageData(images[:count], labels[:count], data.preprocessing, flip=True, pad=1),
        ImageData(images[-held_out:], labels[-held_out:], data.preprocessing),
    )


def mlp(inputs, outputs, width=128):
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(width, outputs))


class Windows(TensorData):
    """Windows drawn anew from a text, so that no two members read the same ones."""

    LENGTH = 32

    def __init__(self, text, count):
        super().__init__(torch.arange(count))
        self.windows = text.unfold(0, self.LENGTH + 1, 1)

    def get_batch(self, keys):
        rows = self.windows[(keys >> INDEX_BITS) % len(self.windows)].long()
        return rows[:, :-1], rows[:, 1:]


def python_source(folders):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))

    def text(paths):
        raw = bytearray(b"".join(path.read_bytes() for path in paths))
        return torch.frombuffer(raw, dtype=torch.uint8).clamp(max=127)

    held_out = Windows(text(files[::10]), 4000)
    keys = torch.randint(1 << 31, (4000,), generator=torch.manual_seed(0)) << INDEX_BITS
    train = Windows(text(path for i, path in enumerate(files) if i % 10), 4000)
    return train, TensorData(*held_out.get_batch(keys))


class Characters(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.letters, self.head = nn.Embedding(128, width), nn.Linear(width, 128)
        self.places = nn.Parameter(0.1 * torch.randn(Windows.LENGTH, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(width)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(Windows.LENGTH))

    def forward(self, letters):
        x = self.letters(letters) + self.places
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(self.norm(x)).transpose(1, 2)


def friedman(folders, count):
    """Friedman's first regression problem (1991): five inputs that matter, five that do not."""
    generator = torch.manual_seed(0)
    x = torch.rand(count + 10_000, 10, generator=generator)
    y = 10 * (torch.pi * x[:, 0] * x[:, 1]).sin() + 20 * (x[:, 2] - 0.5) ** 2
    y += 10 * x[:, 3] + 5 * x[:, 4] + torch.randn(len(x), generator=generator)
    x, y = (x - x.mean(0)) / x.std(0), ((y - y.mean()) / y.std())[:, None]
    return TensorData(x[:count], y[:count]), TensorData(x[count:], y[count:])


def _resnet():
    import torchvision
    from huggingface_hub import hf_hub_download

    model = torchvision.models.resnet18()
    path = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    model.load_state_dict(networks.read_weights(Path(path)))
    return model


@torch.no_grad()
def resnet_features(folders, count):
    """What ResNet-18's first two stages, which stay frozen, make of the images."""
    frozen = nn.Sequential(*list(_resnet().children())[:6]).eval()

    def features(data):
        batches = (data.get_batch(keys)[0] for keys in torch.arange(len(data)).split(250))
        return TensorData(torch.cat(list(map(frozen, batches))).contiguous(), data.tensors[1])

    train, held_out = cifar(folders, count, size=48)
    return features(ImageData(*train.tensors, train.preprocessing)), features(held_out)


def resnet_stage():
    return nn.Sequential(
        _resnet().layer3, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10)
    )


def _cnn(channels, size):
    return partial(networks.small_cnn, channels, 10, size)


QUICK = resolve({})  # the options of `dcl-fast train`
TASKS = {
    "cifar-1": Task(partial(cifar, count=15_000), _cnn(3, 16), 1, 32, sizes=(2, 4, 8, 16, 32)),
    "fashion-mlp-1": Task(partial(fashion, count=48_000), partial(mlp, 196, 10), 1, 32),
    "text-1": Task(python_source, Characters, 1, 8, 0.01, adamw, by_loss=True),
    "fashion-augmented-3": Task(
        partial(fashion, count=20_000, flip=True, pad=1), _cnn(1, 14), 3, 64, sizes=(4,)
    ),
    "cifar-25": Task(
        partial(cifar, count=2000),
        _cnn(3, 16),
        25,
        64,
        0.05,
        partial(sgd, decay=5e-4),
    ),
    "fashion-6": Task(partial(fashion, count=12_000), _cnn(1, 14), 6, 64, sizes=(4,)),
    "readme-6": Task(
        readme, _cnn(1, 28), QUICK.epochs, QUICK.batch_size, QUICK.lr, sizes=(4,), recipe="quick"
    ),
    # The defaults were chosen without these two.
    "regression-10": Task(
        partial(friedman, count=4000),
        partial(mlp, 10, 1),
        10,
        32,
        3e-3,
        adamw,
        F.mse_loss,
        by_loss=True,
    ),
    "fine-tune-4": Task(
        partial(resnet_features, count=512), resnet_stage, 4, 16, 3e-3, adamw, sizes=(4,)
    ),
}
