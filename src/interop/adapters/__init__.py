"""One folder or module for each library. Nothing else imports those libraries.

This file lists them, and imports none.
"""

import sys
from importlib import import_module
from typing import Any

from interop._registry import lookup
from interop._registry.lookup import Library
from interop._registry.record import Route

# numba-cuda and its successor: the package that is installed, and where its classes are.
NUMBA_FLAVOURS = {"numba_cuda": "numba.cuda", "numba_cuda_mlir": "numba_cuda_mlir.numba_cuda"}

lookup.declare(
    Library("cupy", "CuPy", ("cupy",), "cupy-cu13"),
    Library("torch", "torch", ("torch",), "torch"),
    Library("numba", "Numba", ("numba", *NUMBA_FLAVOURS), "numba-cu13", (*NUMBA_FLAVOURS,)),
    Library("jax", "JAX", ("jax",), "jax-cu13", helpers=("jaxlib",)),
    Library("numpy", "NumPy", ("numpy",), is_on_gpu=False),
    Library("rmm", None, ("rmm",)),
)


def meet_libraries() -> None:
    """What cannot wait until the program first calls us."""
    lookup.load_with_their_libraries(["cupy", "torch", "jax"])  # which capture graphs
    # A Dask worker may first hear of interop in a message, which it must be able to read.
    if isinstance(getattr(sys.modules.get("distributed"), "Worker", None), type):
        import_module(f"{__name__}.dask")


def allocator(library: str) -> Any:
    """The allocator module of one of ours."""
    get = lookup.record(library).allocator
    assert get
    return get()


def route_for(cls: type) -> Route:
    from interop._arrays import importers

    if (library := lookup.library_of(cls)) and (route := lookup.record(library).route_for(cls)):
        return route
    for base in cls.__mro__:
        if base.__name__ == "Buffer" and base.__module__.startswith("cuda.core"):
            return Route(importers.from_unordered_dlpack)
    return Route(importers.from_any, reader=importers.read_any)
