"""Seeded random inputs for the exchange, and the devices that tests are parametrised by."""

import random

import pytest
import torch
from torch import nn

import dcl_fast as dcl

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
WEIGHTINGS = ("layer", "element", "uniform")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def on_gpu(*values):
    return pytest.param(*values, marks=[pytest.mark.gpu, needs_gpu])


DEVICES = ["cpu", on_gpu("cuda")]


class Path:
    """One of the exchange's implementations."""

    def __init__(self, name):
        self.device = "cuda" if name.endswith("cuda") else "cpu"
        self.backend = "torch" if name.startswith("torch") else "native"

    def exchange(self, values, sizes, beta=0.1, weighting="layer", **options):
        flat = values.to(self.device, copy=True)
        self.alpha = dcl.communicate_flat(
            flat, sizes, beta, weighting, backend=self.backend, **options
        )
        return flat.cpu()

    def communicator(self, flat, sizes, **options):
        return dcl.Communicator.from_flat(flat, sizes, backend=self.backend, **options)


def random_sizes(rng: random.Random, budget: int):
    """Empty and tiny layers, sizes beside a vector's or a tile's edge, and any others."""
    sizes = []
    for _ in range(rng.randint(1, 6)):
        edge = 2 ** rng.randint(2, 14) + rng.choice((-1, 0, 0, 1))
        size = rng.choice((0, rng.randint(1, 9), edge, edge, rng.randint(0, budget)))
        sizes.append(min(size, budget))
        budget -= sizes[-1]
    return sizes


def random_values(rng: random.Random, members, sizes, dtype):
    """[members, sum(sizes)], with each layer ordinary or hostile in its own way."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    limits, layers = torch.finfo(dtype), []
    for size in sizes:
        x = torch.randn(members, size, generator=generator, dtype=torch.float64)
        kind, member = rng.randrange(12), rng.randrange(members)
        spots = torch.rand(members, size, generator=generator) < rng.choice((0.002, 0.3))
        if kind == 0:
            x *= limits.tiny  # around and below the smallest normal
        elif kind == 1:
            x = x.tanh() * limits.max * 0.99
        elif kind == 2:
            x[member] *= limits.max**0.75
        elif kind == 3:
            x[member] = rng.choice((0.0, torch.nan, torch.inf))
        elif kind == 4:
            x[spots] = rng.choice((0.0, torch.nan, torch.inf, -torch.inf))
        elif kind == 5:
            x = x[:1] + 1e-3 * x
        else:
            x *= 10 ** rng.uniform(-3, 1)
        layers.append(x.to(dtype))
    return torch.cat(layers, 1)


def random_moves(rng: random.Random, members, sizes, dtype):
    """Common weights, and members that have moved from them: each layer in its own way."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    common, moved = [], []
    for size in sizes:
        start, shared, *own = torch.randn(
            members + 2, size, generator=generator, dtype=torch.float64
        )
        start = (start * rng.choice((0, 1, 1, 100))).to(dtype)
        length = 10 ** rng.uniform(-2 if dtype.itemsize == 2 else -4, 0)
        x = start + length * (torch.stack(own) + rng.choice((0, 0.3, 3)) * shared)
        kind, member = rng.randrange(12), rng.randrange(members)
        if kind == 0:
            start = torch.full_like(start, torch.nan)  # no exchange yet
        elif kind == 1:
            x[member, size // 2 :] = rng.choice((torch.nan, torch.inf))
        elif kind == 2:
            x[member] += 1000 * length  # an edit
        elif kind == 3:
            x[:] = rng.choice((torch.nan, start, x[0].clone()))
        common.append(start)
        moved.append(x.to(dtype))
    return torch.cat(common), torch.cat(moved, 1)


def small_models(count, device="cpu", dtype=torch.float32):
    return [
        nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 5)
        ).to(device, dtype)
        for _ in range(count)
    ]


def flattened(models):
    """The members' trainable parameters as a [K, N] copy, in index order, and the layer sizes."""
    rows = [[p.detach().reshape(-1) for p in m.parameters() if p.requires_grad] for m in models]
    return torch.stack([torch.cat(row) for row in rows]).cpu(), [len(p) for p in rows[0]]
