"""Small networks of the kinds that users write themselves, for timing the Trainer."""

import math

import torch
from torch import Tensor, nn

# Each one's usual sample.
SHAPES = {"mlp": (64,), "mlp-dropout": (64,), "transformer": (16,), "cnn": (1, 28, 28)}


class _Transformer(nn.Module):
    """Two layers, 32 wide, that classify a sequence of tokens."""

    def __init__(self, length: int, classes: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(64, 32), nn.Parameter(torch.zeros(length, 32))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(32, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        scores: Tensor = self.head(self.layers(self.tokens(tokens) + self.places).mean(1))
        return scores


def build(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    if name == "transformer":
        return _Transformer(shape[0], classes)
    if name == "cnn":
        return nn.Sequential(
            *(nn.Conv2d(shape[0], 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            nn.Flatten(),
            nn.Linear(32 * math.prod(side // 4 for side in shape[1:]), classes),
        )
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in (math.prod(shape), 64):
        layers += [nn.Linear(inputs, 64), nn.ReLU(), *[nn.Dropout(0.1)] * (name == "mlp-dropout")]
    return nn.Sequential(*layers, nn.Linear(64, classes))


def random_samples(model: nn.Module, size: tuple[int, ...]) -> torch.Tensor:
    """Tokens, if its first layer is an Embedding."""
    first = next(module for module in model.modules() if not list(module.children()))
    tokens = first.num_embeddings if isinstance(first, nn.Embedding) else 0
    return torch.randint(tokens, size) if tokens else torch.randn(size)
