"""Splits nested arguments into their arrays and an outline, from which they can be built again.

A container is whatever JAX can open, or any other mapping, list, tuple or dataclass. Unlike JAX,
this keeps the order of a dict.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import torch

from interop._convert.libraries import is_array

Outline = Any
"""It can be hashed if its constants can. None is the place of an array."""

_NUMBERS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_ARRAYS = torch.Tensor, jax.Array


class _Constant(NamedTuple):
    value: Any
    kind: Any
    """Tells 1 from 1.0, and 0.0 from -0.0."""


class _Container(NamedTuple):
    build: Callable[[Any, list[Any]], Any]
    shape: Any
    parts: tuple[Outline, ...]


def _mapping(shape: Any, values: list[Any]) -> Any:
    return shape[0](dict(zip(shape[1], values, strict=True)))


def _sequence(cls: type, values: list[Any]) -> Any:
    return cls(values)


def _dataclass(shape: Any, values: list[Any]) -> Any:
    made = object.__new__(shape[0])
    for name, value in zip(shape[1], values, strict=True):
        object.__setattr__(made, name, value)
    return made


def _open(value: Any) -> tuple[Callable[[Any, list[Any]], Any], Any, Iterable[Any]] | None:
    cls = type(value)
    if cls not in (dict, list, tuple) and not jax.tree_util.all_leaves([value]):
        is_root = iter([True])
        parts, shape = jax.tree.flatten(value, lambda _: not next(is_root, False))
        return jax.tree.unflatten, shape, parts
    if isinstance(value, Mapping):
        keys = tuple(value.keys())
        kind = dict if "tensordict" in cls.__module__ else cls  # that holds only tensors
        return _mapping, (kind, keys), [value[key] for key in keys]
    if isinstance(value, list | tuple):
        return _sequence, cls, value
    if dataclasses.is_dataclass(cls):
        names = tuple(each.name for each in dataclasses.fields(cls) if hasattr(value, each.name))
        return _dataclass, (cls, names), [getattr(value, name) for name in names]
    return None


def _visit(value: Any, arrays: list[Any]) -> Outline:
    if isinstance(value, _ARRAYS) or is_array(value):
        arrays.append(value)
        return None
    if opened := _open(value):
        return _Container(opened[0], opened[1], tuple(_visit(each, arrays) for each in opened[2]))
    if settle := _NUMBERS.get(type(value)):  # torch then compiles again for another value
        value = settle(value)
    return _Constant(value, repr(value) if isinstance(value, float) else type(value))


def split(value: Any) -> tuple[Outline, list[Any]]:
    arrays: list[Any] = []
    return _visit(value, arrays), arrays


def _build(outline: Outline, arrays: Iterator[Any]) -> Any:
    if outline is None:
        return next(arrays)
    if isinstance(outline, _Constant):
        return outline.value
    return outline.build(outline.shape, [_build(each, arrays) for each in outline.parts])


def join(outline: Outline, arrays: Iterable[Any]) -> Any:
    return _build(outline, iter(arrays))


def constants(outline: Outline) -> Iterator[Any]:
    if isinstance(outline, _Constant):
        yield outline.value
    elif outline is not None:
        for each in outline.parts:
            yield from constants(each)
