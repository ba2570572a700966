"""Takes the arrays out of nested containers, and puts others in their places."""

from collections.abc import Iterator, Sequence
from typing import Any

from interop._convert import containers, libraries

MAX_DEPTH = 100
_ATOMS = {type(None), bool, int, float, complex, str, bytes}

Path = tuple[Any, ...]
"""Nothing for the root, and otherwise the container's path, how to write a key, and the key."""


class Nest:
    """`arrays` has each array of the data once, however often it is there."""

    def __init__(self, data: Any, name: str) -> None:
        self.arrays: list[Any] = []
        self._name = name
        self._paths: list[Path] = []
        # Results are numbered: arrays from 0 up, and containers from -1 down.
        self._numbers: dict[int, int | None] = {}
        self._containers: list[tuple[containers.Builder, list[Any], dict[int, int]]] = []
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
        if (identity := id(value)) in self._numbers:
            return self._numbers[identity]
        self._seen.append(value)
        add = self._add_array if libraries.is_array(value) else self._add_other
        number = self._numbers[identity] = add(value, path)
        return number

    def _add_array(self, array: Any, path: Path) -> int:
        self.arrays.append(array)
        self._paths.append(path)
        return len(self.arrays) - 1

    def _add_other(self, value: Any, path: Path) -> int | None:
        if id(value) in self._around:
            raise ValueError(f"cannot convert {self._name_at(path)}: it holds itself")
        if not (opened := containers.opened(value)):  # a container may have __array__ too
            return self._add_array(value, path) if libraries.is_array_like(value) else None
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
