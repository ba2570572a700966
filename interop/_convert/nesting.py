"""Takes the arrays out of nested containers, and puts others in their places."""

import collections
import copy
import dataclasses
import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from interop._convert import libraries

MAX_DEPTH = 100
_ATOMS = {type(None), bool, int, float, complex, str, bytes}

Path = tuple[Any, ...]
"""Nothing for the root, and otherwise the container's path, how to write a key, and the key."""
Builder = Callable[[list[Any]], Any]


def _as_item(key: Any) -> str:
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"


def _as_attribute(key: Any) -> str:
    return f".{key}"


class _Opened(NamedTuple):
    keys: Sequence[Any]
    values: list[Any]
    build: Builder
    """It needs nothing more of the container, which may have changed by then."""
    spell: Callable[[Any], str] = _as_item


def _filling(shell: Any, keys: Sequence[Any], put: Callable[[Any, Any, Any], None]) -> Builder:
    def build(values: list[Any]) -> Any:
        for key, value in zip(keys, values, strict=True):
            put(shell, key, value)
        return shell

    return build


def _open_mapping(mapping: Any) -> _Opened:
    keys, cls = list(mapping), type(mapping)
    values = [mapping[key] for key in keys]
    # A copy of any other may share its items with the original.
    if isinstance(mapping, dict | collections.UserDict):
        try:
            fill = _filling(copy.copy(mapping), keys, operator.setitem)
            fill(values)
            return _Opened(keys, values, fill)
        except (TypeError, NotImplementedError):  # it is frozen
            pass
    return _Opened(keys, values, lambda new: cls(dict(zip(keys, new, strict=True))))


def _open_graph(graph: Any) -> _Opened:
    """torch_geometric's, whose attributes are in a store for each type of node and edge."""
    shell = copy.copy(graph)
    places = [(store, key) for store in shell.stores for key in store]
    fill = _filling(shell, places, lambda _, at, value: operator.setitem(at[0], at[1], value))
    values = [store[key] for store, key in places]
    return _Opened([key for _, key in places], values, fill, _as_attribute)


def _open(value: Any) -> _Opened | None:
    cls = type(value)
    if isinstance(value, Mapping):
        return _open_mapping(value)
    if isinstance(value, list):
        places = range(len(value))
        return _Opened(places, list(value), _filling(copy.copy(value), places, operator.setitem))
    if isinstance(value, tuple):
        if hasattr(cls, "_make"):
            return _Opened(cls._fields, list(value), cls._make, _as_attribute)
        return _Opened(range(len(value)), list(value), cls)
    if dataclasses.is_dataclass(cls):
        names = [each.name for each in dataclasses.fields(cls) if hasattr(value, each.name)]
        fill = _filling(copy.copy(value), names, object.__setattr__)
        return _Opened(names, [getattr(value, name) for name in names], fill, _as_attribute)
    if hasattr(cls, "stores") and any("torch_geometric" in each.__module__ for each in cls.__mro__):
        return _open_graph(value)
    return None


class Nest:
    """`arrays` has each array of the data once, however often it is there."""

    def __init__(self, data: Any, name: str) -> None:
        self.arrays: list[Any] = []
        self._name = name
        self._paths: list[Path] = []
        # Results are numbered: arrays from 0 up, and containers from -1 down.
        self._numbers: dict[int, int | None] = {}
        self._containers: list[tuple[Builder, list[Any], dict[int, int]]] = []
        self._seen: list[Any] = []  # so that no id comes to mean another object
        self._around: set[int] = set()
        self._root = self._visit(data, ())
        self._data = data if self._root is None else None
        self._seen.clear()

    def _spelled(self, path: Path) -> Iterator[str]:
        if path:
            yield from self._spelled(path[0])
            yield path[1](path[2])

    def _name_at(self, path: Path) -> str:
        return self._name + "".join(self._spelled(path))

    def name_of(self, index: int) -> str:
        return self._name_at(self._paths[index])

    def _visit(self, value: Any, path: Path) -> int | None:
        """None for what passes through."""
        if id(value) in self._around:
            raise ValueError(f"cannot convert {self._name_at(path)}: it holds itself")
        if id(value) not in self._numbers:
            self._seen.append(value)
            self._numbers[id(value)] = self._add(value, path)
        return self._numbers[id(value)]

    def _add(self, value: Any, path: Path) -> int | None:
        if libraries.is_array(value):
            self.arrays.append(value)
            self._paths.append(path)
            return len(self.arrays) - 1
        if not (opened := _open(value)):
            return None
        if len(self._around) == MAX_DEPTH:
            raise ValueError(f"cannot convert {self._name}: it is nested over {MAX_DEPTH} deep")
        self._around.add(id(value))
        inside = {}
        for index, (key, each) in enumerate(zip(opened.keys, opened.values, strict=True)):
            if type(each) not in _ATOMS:
                number = self._visit(each, (path, opened.spell, key))
                if number is not None:
                    inside[index] = number
        self._around.remove(id(value))
        if not inside and type(value) not in (dict, list):
            return None
        self._containers.append((opened.build, opened.values, inside))
        return -len(self._containers)

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """With these in place of its own. It can be called once."""
        if self._root is None:
            return self._data
        results = dict(enumerate(arrays))
        for number, (build, values, inside) in enumerate(self._containers, 1):
            for index, inner in inside.items():
                values[index] = results[inner]
            results[-number] = build(values)
        return results[self._root]
