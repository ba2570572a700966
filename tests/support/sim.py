"""Builds, loads and steers the simulated driver in tests/sim."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

from support import ptx

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "tests" / "sim"
library = None


def include_path(suffix, header):
    for entry in sys.path:
        if (Path(entry, suffix) / header).exists():
            return Path(entry, suffix)
    raise RuntimeError(f"{header} was not found. Install the test extra: pip install '.[test]'")


@functools.cache
def build(*flags):
    """The folder that holds libcuda.so.1."""
    files = sorted(SOURCES.glob("*.*"))
    digest = hashlib.sha256(
        repr(flags).encode() + b"".join(map(Path.read_bytes, files + ptx.HEADERS))
    )
    folder = ROOT / "build" / f"sim-{digest.hexdigest()[:12]}"
    if not (folder / "libcuda.so.1").exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"partial-{os.getpid()}"
        command = [os.environ.get("CXX", "c++"), "-x", "c++", "-", "-std=c++17", "-O1"]
        command += ["-fno-strict-aliasing"]  # the kernels read memory as several types
        command += ["-Wall", "-Wextra", "-Wno-unknown-pragmas", "-shared", "-fPIC", "-o", partial]
        command += ["-Werror"] if os.environ.get("CI") else []
        command += ["-isystem", include_path("nvidia/cu13/include", "cuda.h")]
        command += ["-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", *flags]
        unit = "".join(f'#include "{file}"\n' for file in files if file.suffix == ".cpp")
        subprocess.run(command, input=unit, text=True, check=True)
        partial.replace(folder / "libcuda.so.1")
    return folder


def load():
    """From here on, whoever asks for libcuda.so.1 in this process gets the simulation."""
    global library
    library = ctypes.CDLL(str(build() / "libcuda.so.1"))
    library.sim_take_violations.restype = library.sim_fail.restype = ctypes.c_char_p
    library.sim_fail.argtypes = (ctypes.c_char_p, ctypes.c_long, ctypes.c_int)
    library.sim_count.restype = ctypes.c_long


def take_violations():
    return library.sim_take_violations().decode() if library else ""


def count(what):
    """Live "streams", "events", "blocks" or "virtual" objects, or calls that start with `what`."""
    return library.sim_count(what.encode())


@contextlib.contextmanager
def failing(prefix, nth=1, code=999):
    """Fails one call. Afterwards the yielded list holds its name, if it was made."""
    struck = []
    library.sim_fail(prefix.encode(), nth, code)
    try:
        yield struck
    finally:
        if name := library.sim_fail(b"", 0, 0):
            struck.append(name.decode())


@contextlib.contextmanager
def expecting(violation):
    """For a control, which does wrong on purpose. Does nothing on a GPU."""
    yield
    if library:
        assert violation in take_violations()


@contextlib.contextmanager
def hidden_captures():
    """As with a driver whose calls interop cannot hook."""
    library.sim_hide_captures(True)
    try:
        yield
    finally:
        library.sim_hide_captures(False)
