"""Sweeps the kernel's tuning parameters, and prints time over the floor, best setting first.

The defaults are in csrc/cuda/shape.h and csrc/cpu/cpu.cpp. -1 stands for them here.

Usage: python scripts/tune_kernel.py DEVICE [NETWORK]
"""

import sys
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch
from tabulate import tabulate

from dcl_fast import Communicator
from dcl_fast.bench import exchange, shapes
from dcl_fast.bench.timing import interleave
from dcl_fast.devices import resolve_device
from dcl_fast.exchange import native

CASES = [
    ("resnet18", 8, "layer", torch.float32),
    ("resnet18", 8, "layer", torch.bfloat16),
    ("densenet121", 4, "layer", torch.float32),
    ("mobilenet_v2", 64, "layer", torch.float32),
    ("mobilenet_v2", 64, "element", torch.float32),
]

device = resolve_device(sys.argv[1])
if sys.argv[2:]:
    CASES = [(sys.argv[2], 8, "layer", torch.float32)]
grid = [(-1, 128 << 10, 1 << 20), (-1,), (-1,)]
if device.type == "cuda":
    grid = [(32 << 10, -1, 128 << 10), (2 << 20, -1, 32 << 20), (-1,)]
ratios = {setting: [] for setting in product(*grid)}
for name, members, weighting, dtype in CASES:
    case = exchange.Case(name, shapes.skeleton(name), members, dtype, device)
    runs = {"floor": partial(case.flat.mul_, 0.9)}
    for setting in ratios:
        native.tuning = native.Tuning(*setting)
        runs[setting] = Communicator.from_flat(case.flat, case.sizes, weighting=weighting).exchange
    timings = interleave({key: partial(case.sample, "flat", run) for key, run in runs.items()}, 7)
    for setting, found in ratios.items():
        found.append(timings[setting].median / timings["floor"].median)

rows = sorted([geometric_mean(found), *setting, *found] for setting, found in ratios.items())
labels = [f"{name}\nK={members} {weighting}\n{dtype}" for name, members, weighting, dtype in CASES]
print(tabulate(rows, ["mean", "item bytes", "lag bytes", "blocks", *labels], floatfmt=".2f"))
