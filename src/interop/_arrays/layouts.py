"""A Buffer's layout as plain data, and its bytes apart from the layout."""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from interop import _native
from interop._arrays import dtypes
from interop._arrays.geometry import span_of
from interop._native import Buffer


def _integers(header: dict[str, Any], key: str) -> tuple[int, ...]:
    values = header[key]
    if not isinstance(values, list | tuple) or any(type(value) is not int for value in values):
        raise ValueError(f"its {key} is not a list of integers")
    return tuple(values)


class Layout(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    readonly: bool

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        return cls(buffer.dtype, buffer.shape, buffer.strides, buffer.readonly)

    @classmethod
    def parse(cls, header: dict[str, Any]) -> Self:
        shape, strides = _integers(header, "shape"), _integers(header, "strides")
        if not isinstance(header["readonly"], bool):
            raise ValueError("its read-only flag is not a bool")
        if len(shape) != len(strides) or min(shape, default=0) < 0:
            raise ValueError(f"shape {shape} with strides {strides} is not a layout")
        return cls(dtypes.decode(header["dtype"]), shape, strides, header["readonly"])

    @property
    def span(self) -> int:
        """The bytes from the lowest address to the highest."""
        return span_of(0, self.shape, self.strides, self.dtype.itemsize)[1]

    @property
    def axes(self) -> list[tuple[int, int]]:
        """Gives (length, step) of each axis that moves the address, the longest step first."""
        pairs = zip(self.shape, map(abs, self.strides), strict=True)
        return sorted(((n, step) for n, step in pairs if n > 1 and step), key=lambda a: -a[1])

    @property
    def stored_bytes(self) -> int:
        return self.span and math.prod(n for n, _ in self.axes) * self.dtype.itemsize

    def over(self, span: Buffer) -> Buffer:
        """Makes the array whose lowest byte is the first of `span`."""
        offset = -span_of(0, self.shape, self.strides, self.dtype.itemsize)[0]
        return span.view(
            self.dtype, self.shape, strides=self.strides, offset=offset, readonly=self.readonly
        )


def describe(buffer: Buffer) -> dict[str, Any]:
    """What Layout.parse() reads."""
    return {
        "dtype": dtypes.encode(buffer.dtype),
        "shape": list(buffer.shape),
        "strides": list(buffer.strides),
        "readonly": buffer.readonly,
    }


def span(buffer: Buffer) -> Buffer:
    """Views every byte from its lowest address to its highest, gaps included."""
    low, high = _native.extent(buffer)
    return buffer.view("uint8", high - low, strides=1, offset=low)


def elements(buffer: Buffer) -> Buffer:
    """Views its elements as bytes, by rising address and without broadcast repeats."""
    if not buffer.size:
        return span(buffer)
    lengths, steps = zip(*Layout.of(buffer).axes, (buffer.dtype.itemsize, 1), strict=True)
    return span(buffer).view(shape=lengths, strides=steps)


def has_gaps(buffer: Buffer) -> bool:
    """Whether elements() is other than span(), as it also is if the elements overlap."""
    return not elements(buffer).is_c_contiguous
