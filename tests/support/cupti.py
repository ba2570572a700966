"""Builds the stand-in for CUPTI, which shows a checked program's calls of the simulated driver."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from support import sim

# Calls that the simulation lacks, and that a checked program may still make.
PRETENDED = {
    "cuMemsetD8_v2",
    "cuLaunchKernelEx",
    "cuGreenCtxRecordEvent",
    "cuGreenCtxWaitEvent",
    "cuModuleUnload",
}


def _header(name):
    return (sim.include_path("nvidia/cu13/include", name) / name).read_text()


@functools.cache
def parameters():
    """Each call's parameters, as CUPTI declares them."""
    structs = re.findall(
        r"struct (\w+)_params_st \{(.*?)\}", _header("generated_cuda_meta.h"), re.S
    )
    found = {name: [each.strip() for each in body.split(";")[:-1]] for name, body in structs}
    return found | {"cuCtxSynchronize": []}


def _write_tables(folder, driver):
    names = re.findall(r"CUPTI_DRIVER_TRACE_CBID_(cu\w+)", _header("cupti_driver_cbid.h"))
    exports = subprocess.check_output(["nm", "-D", "--defined-only", driver], text=True).split()
    traced = (set(exports) | PRETENDED) & parameters().keys()
    (folder / "names.inc").write_text("".join(f'"{name}",\n' for name in ["", *names]))
    with open(folder / "calls.inc", "w") as calls:
        for number, name in enumerate(names, 1):
            if name in traced:
                declared = parameters()[name]
                passed = ", ".join(re.search(r"\w+$", each)[0] for each in declared)
                members, signature = "".join(f"{each};" for each in declared), ", ".join(declared)
                print(f"TRACE({number}, {name}, {members}, ({signature}), {passed})", file=calls)


@functools.cache
def build():
    """The variables that have a child use it."""
    source = sim.SOURCES / "cupti" / "cupti.cpp"
    driver = sim.build("-Wl,-soname,libsimulated.so") / "libcuda.so.1"
    digest = hashlib.sha256(source.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    home = driver.parent / digest[:12]
    if not home.exists():
        folder = Path(tempfile.mkdtemp(dir=driver.parent))
        _write_tables(folder, driver)
        shutil.copy(driver, folder / "libsimulated.so")
        # CUPTI's header asks for this one, which needs a toolkit, and then does without it.
        (folder / "builtin_types.h").write_text("")
        command = [os.environ.get("CXX", "c++"), source, "-std=c++17", "-shared", "-fPIC"]
        command += ["-Wall", "-Wextra", "-Werror", "-I", folder, "-o", folder / "libcuda.so.1"]
        command += ["-isystem", sim.include_path("nvidia/cu13/include", "cupti_callbacks.h")]
        command += ["-Wl,-soname,libcuda.so.1,-rpath,$ORIGIN,--no-as-needed"]
        subprocess.run([*command, folder / "libsimulated.so"], check=True)
        # Our helpers count as an installed package, so the program's line is the test's own.
        (folder / "site-packages").mkdir()
        (folder / "site-packages" / "support").symlink_to("../../../../tests/support")
        try:
            folder.rename(home)
        except OSError:  # another worker was first
            shutil.rmtree(folder)
    return {
        "INTEROP_CUPTI": str(home / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(home),
        "PYTHONPATH": str(home / "site-packages"),
    }


def library():
    return ctypes.CDLL(os.environ["INTEROP_CUPTI"])


def emit(name, *words):
    """Tells the checker of a call that was not made."""
    library().emit(name.encode(), (ctypes.c_uint64 * len(words))(*words))
