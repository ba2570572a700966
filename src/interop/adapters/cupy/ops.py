"""What an op needs of CuPy."""

import functools
from collections.abc import Callable
from typing import Any

import cupy

from interop import _native
from interop._arrays import geometry
from interop._native import Stream
from interop._ops.hooks import Bare, OpHooks
from interop.adapters.cupy import ADAPTER
from interop.adapters.cupy.streams import current_stream, stream_with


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


def _call_on(body: Callable[..., Any], stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
    before = current_stream()
    try:
        with stream_with(stream.handle):
            return body(stream, *args, **kwargs)
    finally:
        before.use()  # the end of a with-block forgets a stream that was set with use()


def _call_in_graph(body: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """CuPy's pool would give a temporary to another array, though each replay writes it."""
    from interop.adapters.cupy import allocator

    with cupy.cuda.using_allocator(allocator.allocate):
        return body(*args, **kwargs)


def on_stream(body: Callable[..., Any], stream: Stream) -> Callable[..., Any]:
    if stream.handle != 1 and _native.is_capturing(stream, stream.device_id):
        body = functools.partial(_call_in_graph, body)
    is_current = (current_stream(stream.device_id).ptr or 1) == stream.handle
    return body if is_current else functools.partial(_call_on, body)


HOOKS = OpHooks(
    ADAPTER,
    empty_like=empty_like,
    empty_in_order=empty_in_order,
    address=address,
    is_ordered_on=lambda _array, _stream: True,
    describe=describe,
    on_stream=on_stream,
)
