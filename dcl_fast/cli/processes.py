"""Joins the other processes of a command that torchrun has started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

TIMEOUT = 600  # seconds


@contextmanager
def processes(device_name: str, timeout: int = TIMEOUT) -> Iterator[Any]:
    """The group that torchrun has set up, or None."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
        yield None
        return
    import torch
    import torch.distributed as dist

    from dcl_fast.devices import resolve_device

    if on_gpu := resolve_device(device_name).type == "cuda":
        if ":" in device_name:
            raise ValueError("under torchrun each process takes its own GPU; use --device cuda")
        torch.cuda.set_device(resolve_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timedelta(seconds=timeout))
    yield dist.group.WORLD
    # Not after a failure: the other ranks may be gone, and it would wait for them.
    dist.destroy_process_group()
