"""The bytes that a strided array reaches."""

import math
from collections.abc import Sequence

from interop._registry.record import Span


def span_of(first: int, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> Span:
    """With no strides, it is C-contiguous."""
    if not strides or 0 in shape:
        return first, math.prod(shape) * itemsize
    steps = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    return first + sum(step for step in steps if step < 0), sum(map(abs, steps)) + itemsize
