"""numba-cuda, and its successor numba-cuda-mlir, which has a copy of each class that we use."""

import functools
import importlib.util
import sys
from importlib import import_module
from typing import Any

from interop import adapters

CLASSIC, MLIR = "numba.cuda", "numba_cuda_mlir.numba_cuda"
_DISTRIBUTIONS = {CLASSIC: "numba_cuda", MLIR: "numba_cuda_mlir"}
_PACKAGES = {"numba": CLASSIC, "numba_cuda": CLASSIC, "numba_cuda_mlir": MLIR}


@functools.cache
def part(flavour: str, name: str) -> Any:
    return sys.modules.get(f"{flavour}.{name}") or import_module(f"{flavour}.{name}")


def installed() -> list[str]:
    return [
        flavour
        for flavour, package in _DISTRIBUTIONS.items()
        if sys.modules.get(package, True) and importlib.util.find_spec(package)
    ]


def imported() -> list[str]:
    return [
        name for name, top in _DISTRIBUTIONS.items() if name in sys.modules and top in sys.modules
    ]


def of_module(name: str) -> str | None:
    return _PACKAGES.get(name.partition(".")[0])


def of(value: object) -> str:
    """That of a Numba object. For any other, the one that the program uses, or else has."""
    if value is not None:
        for base in type(value).__mro__:
            if flavour := of_module(base.__module__):
                return flavour
    for flavour in imported() or installed():
        return flavour
    raise adapters.not_installed("numba", "numba_cuda")
