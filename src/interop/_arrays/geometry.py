"""What follows from a shape and its strides: the bytes reached, and the order of the axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

Order = tuple[int, ...] | None
"""An array's axes as they lie in memory, outermost first. None is C's order."""
Span = tuple[int, int]
"""An array's lowest address, and how many bytes it reaches from there."""
# A model calls its ops with the same few layouts at every step.
_remembered = functools.lru_cache(1024)


def span_of(first: int, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int) -> Span:
    """Gives the addresses that an array spans. With no strides, it is C-contiguous."""
    if not strides or 0 in shape:
        return first, math.prod(shape) * itemsize
    steps = [(length - 1) * step for length, step in zip(shape, strides, strict=True)]
    return first + sum(step for step in steps if step < 0), sum(map(abs, steps)) + itemsize


def order_of(shape: Sequence[Any], strides: Sequence[Any] | None) -> Order:
    """An axis of length 1 keeps its place, since compilers give it any stride."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if not strides or any(n == 0 for n in shape) or any(strides[axis] == 0 for axis in long):
        return None
    outermost_first = sorted(long, key=lambda axis: -abs(strides[axis]))
    if outermost_first == long:
        return None
    moved = dict(zip(long, outermost_first, strict=True))
    return tuple([moved.get(axis, axis) for axis in range(len(shape))])


_order_of_known = _remembered(order_of)


def order_of_array(array: Any) -> Order:
    """Gives the order of the axes of an array whose lengths are not symbolic."""
    return None if array.is_c_contiguous else _order_of_known(array.shape, array.strides)


def applied_to(order: Order, shape: Sequence[Any]) -> Order:
    """Applies an order of axes to a shape, if that has as many."""
    return order if order and len(order) == len(shape) else None


@_remembered
def dense_strides(shape: Sequence[int], step: int, order: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def is_dense(array: Any, order: Order) -> bool:
    shape = array.shape
    if not (order := applied_to(order, shape)):
        return array.is_c_contiguous
    size = array.dtype.itemsize
    strides = array.strides or dense_strides(shape, size, range(len(shape)))
    dense = dense_strides(shape, size, order)
    return strides == dense or all(
        step == wanted or length < 2
        for step, wanted, length in zip(strides, dense, shape, strict=True)
    )


def is_compact(array: Any) -> bool:
    """Whether its elements fill their span once each, with rising addresses along every axis."""
    return is_dense(array, order_of_array(array))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
