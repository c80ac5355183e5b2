"""Takes every path of the kernel once, on small inputs, for compute-sanitizer to watch.

Usage: python scripts/kernel_tour.py DEVICE
"""

import sys
from itertools import product

import torch

import dcl_fast as dcl
from dcl_fast.devices import resolve_device
from dcl_fast.exchange import native
from dcl_fast.exchange.memory import DTYPES
from dcl_fast.exchange.options import WEIGHTINGS

SIZES = [4096, 5, 0, 1203]  # aligned and split, whole, empty, unaligned and split

device = resolve_device(sys.argv[1])
native.tuning.item_bytes, native.tuning.blocks = 4096, 4
for dtype, weighting, members in product(DTYPES, WEIGHTINGS, (3, 20)):
    rows = [torch.randn(sum(SIZES)).to(device, dtype) for _ in range(members)]
    dcl.communicate_flat(rows, SIZES, weighting=weighting, backend="native")
    dcl.consensus([{"all": row} for row in rows], weighting, backend="native")
    dcl.communicate_flat(
        rows, SIZES, [k % 3 / 2 for k in range(members)], weighting, backend="native"
    )
    if weighting != "element":
        tight = dcl.Communicator.from_flat(
            rows, SIZES, 1, 1, weighting, extrapolate=True, backend="native"
        )
        for _ in range(2):
            torch._foreach_add_(rows, [0.1 * torch.randn_like(row) for row in rows])
            tight.step()
dcl.communicate_flat(torch.randn(300, 70, device=device), [70], backend="native")
torch.get_device_module(device).synchronize()
print(f"done on {device}")
