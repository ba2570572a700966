"""Builds extensions against the installed interop.h."""

import ctypes
import functools
import importlib.util
import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import interop
from support import sim

OWN_STREAM, HOST, WRITE, CONTIGUOUS = -1, -2, 1, 2
INCLUDES = ["-I", interop.get_include(), "-isystem", sysconfig.get_path("include")]
CXX = [os.environ.get("CXX", "c++"), "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror"]
NVCC = ["nvcc", "-x", "cu", "-arch=native", "-Xcompiler", "-fPIC"]


def load(name, command):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.so")
        subprocess.run([*command, *INCLUDES, "-shared", "-o", path], check=True)
        spec = importlib.util.spec_from_file_location(name, path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module


@functools.cache
def build(with_kernel=False):
    source = sim.ROOT / "tests" / "extension" / "extension.cpp"
    return load("extension", [*(NVCC if with_kernel else [*CXX, "-std=c++11"]), source])


def host_helpers():
    """Builds and loads tests/extension/host_helpers.c, in the current folder."""
    source = sim.ROOT / "tests" / "extension" / "host_helpers.c"
    subprocess.run(["cc", source, "-shared", "-fPIC", "-Wall", "-Werror", "-o", "h.so"], check=True)
    return ctypes.CDLL("./h.so")
