"""Calls back when the program imports a module, without importing it first."""

import contextlib
import importlib.util
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class UnsafeError(RuntimeError):
    """What the program asked for cannot be done, and going on without it could corrupt results."""


@contextlib.contextmanager
def insisting(what: str) -> Iterator[None]:
    """Makes a failure to do `what` an error, even inside someone else's import."""
    try:
        yield
    except UnsafeError:
        raise
    except Exception as error:
        raise UnsafeError(f"interop cannot {what}: {error}") from error


@contextlib.contextmanager
def tolerating(what: str) -> Iterator[None]:
    """Makes a failure to do `what` inside someone else's import a warning, whatever the filters."""
    try:
        yield
    except UnsafeError:
        raise
    except Exception as error:
        message = str(error) if isinstance(error, Warning) else f"interop cannot {what}: {error}"
        try:
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        except Warning:
            print(f"RuntimeWarning: {message}", file=sys.stderr)


def _call_each_once(callbacks: list[Callback], name: str, module: ModuleType) -> None:
    while True:
        try:
            callback = callbacks.pop(0)
        except IndexError:  # another thread may take the last one
            return
        with tolerating(f"prepare {name}"):
            callback(module)


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, real: Any, name: str, callbacks: list[Callback]) -> None:
        self._real, self._name, self._callbacks = real, name, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._real
        if module.__spec__:
            module.__spec__.loader = self._real
        self._real.exec_module(module)
        _call_each_once(self._callbacks, self._name, module)


class _Finder:
    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callback]] = {}
        self._searching = False  # the import lock guards it

    def find_spec(self, name: str, *_args: object, **_kwargs: object) -> ModuleSpec | None:
        if name not in self.callbacks or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, name, self.callbacks[name])
        return spec


_finder: Any = _Finder()


def _at_the_end_of(spec: Any, action: Callable[[], None]) -> None:
    """Has `action` run at the end of an import that has begun.

    All that Python does then is to clear a flag of the spec.
    """
    cls: Any = type(spec)

    def notice(self: Any, name: str, value: object) -> None:
        is_over = name == "_initializing" and not value
        if is_over:
            object.__setattr__(self, "__class__", cls)
        cls.__setattr__(self, name, value)
        if is_over and self.name in sys.modules:  # so it did not fail
            action()

    spec.__class__ = type(cls.__name__, (cls,), {"__setattr__": notice})


def _spec_of(name: str) -> ModuleSpec | None:
    """Gives a module's spec, or None, as for a stub that a program has put in its place."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return spec if isinstance(spec, ModuleSpec) else None


def is_imported(name: str) -> bool:
    """Whether a module has been imported to its end."""
    spec = _spec_of(name)
    return spec is not None and not getattr(spec, "_initializing", False)


def _cancel(callbacks: list[Callback], callback: Callback) -> None:
    with contextlib.suppress(ValueError):  # it has been called
        callbacks.remove(callback)


def when_imported(name: str, callback: Callback, until: contextlib.ExitStack | None = None) -> None:
    """Gives `callback` the module: now if it has been imported, and otherwise straight after."""
    callbacks = _finder.callbacks.setdefault(name, [])
    callbacks.append(callback)
    if until:
        until.callback(_cancel, callbacks, callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    # Another thread may be importing it, past our finder. Wait as an import statement would.
    importlib._bootstrap._lock_unlock_module(name)  # type: ignore[attr-defined]
    if is_imported(name):
        _call_each_once(callbacks, name, sys.modules[name])
    elif spec := _spec_of(name):  # its own import has led here
        _at_the_end_of(spec, lambda: _call_each_once(callbacks, name, sys.modules[name]))


class Waiting:
    """Gives each object to `action` once a module is imported, and keeps none alive meanwhile."""

    def __init__(self, module: str, action: Callable[[Any], None]) -> None:
        self._module, self._action = module, action
        self._objects: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_asked = False

    def add(self, each: object) -> None:
        self._objects.add(each)
        if is_imported(self._module):
            self._act()
        elif not self._has_asked:
            self._has_asked = True
            when_imported(self._module, self._act)

    def _act(self, _module: object = None) -> None:
        while self._objects:
            self._action(self._objects.pop())
