"""The copies of one conversion. They are made together, so that many arrays move as fast as one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from interop import _native
from interop._convert.hooks import HOST, Form
from interop._convert.libraries import Endpoint
from interop._convert.targets import Target
from interop._native import Buffer
from interop.resources.default import default_resource


class Later:
    """A result that can be made only once the copies have been."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self.make, self.arguments = make, arguments


def new_buffer(form: Form, place: int, stream: Any) -> Buffer:
    shape, dtype, strides, size = form
    if place == HOST:  # NumPy's large pages are quick to fill, and JAX shares what is so aligned
        room = np.empty(size + 64, np.uint8)
        block = _native.wrap(room[-room.ctypes.data % 64 :][:size])
    else:
        block = default_resource(place).allocate(size, stream=stream)
    return block.view(dtype, shape, strides=strides)


class Copies:
    """The copies of one call, which are made together.

    Each target exists at once, and has its values after run().
    """

    __slots__ = ("_target", "bytes", "waiting")

    def __init__(self, target: Target) -> None:
        self._target, self.bytes = target, 0
        self.waiting: dict[int, list[tuple[Any, Buffer, Any]]] = {}
        """By place: each target or its address, its source, and what keeps it alive."""

    def into_array(self, source: Buffer, library: Endpoint, place: int) -> Any:
        """Copies into a new array, which the target's `library` allocates."""
        allocate: Any = library.hooks.allocate
        form, target = _native.compact_form(source), self._target
        if target.stream is None:
            array, filled = allocate(form, place, None)
        else:
            array, filled = target.call(allocate, form, place, target.stream)
        self.waiting.setdefault(place, []).append((filled, source, array))
        self.bytes += form[3]
        return array

    def into_buffer(self, source: Buffer, place: int, keeps_order: bool = True) -> Buffer:
        shape, dtype, strides, size = _native.compact_form(source)
        stream = None if place == HOST else self._target.stream_on(place)
        buffer = new_buffer((shape, dtype, strides if keeps_order else None, size), place, stream)
        self.waiting.setdefault(place, []).append((buffer, source, None))
        self.bytes += size
        return buffer

    def run(self) -> None:
        while self.waiting:
            place, pairs = self.waiting.popitem()
            stream = None if place == HOST else self._target.stream_on(place)
            _native.copy_into(pairs, place, stream, self._target.may_refill)
        self.bytes = 0
