"""The order of an array's axes in memory, outermost first. None is C's order."""

import functools
from collections.abc import Sequence
from typing import Any

Order = tuple[int, ...] | None
# A model calls its ops with the same few layouts at every step.
_remembered = functools.lru_cache(1024)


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


def of_array(array: Any) -> Order:
    """Of one whose lengths are not symbolic."""
    return None if array.is_c_contiguous else _order_of_known(array.shape, array.strides)


def applied_to(order: Order, shape: Sequence[Any]) -> Order:
    """Only an array with as many axes follows it."""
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


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
