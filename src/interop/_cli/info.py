"""`interop info`.

A broken library cannot break it: versions come from metadata, and each import has a process.
"""

import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, metadata
from importlib.util import find_spec

import interop
from interop import _native
from interop._registry import lookup
from interop._registry.libraries import LIBRARIES

_OTHERS = ("ml-dtypes",), ("cuda-bindings",), ("distributed",)
_DISTRIBUTIONS = {
    builds[-1]: builds
    for group in (*(library.distributions for library in LIBRARIES.values()), _OTHERS)
    for builds in group
}


def installed_versions() -> dict[str, str]:
    return {
        name: found.version
        for names in _DISTRIBUTIONS.values()
        for name in names
        for found in list(metadata.distributions(name=name))[:1]
    }


def known_problems(versions: Mapping[str, str], driver: int | None) -> Iterator[str]:
    """Lists the bad combinations among these versions.

    `versions` is keyed by distribution; `driver` is the CUDA version, as in 13000.
    """
    release = {
        name: tuple(int(part) for part in re.findall(r"\d+", version)[:2])
        for name, version in versions.items()
    }
    if release.get("numba-cuda", (1,)) <= (0, 30) and release.get("numpy", (0,)) >= (2, 5):
        yield "numba-cuda cannot compile kernels under NumPy 2.5. Run: pip install 'numpy<2.5'"
    if "numba" in release and not {"numba-cuda", "numba-cuda-mlir"} & release.keys():
        yield "Numba's built-in CUDA target is not supported. Install interop's numba-cu13 extra"
    if release.get("torch", (3,)) < (2, 10):
        yield "torch before 2.10 has no DLPack exchange API. Upgrade torch"
    cupys = [name for name in _DISTRIBUTIONS["cupy"] if name in release]
    if len(cupys) > 1:
        yield f"{' and '.join(cupys)} overwrite each other. Uninstall both, and install one"
    if any(release[name] < (13,) for name in cupys):
        yield "CuPy before 13 is not supported. Upgrade CuPy"
    if driver is not None and driver < 13000:
        for name in release:
            if name.endswith(("cuda13x", "cu13")) or (name, release[name][0]) == (
                "cuda-bindings",
                13,
            ):
                yield f"{name} is built for CUDA 13, but the driver is older. Use the cu12 extras"


def names_gone(library: str) -> list[str]:
    """The private names that its adapter misses in it. This imports the library."""
    lookup.record(library)
    module = f"{LIBRARIES[library].home}.private"
    tables = import_module(module).tables() if find_spec(module) else []
    return [line for table in tables for line in table.complaints()]


def _names_gone_apart(library: str) -> list[str]:
    program = f"from {__name__} import *; print('', '--', *names_gone({library!r}), sep='\\n')"
    child = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    if child.returncode:
        last_line = child.stderr.strip().rpartition("\n")[2]
        reason = last_line if child.returncode == 1 else f"exit status {child.returncode}"
        return [f"{library} cannot be used: {reason}"]
    return child.stdout.rpartition("\n--\n")[2].splitlines()


def _print_list(title: str, lines: list[str]) -> None:
    print(f"{title}:" if lines else f"{title}: none")
    for line in lines:
        print(f"  {line}")


def _print_gpus() -> int | None:
    try:
        _native.require_gpu()
    except interop.CUDAError as error:
        print(f"Driver: {error}")
        return None
    from interop._util.cuda import call

    version = call("cuDriverGetVersion")
    print(f"Driver: CUDA {version // 1000}.{version % 1000 // 10}")
    for device in range(_native.device_count()):
        name = call("cuDeviceGetName", 256, device).split(b"\0")[0]
        memory = call("cuDeviceTotalMem", device)
        print(f"GPU {device}: {name.decode()}, {memory / 2**30:.1f} GiB")
    return version


def run() -> int:
    print(f"interop {interop.__version__}, Python {platform.python_version()}")
    driver, versions = _print_gpus(), installed_versions()
    print("Libraries:")
    for library, names in _DISTRIBUTIONS.items():
        found = [versions[name] for name in names if name in versions]
        print(f"  {library:<17}{', '.join(found) or 'not installed'}")
    _print_list("Known problems", list(known_problems(versions, driver)))
    with ThreadPoolExecutor() as pool:
        gone = pool.map(_names_gone_apart, filter(lookup.is_installed, LIBRARIES))
    _print_list("Features that are off or slower", [line for lines in gone for line in lines])
    return 0
