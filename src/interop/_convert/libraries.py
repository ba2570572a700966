"""Which library an array or a `to` argument means."""

import dataclasses
import functools
import re
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np

from interop import _native
from interop._arrays import containers, objects
from interop._arrays.objects import Opened
from interop._convert.hooks import CONVERT, ConvertHooks
from interop._native import Buffer
from interop._registry import exporting, lookup
from interop._registry.libraries import LIBRARIES
from interop._registry.record import Adapter

# Packages of sparse matrices, and the library of the arrays inside those.
_SPARSE = {each.sparse_package: each.name for each in LIBRARIES.values() if each.sparse_package}

DEVICE = re.compile(r"cpu(:0)?|(?P<gpu>cuda|gpu)(:(?P<number>\d+))?")
NOT_NUMBERS = "OSUTMm"
"""NumPy's kinds for objects, strings and dates."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Endpoint:
    """A library as the source or the target of a conversion."""

    name: str
    hooks: ConvertHooks
    share: Callable[..., Any]
    """For (a Buffer, stream=): an array on its memory, or a BufferError."""
    adapter: Adapter | None = None
    namespace: Any = None
    """In place of an adapter: what has its from_dlpack()."""
    dtypes: set[Any] = dataclasses.field(default_factory=set)
    """Those that it has been seen to have."""


def _share_with_adapter(name: str, buffer: Buffer, stream: Any = None) -> Any:
    return buffer.export(name, stream=stream)


def _share_as_buffer(buffer: Buffer, stream: Any = None) -> Buffer:
    return buffer if stream is None else buffer.to_like(buffer, stream=stream)


def _share_with_namespace(namespace: Any, buffer: Buffer, stream: Any = None) -> Any:
    if stream is not None:
        buffer = _native.lend(buffer, stream)
    try:
        return namespace.from_dlpack(buffer)
    except (RuntimeError, TypeError, ValueError) as error:
        raise BufferError(str(error)) from error


@functools.cache
def named(name: str) -> Endpoint:
    """Finds a library that has an adapter, by its name."""
    if name == exporting.BUFFERS.name:
        hooks = ConvertHooks(has_dtype=lambda dtype: not dtype.hasobject, heeds_readonly=True)
        return Endpoint(name, hooks, _share_as_buffer, exporting.BUFFERS)
    adapter = lookup.record(name)
    share = getattr(Buffer, f"to_{name}", None) if name in LIBRARIES else None
    share = share or functools.partial(_share_with_adapter, name)
    return Endpoint(name, CONVERT.of(name), share, adapter)


def in_use() -> list[Endpoint]:
    return [named(adapter.name) for adapter in lookup.in_use()]


def _cast_in(namespace: Any, array: Any, dtype: Any) -> Any:
    return namespace.astype(array, getattr(namespace, dtype.name))


def _of_namespace(namespace: Any) -> Endpoint | None:
    name = getattr(namespace, "__name__", type(namespace).__name__)
    # array-api-compat, which packages also carry inside them, wraps each library under its name.
    package = name.rpartition("array_api_compat.")[2].partition(".")[0]
    package = lookup.name_for_package(_SPARSE.get(package, package))
    if package == exporting.BUFFERS.name or lookup.is_known(package):
        return named(package)
    if not hasattr(namespace, "from_dlpack"):
        return None
    hooks = ConvertHooks(has_dtype=lambda dtype: dtype.kind not in NOT_NUMBERS)
    if hasattr(namespace, "astype"):
        hooks = ConvertHooks(
            has_dtype=lambda dtype: hasattr(namespace, dtype.name),
            cast=functools.partial(_cast_in, namespace),
        )
    return Endpoint(
        name, hooks, functools.partial(_share_with_namespace, namespace), None, namespace
    )


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


KNOWN: dict[type, Endpoint] = {}
"""The libraries' own array types, which is what most calls have. It keeps no class of the program's
alive."""


def with_adapter(cls: type) -> Endpoint | None:
    """Finds the library whose adapter serves this type. A type with none may get one later."""
    if library := KNOWN.get(cls):
        return library
    adapter = exporting.BUFFERS if cls is Buffer else lookup.record_for(cls)
    if not adapter:
        return None
    if lookup.name_for_package(_package_of(cls)) == adapter.name:
        KNOWN[cls] = named(adapter.name)
    return named(adapter.name)


def of_sparse(value: Any) -> Endpoint | None:
    """Finds a sparse matrix's library, or gives None for anything else."""
    if hasattr(type(value), "tocsr"):
        homes = [home for base in type(value).__mro__ if (home := _SPARSE.get(_package_of(base)))]
        return named(homes[0]) if homes else None
    library = with_adapter(type(value))
    is_sparse = library and library.hooks.is_sparse
    return library if is_sparse and is_sparse(value) else None


def place_of(library: Endpoint, array: Any) -> int | None:
    """Says where an array or a sparse matrix is. SciPy's DOK has no array of values."""
    is_matrix = hasattr(type(array), "tocsr")
    return library.hooks.place_of(getattr(array, "data", array) if is_matrix else array)


def of_array(array: Any) -> Endpoint | None:
    """Finds an array's library, or gives None if we know only its protocols."""
    if library := with_adapter(type(array)):
        return library
    if hasattr(array, "__array_namespace__"):
        return _of_namespace(array.__array_namespace__())
    library = _of_namespace(sys.modules.get(_package_of(type(array))))
    return library if library and not library.adapter else None


def is_array(value: Any) -> bool:
    """A sparse one too. NumPy's scalars and the libraries' dtypes are none."""
    cls = type(value)
    if isinstance(value, type | np.generic):
        return False
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return True
    if "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        return True
    return bool(with_adapter(cls) or of_sparse(value))


def is_array_like(value: Any) -> bool:
    """Whether only NumPy can read it, as with a pandas Series or a Pillow image."""
    cls = type(value)
    if lookup.library_of(cls):  # NumPy's scalars and JAX's keys have __array__ too
        return False
    has_protocol = hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")
    return has_protocol and not is_array(value)


def _is_dtype(value: Any) -> bool:
    if isinstance(value, type) and value.__module__ == "builtins":
        return value in (bool, int, float, complex)
    is_named = isinstance(value, str | np.dtype) or type(value).__name__ == "dtype"
    is_scalar = isinstance(value, type) and (
        issubclass(value, np.generic) or isinstance(getattr(value, "dtype", None), np.dtype)
    )
    try:
        return (is_named or is_scalar) and _native.as_dtype(value) is not None
    except (TypeError, ValueError):
        return False


def _refuse_other_arguments(to: Any) -> None:
    is_device = hasattr(to, "platform") or type(to).__name__.lower() == "device"
    if not isinstance(to, ModuleType) and (
        is_device or (isinstance(to, str) and DEVICE.fullmatch(to))
    ):
        raise ValueError(
            f"to: {to!r} is a device. Name a library such as 'torch', and give a place as device="
        )
    if _is_dtype(to):
        raise TypeError(f"to: {to!r} is a dtype. Name a library such as 'torch', and pass dtype=")


def meant_by(to: Any) -> Endpoint:
    if isinstance(to, str) and (to == exporting.BUFFERS.name or lookup.is_known(to)):
        return named(to)
    if is_array(to):
        library = of_sparse(to) or of_array(to)
    else:
        _refuse_other_arguments(to)
        try:
            to = import_module(to) if isinstance(to, str) else to
        except (ImportError, TypeError, ValueError):
            raise ValueError(
                f"to: {to!r} is no installed library. Name one such as 'torch'"
            ) from None
        library = _of_namespace(import_module(_package_of(to)) if isinstance(to, type) else to)
    if not library:
        what = to.__name__ if isinstance(to, ModuleType | type) else f"a {type(to).__name__}"
        raise TypeError(
            f"to: {what} is neither a library that has from_dlpack(), nor an array of one. "
            "See register_adapter()"
        )
    return library


def _open_registered(value: Any) -> Opened | None:
    for library in in_use():
        if opened := library.hooks.open(value):
            return opened
    return None


def is_convertible(value: Any) -> bool:
    return is_array(value) or is_array_like(value)


def opened(value: Any) -> Opened | None:
    """Opens a container, which may be one that a library in use knows."""
    return containers.opened(value, _open_registered, is_convertible)


def moves_itself(value: Any) -> bool:
    """Whether it is an object whose to() knows where its tensors belong."""
    if not callable(getattr(type(value), "to", None)) or containers.open_special(value):
        return False
    if isinstance(value, (Mapping, *objects.COLLECTIONS)):
        return False
    return objects.holds(value, is_convertible) or (
        hasattr(value, "device") and not is_array_like(value)
    )
