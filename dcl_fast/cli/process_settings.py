"""Process-wide settings, which the commands apply and library code never does."""

import os
import sys

import torch


def configure_process() -> None:
    # Let cuDNN time its algorithms for each shape.
    torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic
    raise_mmap_threshold()
    # `--model module:function` may name a file in the working directory. `python -m` searches
    # there, but a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def raise_mmap_threshold() -> None:
    """Make glibc's allocator keep freed blocks of up to 31 MB.

    It unmaps large blocks until it has seen one freed, so every step would fault its activations
    in again. The block is never touched, so it costs no memory.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
