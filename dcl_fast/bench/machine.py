"""The hardware and versions behind a result."""

import platform
from pathlib import Path
from typing import Any

import torch

from dcl_fast import _C, __version__
from dcl_fast.exchange import native


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def cache_bytes(device: torch.device) -> int:
    """The size of the last cache level; taken as 32 MB where the system does not say."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max(
        (int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=32 << 20
    )


def _why_no_cuda() -> str | None:
    if not torch.version.cuda and not torch.version.hip:
        return "this build of torch has no CUDA"
    if _C.cuda_architectures and not torch.cuda.is_available():
        runtime = _C.cuda_unavailable(0) or "though the kernel does"
        return f"torch finds no NVIDIA GPU and driver ({runtime})"
    return native.unavailable(torch.device("cuda"))


def describe() -> dict[str, Any]:
    reason = _why_no_cuda()
    return {
        "dcl_fast": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
        "cpu_isa": native.instruction_set(),
        "cpu_isas": _C.instruction_sets(),
        "threads": torch.get_num_threads(),
        "openmp": _C.openmp,
        "cuda_toolkit": _C.cuda_version or None,
        "cuda_architectures": _C.cuda_architectures.split(),
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "cuda_available": reason is None,
        "cuda_unavailable": reason,
    }
