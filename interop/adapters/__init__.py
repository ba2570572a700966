"""One module for each array library. Nothing else imports those libraries.

This file picks the adapter, and never imports a library that the program has not asked for.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from interop._native import Buffer

EXTRAS = {"cupy": "cupy-cu13", "numba": "numba-cu13", "jax": "jax-cu13", "torch": "torch"}
_PACKAGES = {"numba_cuda": "numba", "jaxlib": "jax"}
_loaded: dict[str, ModuleType] = {}


class Route(NamedTuple):
    """How to wrap one type. The native importer, if there is one, is asked first."""

    importer: Callable[[Any, Any], Buffer] | None
    native: object = None
    reader: Callable[[Any], Buffer] | None = None
    """For copy_from(), where that takes more than wrap() does."""


def adapter(library: str) -> ModuleType:
    if library not in _loaded:
        try:
            _loaded[library] = import_module(f"{__name__}.{library}")
        except ModuleNotFoundError as error:
            if library not in EXTRAS or not (error.name or "").startswith(library):
                raise
            extra = EXTRAS[library]
            older = f" ({extra[:-2]}12 for CUDA 12)" if extra.endswith("13") else ""
            raise ModuleNotFoundError(
                f"this needs {library}, which is not installed. "
                f"In interop's checkout, run: pip install '.[{extra}]'{older}",
                name=error.name,
            ) from None
    return _loaded[library]


def allocator(library: str) -> ModuleType:
    """The library's allocator hooks, and its own allocator as a resource."""
    adapter(library)
    return import_module(f"{__name__}.{library}_allocator")


def op_support(library: str) -> ModuleType:
    """For a library that traces and differentiates: how it calls an op."""
    adapter(library)
    return import_module(f"{__name__}.{library}_op")


def in_use(library: str) -> ModuleType | None:
    """The adapter, if the program has finished importing the library."""
    if library in _loaded:
        return _loaded[library]
    module = sys.modules.get(library)
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return adapter(library)


def meet_dask() -> None:
    """A Dask worker may first hear of interop in a message, which it must be able to read."""
    if hasattr(sys.modules.get("distributed"), "Worker"):
        import_module(f"{__name__}.dask")


def library_of(cls: type) -> str | None:
    """The library that defines `cls` or one of its bases, if it has an adapter."""
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        package = _PACKAGES.get(package, package)
        if package in EXTRAS or package == "numpy":
            return package
    return None


def route_for(cls: type) -> Route:
    from interop._arrays import importers

    if (library := library_of(cls)) and (route := adapter(library).route_for(cls)):
        return route
    for base in cls.__mro__:
        if base.__name__ == "Buffer" and base.__module__.startswith("cuda.core"):
            return Route(importers.from_unordered_dlpack)
    return Route(importers.from_any, reader=importers.read_any)


def export_copy(library: str, buffer: Buffer, stream: Any, copy: bool | None) -> Any:
    """to_*() with copy=None or copy=True."""
    module = adapter(library)
    if copy or not module.can_share(buffer):
        buffer, stream = module.copy_for(buffer, stream)
    return module.export(buffer, stream)


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    if isinstance(array, Buffer):
        from interop._native import lend

        if copy:
            return buffer.copy(stream=stream)
        return buffer.view() if stream is None else lend(buffer, stream)
    library = library_of(type(array))
    if library is None:
        raise TypeError(
            "to_like() takes an array of CuPy, torch, Numba, JAX, NumPy or interop, "
            f"not a {type(array).__name__}"
        )
    if library == "cupy" and getattr(array, "dtype", None) == buffer.dtype:
        return adapter(library).export_container(buffer, stream, copy)
    return getattr(buffer, f"to_{library}")(stream=stream, copy=copy)


def stream_keeper(source: object, handle: int, device: int) -> object:
    """An object that keeps the stream `handle` alive for as long as it is held, or None.

    `source` is the object that gave the handle, or None for a bare one.
    """
    if (torch := in_use("torch")) and torch.is_pooled(source, handle, device):
        return torch
    if (cupy := in_use("cupy")) and (keeper := cupy.stream_keeper(source, handle, device)):
        return keeper
    if library_of(type(source)) == "numba":
        return adapter("numba").stream_keeper(source)
    return None


def library_is_capturing(device: int) -> bool:
    if (cupy := in_use("cupy")) and cupy.is_capturing(device):
        return True
    if torch := in_use("torch"):
        torch.pooled_streams(device)  # from here on the core watches them
    return False


def library_hides_captures() -> bool:
    """JAX captures graphs inside its compiled calls, on streams that it does not show."""
    return bool((jax := in_use("jax")) and jax.has_started_on_gpu())


def cai_reader_streams(device: int) -> list[tuple[Any, bool]]:
    """The streams that a reader may be on, and whether it ignores the one that we name."""
    return [
        (library.current_stream(device), name == "torch")
        for name in ("torch", "cupy")
        if (library := in_use(name))
    ]


def resource_for_torch(device: int) -> Any:
    return allocator("torch").resource_for_hooks(device)


def own_pools() -> list[tuple[str, int, int]]:
    """(name, live, cached) for the allocators of the libraries in use."""
    pools = [
        pool for name in ("cupy", "torch") if in_use(name) for pool in allocator(name).own_pools()
    ]
    if "numba.cuda" in sys.modules and "numba_cuda" in sys.modules:
        pools += allocator("numba").own_pools()
    return pools + (jax.own_pools() if (jax := in_use("jax")) else [])


def numba_type(buffer: Buffer) -> Any:
    if "numba.cuda" not in sys.modules or buffer.is_closed or not buffer.is_device_accessible:
        raise AttributeError("_numba_type_")
    return adapter("numba").type_of(buffer)
