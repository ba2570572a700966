"""Calls back when the program imports a module, without importing it first."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, real: Any, callbacks: list[Callback]) -> None:
        self._real, self._callbacks = real, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._real
        if module.__spec__:
            module.__spec__.loader = self._real
        self._real.exec_module(module)
        for callback in self._callbacks:
            callback(module)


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
            spec.loader = _Loader(spec.loader, self.callbacks[name])
        return spec


_finder: Any = _Finder()


def when_imported(name: str, callback: Callback) -> None:
    """Gives `callback` the module: now if it has been imported, and otherwise straight after."""
    if module := sys.modules.get(name):
        return callback(module)
    _finder.callbacks.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
