"""Seeds derived from the purpose of each random draw.

No generator state is carried between members, schedules or processes, or stored in a checkpoint.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def derive_seed(*keys: int | str) -> int:
    """Return a 63-bit seed, as in derive_seed(seed, "step", member_index, step).

    The keys are part of the checkpoint format: a resumed run needs the same ones.
    """
    digest = hashlib.blake2b(" ".join(map(str, keys)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def hash_int64(values: Tensor) -> Tensor:
    """Return a pseudorandom int64 for each value, with SplitMix64's constants."""
    values = values * -0x61C8864680B583EB
    values = values.bitwise_xor_(values >> 30).mul_(-0x40A7B892E31B1A47)
    return values.bitwise_xor_(values >> 27).mul_(-0x6B2FB644ECCEEE15)


def seed_host_generators(seed: int) -> None:
    """Seed the global generators of torch on the CPU, of NumPy and of Python."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_generators(seed: int, device: torch.device) -> None:
    seed_host_generators(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def get_python_generator_state() -> tuple[Any, ...]:
    """Return a value that changes with every draw from NumPy's or Python's global generator."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position


def get_host_generator_state() -> tuple[Any, ...]:
    """Like `get_python_generator_state`, with torch's CPU generator too."""
    return torch.get_rng_state().numpy().tobytes(), get_python_generator_state()


@contextmanager
def fork_generators(device: torch.device) -> Iterator[None]:
    """Restore the global generators of the host and of `device` on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device.index or 0]
    try:
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
