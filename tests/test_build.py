"""The build's promises, and what the CUDA compiler says of the kernel."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc on PATH")


def build_kernel(source, folder, *options):
    """Only the CUDA library, for the H100."""
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "TORCH_CUDA_ARCH_LIST": "9.0"}
    configure = ["-S", source, "-B", folder, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}"]
    subprocess.run(["cmake", *configure, *options], env=environment, check=True)
    build = ["cmake", "--build", folder, "--target", "dcl_cuda"]
    return subprocess.run(build, env=environment, capture_output=True, text=True)


def test_the_kernel_spills_nothing_and_moves_16_bytes_at_a_time(tmp_path):
    done = build_kernel(ROOT, tmp_path, "-DCMAKE_CUDA_FLAGS=-Xptxas=-v --keep")
    assert done.returncode == 0, done.stdout
    assert re.findall(r"(\d+) bytes spill stores", done.stdout) == ["0"] * 16
    kernels = next(tmp_path.glob("*.ptx")).read_text().split(".entry")[1:]
    assert len(kernels) == 16
    for kernel in kernels:
        assert re.search(r"cp\.async\.cg\.shared\.global .*, 16", kernel)
        assert re.search(r"st\.global\.v(4\.[a-z]32|2\.[a-z]64)", kernel)


def test_an_old_nvcc_on_the_path_is_passed_over(tmp_path):
    old = tmp_path / "bin/nvcc"
    old.parent.mkdir()
    old.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 11.8, V11.8.89'\n")
    old.chmod(0o755)
    script = tmp_path / "find.cmake"
    script.write_text(
        f'include("{ROOT}/cmake/Cuda.cmake")\ndcl_find_nvcc()\nmessage("${{CMAKE_CUDA_COMPILER}}")'
    )
    path = os.pathsep.join([str(old.parent), sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = {"PATH": path, "CUDA_HOME": str(tmp_path)}
    done = subprocess.run(["cmake", "-P", script], env=environment, capture_output=True, text=True)
    assert Path(done.stderr.strip()).samefile(shutil.which("nvcc"))


def test_a_cuda_compile_error_fails_the_build(tmp_path):
    for part in ("csrc", "cmake"):
        shutil.copytree(ROOT / part, tmp_path / part)
    shutil.copy(ROOT / "CMakeLists.txt", tmp_path)
    (tmp_path / "csrc/cuda/kernel.cuh").write_text("#error broken on purpose\n")
    done = build_kernel(tmp_path, tmp_path / "build")
    assert done.returncode != 0
    assert "broken on purpose" in done.stdout
