"""One module for each array library. Nothing else imports those libraries.

This file picks the adapter, and never imports a library that the program has not asked for.
"""

import functools
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

from interop import _native
from interop._native import Buffer
from interop.adapters.record import Adapter, Route

# Our own, each with its extra. Others come by the entry point, which is named after their package.
EXTRAS = {"cupy": "cupy-cu13", "numba": "numba-cu13", "jax": "jax-cu13", "torch": "torch"}
_BUILT_IN = (*EXTRAS, "numpy", "rmm")
_ENTRY_POINTS = "interop.adapters"
_PACKAGES = {"numba_cuda": "numba", "numba_cuda_mlir": "numba", "jaxlib": "jax"}

_loaded: dict[str, ModuleType] = {}
_records: dict[str, Adapter] = {}
_foreign_types: dict[type, str] = {}


def not_installed(library: str, package: str | None) -> ModuleNotFoundError:
    if not (extra := EXTRAS.get(library)):
        return ModuleNotFoundError(f"this needs {library}, which is not installed", name=package)
    older = f" ({extra[:-2]}12 for CUDA 12)" if extra.endswith("13") else ""
    return ModuleNotFoundError(
        f"this needs {library}, which is not installed. "
        f"In interop's checkout, run: pip install '.[{extra}]'{older}",
        name=package,
    )


def adapter(library: str) -> ModuleType:
    """The module of one of our own."""
    if library not in _loaded:
        try:
            module = import_module(f"{__name__}.{library}")
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith(library):
                raise
            raise not_installed(library, error.name) from None
        if hasattr(module, "ADAPTER"):
            _records[library] = module.ADAPTER
        _loaded[library] = module
    return _loaded[library]


@functools.cache
def _entry_points() -> dict[str, Any]:
    from importlib import metadata

    return {point.name: point for point in metadata.entry_points(group=_ENTRY_POINTS)}


def is_known(library: object) -> bool:
    """Without importing it."""
    return library in _BUILT_IN or library in _records or library in _entry_points()


def record(library: str) -> Adapter:
    if library in _records:
        return _records[library]
    if library in _BUILT_IN:
        return adapter(library).ADAPTER
    if library not in _entry_points():
        raise ValueError(f"interop has no adapter for {library!r}. See register_adapter()")
    _entry_points()[library].load()
    if library not in _records:
        raise ImportError(f"the entry point for {library} did not register an adapter of that name")
    return _records[library]


def add_foreign(new: Adapter, types: tuple[type, ...]) -> None:
    if new.name in _BUILT_IN or new.name in _records:
        raise ValueError(f"there is an adapter named {new.name!r} already")
    for cls in types:
        if cls in _foreign_types or cls in (object, Buffer):
            raise ValueError(f"{cls.__name__} cannot be given to the adapter {new.name!r}")
    _records[new.name] = new
    _foreign_types.update(dict.fromkeys(types, new.name))
    _native.forget_routes()


def allocator(library: str) -> ModuleType:
    """The library's allocator hooks, and its own allocator as a resource."""
    adapter(library)
    return import_module(f"{__name__}.{library}_allocator")


@functools.cache
def op_support(library: str) -> ModuleType:
    """For a library that traces and differentiates: how it calls an op."""
    adapter(library)
    return import_module(f"{__name__}.{library}_op")


def is_imported(package: str) -> bool:
    module = sys.modules.get(package)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def in_use(library: str) -> ModuleType | None:
    """The adapter, if the program has finished importing the library."""
    if library in _loaded:
        return _loaded[library]
    return adapter(library) if is_imported(library) else None


def allocator_hooks(name: str) -> Iterator[tuple[str, Any]]:
    """That function of each library in use that has it."""
    for package in (*_BUILT_IN, *_PACKAGES):
        if is_imported(package):
            adapter(_PACKAGES.get(package, package))
    for each in list(_records.values()):
        if each.allocator and (hook := getattr(each.allocator(), name, None)):
            yield each.name, hook


def meet_dask() -> None:
    """A Dask worker may first hear of interop in a message, which it must be able to read."""
    if hasattr(sys.modules.get("distributed"), "Worker"):
        import_module(f"{__name__}.dask")


def library_of(cls: type) -> str | None:
    """The library that defines `cls` or one of its bases, if it has an adapter."""
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        package = _PACKAGES.get(package, package)
        if package not in (*_BUILT_IN, "builtins", "interop") and package in _entry_points():
            record(package)
        if base in _foreign_types:
            return _foreign_types[base]
        if package in _BUILT_IN:
            return package
    return None


def record_for(cls: type) -> Adapter | None:
    """That of the library whose array this is."""
    library = library_of(cls)
    return record(library) if library and record(library).route_for(cls) else None


def not_an_array(call: str, array: Any) -> TypeError:
    return TypeError(
        f"{call} takes an array of CuPy, torch, Numba, JAX, NumPy or interop, or of a library with "
        f"an adapter, not a {type(array).__name__}"
    )


def route_for(cls: type) -> Route:
    from interop._arrays import importers

    if (library := library_of(cls)) and (route := record(library).route_for(cls)):
        return route
    for base in cls.__mro__:
        if base.__name__ == "Buffer" and base.__module__.startswith("cuda.core"):
            return Route(importers.from_unordered_dlpack)
    return Route(importers.from_any, reader=importers.read_any)


def ready_for(library: str, buffer: Buffer, stream: Any, copy: bool | None) -> tuple[Buffer, Any]:
    """The Buffer and stream to export, after a copy if `copy` asks for one or allows one."""
    adapter = record(library)
    if copy or (copy is None and not adapter.can_share(buffer)):
        return adapter.copy_for(buffer, stream)
    return buffer, stream


def export_named(library: str, buffer: Buffer, stream: Any, copy: bool | None) -> Any:
    return record(library).export(*ready_for(library, buffer, stream, copy))


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    if isinstance(array, Buffer):
        if copy:
            return buffer.copy(stream=stream)
        return buffer.view() if stream is None else _native.lend(buffer, stream)
    if (library := library_of(type(array))) is None:
        raise not_an_array("to_like()", array)
    if special := record(library).export_like:
        return special(buffer, array, stream, copy)
    return export_named(library, buffer, stream, copy)


def stream_keeper(source: object, handle: int, device: int) -> object:
    """An object that keeps the stream `handle` alive for as long as it is held, or None.

    `source` is the object that gave the handle, or None for a bare one.
    """
    own = library_of(type(source))
    for library in dict.fromkeys(["torch", "cupy", own or "torch"]):
        keep = (library == own or in_use(library)) and record(library).keep_stream
        if keep and (keeper := keep(source, handle, device)):
            return keeper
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
    return [pool for _, pools in allocator_hooks("own_pools") for pool in pools()]


def own_blocks() -> list[tuple[str, int, int, tuple[str, ...]]]:
    """(library, address, size, stack) for the blocks of their own that libraries are tracking."""
    return [
        (name, address, size, stack)
        for name, blocks in allocator_hooks("own_blocks")
        for address, size, stack in blocks()
    ]


def empty_caches() -> None:
    """Before we report that memory has run out."""
    if _native.cuda_is_running():
        for _, empty_cache in allocator_hooks("empty_cache"):
            empty_cache()


def numba_type(buffer: Buffer) -> Any:
    """Only numba-cuda can use it, and its successor asks too."""
    asker = str(sys._getframe(1).f_globals.get("__name__"))
    is_wanted = "numba.cuda" in sys.modules and not asker.startswith("numba_cuda_mlir")
    if not is_wanted or buffer.is_closed or not buffer.is_device_accessible:
        raise AttributeError("_numba_type_")
    return adapter("numba").type_of(buffer)
