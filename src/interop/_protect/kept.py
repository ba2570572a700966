"""A Buffer that lasts as long as an array, for consumers that never say when they have finished."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from interop._arrays.geometry import Span
from interop._native import Buffer


class Kept:
    """What an array keeps between its hand-overs.

    Its Buffer holds the array's memory, and not the array, which could then never end.
    """

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    def __enter__(self) -> Buffer:
        """Begins one hand-over."""
        return self.buffer

    def __exit__(self, *_: object) -> None:
        pass


_by_array: dict[int, tuple["weakref.ref[Any]", Span, Kept]] = {}


def until_its_end(array: Any, span: Span, make: Callable[[Any], Kept]) -> Kept:
    key = id(array)
    if (entry := _by_array.get(key)) is None or entry[1] != span:
        forget = functools.partial(_by_array.pop, key)  # the dead reference becomes the default
        _by_array[key] = entry = weakref.ref(array, forget), span, make(array)
    return entry[2]
