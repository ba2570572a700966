"""What an op needs of CuPy."""

from typing import Any

import cupy

from interop._arrays import geometry
from interop._ops.hooks import Bare, OpHooks
from interop.adapters.cupy import ADAPTER


def describe(array: Any, device: int) -> Bare | None:
    if array.data.device_id != device:
        return None
    strides = None if array.flags.c_contiguous else array.strides
    return Bare(array, array.data.ptr, array.shape, strides, array.dtype)


def address(array: Any) -> int:
    return array.data.ptr


def empty_like(array: Any, shape: Any, dtype: Any) -> Any:
    if (device := array.data.device_id) == cupy.cuda.runtime.getDevice():
        return cupy.ndarray(shape, dtype)
    with cupy.cuda.Device(device):
        return cupy.ndarray(shape, dtype)


def empty_in_order(array: Any, shape: Any, dtype: Any, order: Any) -> Any:
    dense = empty_like(array, tuple(shape[axis] for axis in order), dtype)
    return dense.transpose(geometry.inverse(order))


HOOKS = OpHooks(
    ADAPTER,
    empty_like=empty_like,
    empty_in_order=empty_in_order,
    address=address,
    is_ordered_on=lambda _array, _stream: True,
    describe=describe,
)
