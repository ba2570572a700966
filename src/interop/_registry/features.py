"""How a feature finds what each library does for it."""

from importlib import import_module
from importlib.util import find_spec
from typing import Generic, TypeVar

from interop._registry import lookup
from interop._registry.libraries import LIBRARIES

Hooks = TypeVar("Hooks")


class Feature(Generic[Hooks]):
    """One feature's hooks, by library.

    One of our adapters has them as `HOOKS`, in its module of the feature's name, which is imported
    when they are first wanted. A library that has none gets `default`.
    """

    def __init__(self, name: str, default: Hooks) -> None:
        self._name, self._default = name, default
        self._known: dict[str, Hooks] = {}

    def of(self, library: str) -> Hooks:
        if library in self._known:
            return self._known[library]
        lookup.record(library)
        if library in LIBRARIES:
            module = f"{LIBRARIES[library].home}.{self._name}"
            self._known[library] = (
                import_module(module).HOOKS if find_spec(module) else self._default
            )
        return self._known.get(library, self._default)

    def in_use(self) -> list[Hooks]:
        return [self.of(adapter.name) for adapter in lookup.in_use()]

    def register(self, library: str, hooks: Hooks) -> None:
        """Sets them for a library that has no adapter of ours."""
        self._known[library] = hooks
