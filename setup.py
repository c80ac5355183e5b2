"""Drives CMake; CMakeLists.txt is the build definition and pyproject.toml the metadata."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        options = {
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": target.parent,
            "Python_EXECUTABLE": sys.executable,
            "DCL_FAST_CUDA": os.environ.get("DCL_FAST_CUDA", "AUTO").upper(),
            "DCL_FAST_WERROR": os.environ.get("DCL_FAST_WERROR", "OFF"),
        }
        defines = [f"-D{name}={value}" for name, value in options.items()]
        # A fresh folder: CMake's cache would remember tools from pip's last, deleted, environment.
        with tempfile.TemporaryDirectory() as build:
            subprocess.run(
                ["cmake", "-S", SOURCE, "-B", build, "-G", "Ninja", *defines], check=True
            )
            subprocess.run(["cmake", "--build", build], check=True)
        # Python started in the checkout imports the checkout, not the installed copy.
        if target.parent != SOURCE / "dcl_fast":
            beside = SOURCE / "dcl_fast" / target.name
            beside.unlink(missing_ok=True)  # a running process may have the old one mapped
            shutil.copy(target, beside)


setup(ext_modules=[Extension("dcl_fast._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
