"""numba-cuda, and its successor numba-cuda-mlir, which has a copy of each class that we use.

A flavour is known by the name of its package.
"""

import sys

from interop._registry import lookup
from interop._registry.libraries import NUMBA_FLAVOURS

CLASSIC, MLIR = NUMBA_FLAVOURS
_BY_PACKAGE = {home.partition(".")[0]: flavour for flavour, home in NUMBA_FLAVOURS.items()}
_BY_PACKAGE[CLASSIC] = CLASSIC
# What a program imports to use each.
ENTRANCES = {CLASSIC: "numba.cuda", MLIR: "numba_cuda_mlir.cuda"}


def installed() -> list[str]:
    return list(filter(lookup.can_import, NUMBA_FLAVOURS))


def imported() -> list[str]:
    """Finds the flavours that the program has imported.

    Numba has a numba.cuda of its own, and an older numba-cuda never imports its own package.
    """
    return [
        flavour
        for flavour, home in NUMBA_FLAVOURS.items()
        if home in sys.modules and lookup.can_import(flavour)
    ]


def of_module(name: str) -> str | None:
    return _BY_PACKAGE.get(name.partition(".")[0])


def of_type(cls: type) -> str | None:
    for base in cls.__mro__:
        if flavour := of_module(str(base.__module__)):
            return flavour
    return None


def of(value: object) -> str:
    """Finds a Numba object's flavour. For any other, the one that the program uses, or else has."""
    if value is not None and (own := of_type(type(value))):
        return own
    for flavour in imported() or installed():
        return flavour
    raise lookup.not_installed("numba", CLASSIC)


def of_caller() -> str | None:
    """Finds the flavour of the code that called our caller."""
    return of_module(str(sys._getframe(2).f_globals.get("__name__")))
