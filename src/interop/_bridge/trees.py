"""Splits arguments or results into their arrays and an outline, from which they are built again."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import torch

from interop._arrays import objects
from interop._convert import libraries

Outline = Any
"""None is the place of an array. Outlines can be compared and hashed."""
Test = Callable[[Any], bool]

_SYMBOLS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ARRAYS = torch.Tensor, jax.Array


def settled(value: Any) -> Any:
    """A number for one of torch's symbols. torch then compiles again for another value."""
    return _SYMBOLS[type(value)](value) if type(value) in _SYMBOLS else value


def is_array(value: Any) -> bool:
    return isinstance(value, _ARRAYS) or libraries.is_array(value)


@dataclasses.dataclass(frozen=True, slots=True)
class _Constant:
    value: Any = dataclasses.field(compare=False)
    key: Any

    @classmethod
    def of(cls, value: Any) -> "_Constant":
        """Makes a key that tells 1 from 1.0, and 0.0 from -0.0."""
        if isinstance(value, float):
            return cls(value, repr(value))
        try:
            return cls(value, id(value) if is_array(value) else (type(value), hash(value), value))
        except TypeError:
            return cls(value, id(value))


class _Container(NamedTuple):
    build: Callable[[Any, list[Any]], Any]
    form: Any
    parts: tuple[Outline, ...]


def _always(_: Any) -> bool:
    return True


class Split:
    """A nesting, taken apart into its arrays and the rest.

    `arrays` has those that `is_taken` picks. An object that is no collection or dataclass stays as
    it is, unless it holds one that `is_urgent` picks.
    """

    def __init__(self, value: Any, is_taken: Test = _always, is_urgent: Test = _always) -> None:
        self.arrays: list[Any] = []
        self.originals: list[Any] = []
        """The containers that join() makes anew, in its order."""
        self._is_taken, self._is_urgent = is_taken, is_urgent
        self._kept: dict[int, Any] = {}
        self._open: dict[int, bool] = {}  # whether each has been met inside itself
        self.outline = self._visit(value)

    def _visit(self, value: Any) -> Outline:
        if type(value) in objects.ATOMS or type(value) in _SYMBOLS or id(value) in self._kept:
            return _Constant.of(settled(value))
        if is_array(value):
            if not self._is_taken(value):
                return _Constant.of(value)
            self.arrays.append(value)
            return None
        if id(value) in self._open:
            self._open[id(value)] = True
        elif opened := libraries.opened(value):
            return self._visit_container(value, opened)
        return _Constant.of(value)

    def _visit_container(self, value: Any, opened: Any) -> Outline:
        arrays, originals = len(self.arrays), len(self.originals)
        self._open[id(value)] = False
        parts = tuple(map(self._visit, opened[1]))
        holds_itself, inside = self._open.pop(id(value)), self.arrays[arrays:]
        if not isinstance(value, (Mapping, *objects.COLLECTIONS)) and not dataclasses.is_dataclass(
            value
        ):
            inside = [*filter(self._is_urgent, inside)]
        if inside and holds_itself:
            raise ValueError(
                f"cannot take the arrays of a {type(value).__name__} that holds itself"
            )
        if inside or (type(value) in (dict, list, tuple) and not holds_itself):
            self.originals.append(value)
            return _Container(opened[2], opened[3], parts)
        del self.arrays[arrays:], self.originals[originals:]
        self._kept[id(value)] = value
        return _Constant.of(value)


def _build(outline: Outline, arrays: Iterator[Any], built: list[Any]) -> Any:
    if outline is None:
        return next(arrays)
    if type(outline) is _Constant:
        return outline.value
    built.append(outline.build(outline.form, [_build(x, arrays, built) for x in outline.parts]))
    return built[-1]


def join(outline: Outline, arrays: Iterable[Any]) -> tuple[Any, list[Any]]:
    """The whole, and each container that is new."""
    built: list[Any] = []
    return _build(outline, iter(arrays), built), built


def constants(outline: Outline) -> Iterator[Any]:
    if type(outline) is _Constant:
        yield outline.value
    elif outline is not None:
        for each in outline.parts:
            yield from constants(each)
