"""Finds a library's adapter. It never imports a library that the program has not asked for."""

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from importlib import import_module
from types import ModuleType
from typing import Any

from interop import _native
from interop._native import Buffer
from interop._registry.libraries import HOME, LIBRARIES, packages_of
from interop._registry.record import Adapter, Route
from interop._util.imports import is_imported, tolerating, when_imported
from interop.resources.sources import library_packages

_by_package = {
    package: library.name
    for library in LIBRARIES.values()
    for package in library.packages + library.helpers
}
_unloaded = {package: library for library in LIBRARIES.values() for package in library.packages}
_modules: dict[str, ModuleType] = {}
_by_type: dict[type, str] = {}

_lock = threading.RLock()  # for changes to these two
_records: dict[str, Adapter] = {}
_followers: list[tuple[str, Callable[[Adapter], None]]] = []


def _tell(purpose: str, follower: Callable[[Adapter], None], adapter: Adapter) -> None:
    with tolerating(f"{purpose} of {adapter.name}"):
        follower(adapter)


def add(adapter: Adapter) -> None:
    """Makes the record known. Each of our own adapters ends with this call."""
    with _lock:
        _records[adapter.name] = adapter
        followers = list(_followers)
    for purpose, follower in followers:
        _tell(purpose, follower, adapter)


def require_new(new: Adapter) -> None:
    """Raises if its name or one of its types is taken."""
    if new.name in LIBRARIES or new.name in _records:
        raise ValueError(f"there is an adapter named {new.name!r} already")
    for cls in new.arrays:
        if cls in _by_type or cls in (object, Buffer):
            raise ValueError(f"{cls.__name__} cannot be given to the adapter {new.name!r}")


def add_foreign(new: Adapter) -> None:
    add(new)
    _by_type.update(dict.fromkeys(new.arrays, new.name))
    _native.forget_routes()


def for_each(
    purpose: str, follower: Callable[[Adapter], None], until: ExitStack | None = None
) -> None:
    """Calls `follower` for the adapters that are loaded, and for each later one.

    If it fails, the warning names its purpose.
    """
    with _lock:
        _followers.append((purpose, follower))
        present = list(_records.values())
    if until:
        until.callback(_followers.remove, (purpose, follower))
    for adapter in present:
        _tell(purpose, follower, adapter)


def not_installed(name: str, package: str | None) -> ModuleNotFoundError:
    message = f"this needs {name}, which is not installed"
    if extra := LIBRARIES[name].extra:
        older = f" ({extra[:-2]}12 for CUDA 12)" if extra.endswith("13") else ""
        message += f". In interop's checkout, run: pip install '.[{extra}]'{older}"
    return ModuleNotFoundError(message, name=package)


def can_import(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None  # which blocks its import
    parent = package.rpartition(".")[0]
    return (not parent or can_import(parent)) and importlib.util.find_spec(package) is not None


def is_installed(name: str) -> bool:
    return any(map(can_import, LIBRARIES[name].installed_as or LIBRARIES[name].packages))


def adapter_module(name: str) -> ModuleType:
    """Imports one of our own adapters."""
    if name not in _modules:
        try:
            _modules[name] = import_module(LIBRARIES[name].home)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith(name):
                raise
            raise not_installed(name, error.name) from None
    return _modules[name]


@functools.cache
def _entry_points() -> dict[str, Any]:
    from importlib import metadata

    return {point.name: point for point in metadata.entry_points(group=HOME)}


def is_known(name: object) -> bool:
    """Whether there is an adapter of that name, which this does not import."""
    return name in LIBRARIES or name in _records or name in _entry_points()


def record(name: str) -> Adapter:
    if name in _records:
        return _records[name]
    if name in LIBRARIES:
        return adapter_module(name).ADAPTER
    if name not in _entry_points():
        raise ValueError(f"interop has no adapter for {name!r}. See register_adapter()")
    _entry_points()[name].load()
    if name not in _records:
        raise ImportError(f"the entry point for {name} did not register an adapter of that name")
    return _records[name]


def _load(home: str, _package: object = None) -> None:
    """An adapter that is being imported already, perhaps by the caller, will add itself."""
    if home not in sys.modules:
        import_module(home)


def _load_for(package: str, _module: object = None) -> None:
    if library := _unloaded.pop(package, None):
        with tolerating(f"work with {package}"):
            _load(library.home)


def load_with_their_libraries(names: Iterable[str]) -> None:
    """Loads each of these adapters as soon as the program has imported its library."""
    for name in names:
        if name in LIBRARIES:
            for package in LIBRARIES[name].packages:
                when_imported(package, functools.partial(_load_for, package))
        else:
            when_imported(name, functools.partial(_load, _entry_points()[name].module))


def gpu_libraries() -> list[str]:
    """The names of our adapters for those, and of the adapters that other packages offer."""
    ours = [each.name for each in LIBRARIES.values() if each.is_on_gpu]
    return ours + [name for name in _entry_points() if name not in LIBRARIES]


def in_use() -> list[Adapter]:
    """Gives the adapters that are loaded, or whose library the program has imported."""
    for package in _unloaded.keys() & sys.modules.keys():
        if is_imported(package):
            _load_for(package)
    return list(_records.values())


def is_in_use(name: str) -> bool:
    return any(adapter.name == name for adapter in in_use())


def name_for_package(package: str) -> str:
    return _by_package.get(package, package)


def library_of(cls: type) -> str | None:
    """The library that defines `cls` or one of its bases, if it has an adapter."""
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        is_ours = package in _by_package
        if not is_ours and package not in ("builtins", "interop") and package in _entry_points():
            record(package)
        if base in _by_type:
            return _by_type[base]
        if is_ours:
            return _by_package[package]
    return None


def record_for(cls: type) -> Adapter | None:
    """Finds the record of the library that has this type of array."""
    name = library_of(cls)
    return record(name) if name and record(name).route_for(cls) else None


def route_for(cls: type) -> Route:
    from interop._arrays import importers

    if (library := library_of(cls)) and (route := record(library).route_for(cls)):
        return route
    for base in cls.__mro__:
        if base.__name__ == "Buffer" and base.__module__.startswith("cuda.core"):
            return Route(importers.from_unordered_dlpack)
    return Route(importers.from_any, reader=importers.read_any)


def not_an_array(call: str, array: Any) -> TypeError:
    titles = ", ".join(each.title for each in LIBRARIES.values() if each.has_arrays)
    return TypeError(
        f"{call} takes an array of {titles} or interop, or of a library with an adapter, "
        f"not a {type(array).__name__}"
    )


library_packages.update(*(packages_of(each) for each in LIBRARIES.values() if each.is_on_gpu))
