import os

# Before torch loads. Test workers share the cores, where spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

import pytest
import torch
from cases import Path, on_gpu
from fake_cuda import FakeCuda

from dcl_fast import _C
from dcl_fast.exchange import native
from dcl_fast.execution.eager import EagerExecutor

torch.backends.cudnn.deterministic = True  # for bit-for-bit comparisons on a GPU


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def tuning(monkeypatch):
    """Lets a test cut work finely, so that small inputs take the paths of large ones."""
    monkeypatch.setattr(native, "tuning", native.Tuning())
    return native.tuning


@pytest.fixture(params=[*_C.instruction_sets(), on_gpu("cuda"), "torch", on_gpu("torch-cuda")])
def path(request, monkeypatch):
    if request.param in _C.instruction_sets():
        monkeypatch.setenv("DCL_FAST_CPU_ISA", request.param)
    return Path(request.param)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fake_cuda(monkeypatch):
    return FakeCuda().install(monkeypatch)


@pytest.fixture
def eager_steps(monkeypatch):
    """Lists the (row, step) of each training step that runs a member's own code."""
    steps, train_member = [], EagerExecutor._train_member

    def record_step(self, load_batches, row, step):
        steps.append((row, step))
        train_member(self, load_batches, row, step)

    monkeypatch.setattr(EagerExecutor, "_train_member", record_step)
    return steps
