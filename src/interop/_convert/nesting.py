"""Takes the arrays out of nested containers, and puts others in their places."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from interop._arrays.objects import ATOMS, Attribute, Opened
from interop._convert import libraries
from interop._convert.libraries import KNOWN

MAX_DEPTH = 100
_PLAIN = dict, list, tuple
_OPEN = object()


def _spelled(key: Any) -> str:
    if type(key) is Attribute:
        return key and f".{key}"
    if type(key).__module__.startswith("jax"):  # one of a pytree's, which spells itself
        return str(key)
    return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"


class _CycleError(Exception):
    """A container holds itself. Its arguments are the keys that lead to it."""


class Nest:
    """Nested data, taken apart into its arrays and the way to put them back.

    `arrays` has each array of the data once, however often it is there, and whatever else
    `is_whole` picks. Parts are numbered: arrays from 0 up, and containers from -1 down.
    """

    __slots__ = (
        "_containers",
        "_data",
        "_is_whole",
        "_name",
        "_numbers",
        "_root",
        "_seen",
        "arrays",
    )

    def __init__(self, data: Any, name: str, is_whole: Callable[[Any], bool] | None = None) -> None:
        self.arrays: list[Any] = []
        self._name, self._is_whole = name, is_whole
        self._numbers: dict[int, Any] = {}
        # Each with the numbers of its parts, by their positions. Inner ones come first.
        self._containers: list[tuple[Opened, dict[int, int]]] = []
        self._seen: list[Any] = []  # so that no id comes to mean another object
        try:
            self._root = self._visit(data, 0)
        except _CycleError as cycle:
            path = name + "".join(map(_spelled, cycle.args))
            raise ValueError(f"cannot convert {path}: it holds itself") from None
        self._data = data if self._root is None else None
        self._seen.clear()

    def __getstate__(self) -> tuple[Any, ...]:
        """What rebuilt() needs. It is for a nest whose arrays have been taken."""
        return self._containers, self._data, self._name, self._root

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._containers, self._data, self._name, self._root = state

    @property
    def is_nested(self) -> bool:
        return self._root != 0

    def _visit(self, value: Any, depth: int) -> int | None:
        """Takes one value apart, or gives None for what passes through."""
        numbers, identity, cls = self._numbers, id(value), type(value)
        if identity in numbers:
            if numbers[identity] is _OPEN:
                raise _CycleError
            return numbers[identity]
        number = None
        is_array = cls in KNOWN or (
            cls not in _PLAIN
            and (libraries.is_array(value) or bool(self._is_whole and self._is_whole(value)))
        )
        if not is_array and (opened := libraries.opened(value)):
            numbers[identity] = _OPEN
            number = self._add_container(opened, cls, depth)
        elif is_array or libraries.is_array_like(value):
            number = len(self.arrays)
            self.arrays.append(value)
        self._seen.append(value)
        numbers[identity] = number
        return number

    def _add_container(self, opened: Opened, cls: type, depth: int) -> int | None:
        if depth == MAX_DEPTH:
            raise ValueError(f"cannot convert {self._name}: it is nested over {MAX_DEPTH} deep")
        inside = {}
        try:
            for index, each in enumerate(opened[1]):
                if type(each) not in ATOMS and (number := self._visit(each, depth + 1)) is not None:
                    inside[index] = number
        except _CycleError as cycle:
            raise _CycleError(opened[0][index], *cycle.args) from None
        if not inside and cls is not dict and cls is not list:
            return None
        self._containers.append((opened, inside))
        return -len(self._containers)

    def _keys_to(self, number: int) -> Iterator[Any]:
        for outer, (opened, inside) in enumerate(self._containers, 1):
            for index, inner in inside.items():
                if inner == number:
                    yield from self._keys_to(-outer)
                    yield opened[0][index]
                    return

    def name_of(self, index: int) -> str:
        return self._name + "".join(map(_spelled, self._keys_to(index)))

    def rebuilt(self, arrays: Sequence[Any]) -> Any:
        """Builds the data again, with these arrays in place of its own."""
        if self._root is None:
            return self._data
        built: list[Any] = []
        for (_, given, build, form), inside in self._containers:
            values = given.copy()
            for index, inner in inside.items():
                values[index] = arrays[inner] if inner >= 0 else built[~inner]
            built.append(build(form, values))
        return built[-1] if built else arrays[0]

    def take_arrays(self) -> list[Any]:
        """Hands the arrays over. It then keeps none of them alive, and can still be rebuilt."""
        for (_, given, _, _), inside in self._containers:
            for index in inside:
                given[index] = None
        arrays, self.arrays = self.arrays, []
        return arrays
