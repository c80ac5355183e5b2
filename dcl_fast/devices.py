"""Device selection, and the precision and memory that a device offers."""

from typing import Any

import psutil
import torch

from dcl_fast.torch_internals import cpu_supports_bfloat16


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the named device with its index; by default the current GPU, or else the CPU."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"device must be like cpu, cuda or cuda:1; got {name!r}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and module.is_available() else 0
    if (device.index or 0) >= count:
        raise ValueError(f"device {name} is not available: torch sees {count} of that type")
    if device.index is None:
        index = torch.cuda.current_device() if device.type == "cuda" else 0
        return torch.device(device.type, index)
    return device


def get_fastest_precision(device: torch.device) -> str:
    """Return "bfloat16" if `device` computes it natively, and otherwise "float32"."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "cpu" and cpu_supports_bfloat16()
    return "bfloat16" if is_native else "float32"


def uses_tf32_convolutions(device: torch.device) -> bool:
    """Return whether float32 convolutions round their inputs to TF32, as torch's default does."""
    cudnn: Any = torch.backends.cudnn
    is_enabled = device.type == "cuda" and cudnn.conv.fp32_precision == "tf32"
    return is_enabled and torch.cuda.get_device_capability(device) >= (8, 0)


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached_bytes
    return int(psutil.virtual_memory().available)


def require_memory(byte_count: int, device: torch.device, subject: str, advice: str) -> None:
    """Raise MemoryError, naming `subject`, unless `device` has `byte_count` bytes free."""
    if byte_count > (free_bytes := get_free_bytes(device)):
        raise MemoryError(
            f"{subject} would need at least {byte_count / 1e9:.1f} GB on {device}, but "
            f"{free_bytes / 1e9:.1f} GB is free; {advice}"
        )
