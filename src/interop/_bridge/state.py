"""Finds the Python state that a function can reach, so that a run's changes can be undone."""

import functools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from interop._arrays import objects

ABSENT = object()
# Their objects, such as queues, locks and compilers' caches, are not the function's to keep.
_NOT_THE_PROGRAMS = sys.stdlib_module_names | {"torch", "jax", "jaxlib", "numpy", "interop"}
_MOST_HOLDERS = 200_000
_GLOBAL_GENERATORS = random.seed.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


class Holder(NamedTuple):
    """A dict, a list or a closure's cell."""

    store: Any
    names: tuple[str, ...] | None = None
    """Among a module's globals: those that a function uses."""

    def entries(self) -> dict[Any, Any]:
        store = self.store
        if self.names is not None:
            return {name: store[name] for name in self.names if name in store}
        if isinstance(store, dict):
            return dict(dict.items(store))
        if isinstance(store, list):
            return dict(enumerate(store))
        try:
            return {0: store.cell_contents}
        except ValueError:
            return {}

    def put(self, key: Any, value: Any) -> None:
        store = self.store
        if isinstance(store, types.CellType):
            store.cell_contents = value
            if value is ABSENT:
                del store.cell_contents
        elif isinstance(store, list):
            store[key : None if value is ABSENT else key + 1] = [] if value is ABSENT else [value]
        elif value is ABSENT:
            del store[key]
        else:
            store[key] = value


class Place(NamedTuple):
    holder: Holder
    key: Any

    def get(self) -> Any:
        return self.holder.entries().get(self.key, ABSENT)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


def _is_programs(thing: Any) -> bool:
    package = str(getattr(thing, "__module__", None)).partition(".")[0]
    return package == "__main__" or package not in _NOT_THE_PROGRAMS


def _parts_of(value: Any) -> tuple[list[Holder], list[Any]]:
    """Gives a value's holders, and what else it leads to."""
    cls = type(value)
    if cls is types.FunctionType:
        if not _is_programs(value):
            return [], []
        names = Holder(value.__globals__, tuple(_names_in(value.__code__)))
        others = [value.__defaults__, value.__kwdefaults__, vars(value)]
        return [names, *map(Holder, value.__closure__ or ())], others
    if cls is types.MethodType:
        return [], [value.__self__, value.__func__]
    if cls is functools.partial:
        return [], [value.func, value.args, value.keywords]
    if issubclass(cls, type | torch.Tensor | torch.nn.modules.lazy.LazyModuleMixin):
        return [], []
    holders = [Holder(value)] if issubclass(cls, dict | list) else []
    if issubclass(cls, torch.nn.Module | types.SimpleNamespace) or _is_programs(cls):
        holders.append(Holder(objects.attributes_of(value)))
    return holders, [*value] if issubclass(cls, tuple) else []


def _generator_undoer(value: Any) -> Callable[[], Any] | None:
    if any(value is each for each in _GLOBAL_GENERATORS):
        return None
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    if type(value) is np.random.RandomState:
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if type(value) is np.random.Generator:
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def changes_in(holder: Holder, before: dict[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each a key, its old value and its new one."""
    after = holder.entries()
    for key in before | after:
        if (old := before.get(key, ABSENT)) is not (new := after.get(key, ABSENT)):
            yield key, old, new


class Snapshot:
    def __init__(self) -> None:
        self.holders: list[tuple[Holder, dict[Any, Any]]] = []
        self.generators: list[Callable[[], Any]] = []
        """Each puts one of the program's own generators back."""
        self._seen: dict[int, Any] = {}

    def add(self, root: Any) -> None:
        """Adds a root and all that it leads to, the nearest first."""
        waiting = [root]
        for value in waiting:
            if type(value) in objects.ATOMS or id(value) in self._seen:
                continue
            if len(self.holders) > _MOST_HOLDERS:
                return
            self._seen[id(value)] = value
            if undo := _generator_undoer(value):
                self.generators.append(undo)
            holders, others = _parts_of(value)
            waiting += others
            for holder in holders:
                self.holders.append((holder, entries := holder.entries()))
                waiting += entries.values()
