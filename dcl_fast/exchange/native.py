"""Hands a Part to the C++/CUDA core, and says where that core can run."""

import os
from dataclasses import dataclass
from functools import cache
from itertools import chain

import torch
from torch import Tensor

from dcl_fast import _C
from dcl_fast.exchange.layout import Part, real_dtype
from dcl_fast.exchange.memory import DTYPES
from dcl_fast.exchange.state import State

_DTYPES = {dtype: getattr(_C.Dtype, str(dtype).removeprefix("torch.")) for dtype in DTYPES}


@dataclass
class Tuning:
    """How work is cut, for tests and sweeps; -1 is the core's default. Read when a plan is made."""

    item_bytes: int = -1
    lag_bytes: int = -1
    blocks: int = -1


tuning = Tuning()


def instruction_set() -> str:
    return os.environ.get("DCL_FAST_CPU_ISA", "").lower() or _C.instruction_sets()[0]


@cache
def unavailable(device: torch.device) -> str | None:
    """Why the core cannot serve a device, and how to get one that can."""
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        name = "ROCm" if device.type == "cuda" else device.type
        return f"there is no native kernel for {name}; it runs on CPUs and NVIDIA GPUs"
    if not _C.cuda_architectures:
        return "dcl_fast was built without CUDA; reinstall it on Linux with DCL_FAST_CUDA=ON"
    with torch.cuda.device(device):
        error = _C.cuda_unavailable(torch.cuda.current_device())
    if error:
        return (
            f"{error}. The kernel was built with CUDA {_C.cuda_version} for "
            f"{_C.cuda_architectures}; update the NVIDIA driver, or reinstall dcl_fast with "
            "CUDACXX naming an nvcc that the driver supports and TORCH_CUDA_ARCH_LIST the GPU"
        )
    return None


class NativeKernel:
    def __init__(self, part: Part, state: State, weigh: bool) -> None:
        self._device = device = state.device
        self._cuda = device.type == "cuda"
        self._excluded = 0 if state.excluded is None else state.excluded.data_ptr()
        previous, real = state.previous, real_dtype(part.dtype)
        with torch.cuda.device(index := device.index if self._cuda else -1):
            self._kernel = _C.Kernel(
                index,
                instruction_set(),
                _DTYPES[part.dtype],
                getattr(_C.Weighting, state.weighting),
                weigh,
                state.members,
                list(map(Tensor.data_ptr, chain.from_iterable(part.sources))),
                [previous.layers[span.layer].data_ptr() for span in part.spans] if previous else [],
                part.spans,
                tuning.item_bytes,
                tuning.lag_bytes,
                tuning.blocks,
            )
        workspace = torch.empty(self._kernel.workspace_bytes, dtype=torch.uint8, device=device)
        state.workspaces.append(workspace)
        host = workspace
        if self._cuda:  # pinned, so that the upload does not wait for the stream
            size = self._kernel.table_bytes
            host = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        table = state.table(real)
        plane, self._betas = table.nbytes // len(table), state.betas[real].data_ptr()
        self._kernel.bind(
            host.data_ptr(),
            workspace.data_ptr(),
            table.data_ptr(),
            table.data_ptr() + plane,
            table.data_ptr() + 2 * plane if previous else 0,
            previous.strides[real].data_ptr() if previous else 0,
            state.round.data_ptr(),
            state.uniform_weight,
        )
        if self._cuda:
            workspace[: len(host)].copy_(host, non_blocking=True)

    def run(
        self, action: _C.Action, beta: float | None, seed: int, advance: bool, sums: Tensor | None
    ) -> None:
        betas, address = self._betas if beta is None else 0, 0 if sums is None else sums.data_ptr()
        arguments = action, beta or 0.0, betas, self._excluded, seed, advance, address
        if not self._cuda:
            return self._kernel.run(*arguments, torch.get_num_threads())
        with torch.cuda.device(index := self._device.index):
            self._kernel.run(*arguments, torch.cuda.current_stream(index).cuda_stream)
