"""Which library an array or a `to` argument means."""

import functools
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from interop import _native
from interop._native import Buffer
from interop._registry import buffers, lookup
from interop._registry.conversions import Conversions
from interop._registry.record import Adapter

# Packages of sparse matrices, and the library of the arrays inside those.
_SPARSE = {"scipy": "numpy", "cupyx": "cupy"}


class Library(NamedTuple):
    name: str
    rules: Conversions
    adapter: Adapter | None = None
    namespace: Any = None
    """In place of an adapter: what has its from_dlpack()."""

    @property
    def share(self) -> Callable[..., Any]:
        """As export() with copy=False, in less time."""
        if self.adapter and (own := getattr(Buffer, f"to_{self.name}", None)):
            return own
        return functools.partial(self.export, copy=False)

    def export(self, buffer: Buffer, stream: Any, copy: bool | None) -> Any:
        if self.adapter is buffers.ADAPTER:
            return buffer.to_like(buffer, stream=stream, copy=copy)
        if self.adapter:
            return buffer.export(self.name, stream=stream, copy=copy)
        if stream is not None and buffer.is_device_accessible:
            buffer = _native.lend(buffer, stream)
        if not copy:
            try:
                return self.namespace.from_dlpack(buffer)
            except (BufferError, RuntimeError, TypeError, ValueError):
                if copy is False or (buffer.is_c_contiguous and not buffer.readonly):
                    raise
        return self.namespace.from_dlpack(buffer.copy(stream=stream))


@functools.cache
def named(name: str) -> Library:
    """One with an adapter."""
    adapter = buffers.ADAPTER if name == buffers.ADAPTER.name else lookup.record(name)
    return Library(name, adapter.conversions(), adapter)


def _cast_in(namespace: Any, array: Any, dtype: Any) -> Any:
    return namespace.astype(array, getattr(namespace, dtype.name))


def _of_namespace(namespace: Any) -> Library | None:
    name = getattr(namespace, "__name__", type(namespace).__name__)
    # array-api-compat, which packages also carry inside them, wraps each library under its name.
    package = name.rpartition("array_api_compat.")[2].partition(".")[0]
    package = lookup.name_for_package(_SPARSE.get(package, package))
    if package == buffers.ADAPTER.name or lookup.is_known(package):
        return named(package)
    if not hasattr(namespace, "from_dlpack"):
        return None
    rules = Conversions()
    if hasattr(namespace, "astype"):
        rules = Conversions(
            has_dtype=lambda dtype: hasattr(namespace, dtype.name),
            cast=functools.partial(_cast_in, namespace),
        )
    return Library(name, rules, namespace=namespace)


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


_by_type: "weakref.WeakKeyDictionary[type, Library]" = weakref.WeakKeyDictionary()


def with_adapter(cls: type) -> Library | None:
    """A type with none may get one later."""
    if not (library := _by_type.get(cls)):
        adapter = buffers.ADAPTER if cls is Buffer else lookup.record_for(cls)
        if adapter:
            library = _by_type[cls] = named(adapter.name)
    return library


def of_sparse(value: Any) -> Library | None:
    """None unless it is a sparse matrix."""
    if hasattr(type(value), "tocsr"):
        homes = [home for base in type(value).__mro__ if (home := _SPARSE.get(_package_of(base)))]
        return named(homes[0]) if homes else None
    library = with_adapter(type(value))
    return library if library and library.rules.is_sparse(value) else None


def place_of(library: Library, array: Any) -> int | None:
    """Of a sparse matrix too. SciPy's DOK has no array of values."""
    is_matrix = hasattr(type(array), "tocsr")
    return library.rules.place_of(getattr(array, "data", array) if is_matrix else array)


def of_array(array: Any) -> Library | None:
    """None if we know only its protocols."""
    if library := with_adapter(type(array)):
        return library
    if hasattr(array, "__array_namespace__"):
        return _of_namespace(array.__array_namespace__())
    library = _of_namespace(sys.modules.get(_package_of(type(array))))
    return library if library and not library.adapter else None


def is_array(value: Any) -> bool:
    """A sparse one too. NumPy's scalars and the libraries' dtypes are none."""
    cls = type(value)
    if isinstance(value, type):
        return False
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        return True
    if "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        return True
    return bool(with_adapter(cls) or of_sparse(value))


def is_array_like(value: Any) -> bool:
    """Only NumPy can read it, as with a pandas Series or a Pillow image."""
    cls = type(value)
    if lookup.library_of(cls):  # NumPy's scalars and JAX's keys have __array__ too
        return False
    has_protocol = hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")
    return has_protocol and not is_array(value)


def meant_by(to: Any) -> Library:
    if isinstance(to, str):
        if to == buffers.ADAPTER.name or lookup.is_known(to):
            return named(to)
        try:
            to = import_module(to)
        except (ImportError, TypeError, ValueError):
            raise ValueError(
                f"to: {to!r} is no installed library. Name one such as 'torch', and give a place "
                "as device="
            ) from None
    if is_array(to):
        library = of_sparse(to) or of_array(to)
    else:
        library = _of_namespace(import_module(_package_of(to)) if isinstance(to, type) else to)
    if not library:
        what = to.__name__ if isinstance(to, ModuleType | type) else f"a {type(to).__name__}"
        raise TypeError(
            f"to: {what} is neither a library that has from_dlpack(), nor an array of one. "
            "See register_adapter()"
        )
    return library
