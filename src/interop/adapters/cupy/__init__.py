"""CuPy's arrays."""

from contextlib import ExitStack
from typing import Any

import cupy

from interop import _native
from interop._arrays import strides
from interop._native import Buffer, Stream
from interop._registry import copies, exporting, lookup
from interop._registry.record import Adapter, Bare, Route
from interop.adapters.cupy import convert, intercept, private, streams
from interop.adapters.cupy.streams import current_stream

if int(cupy.__version__.partition(".")[0]) < 13:
    raise ImportError(f"interop needs CuPy 13 or newer, not {cupy.__version__}. Upgrade it")

convert_stream = streams.convert_stream
_ROUTE = Route(None, _native.meet_cupy(cupy, private))
intercept.add_stream_protocol()


def route_for(cls: type) -> Route | None:
    return _ROUTE if issubclass(cls, cupy.ndarray) else None


def export(buffer: Buffer, stream: Any) -> Any:
    """Reached once for each dtype, after which the native module does without it."""
    if not convert.has_dtype(dtype := buffer.dtype):
        raise BufferError(f"CuPy has no dtype {dtype}. Pass it buffer.view('uint8') instead")
    return _native.export_cupy(buffer, stream, always=True)


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    """CuPy can hold any dtype, though it computes with few."""
    buffer, stream = exporting.ready_for("cupy", buffer, stream, copy)
    if getattr(array, "dtype", None) == buffer.dtype:
        return _native.export_cupy(buffer, stream, always=False)
    return export(buffer, stream)


can_share = copies.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    if stream is None:
        stream = current_stream(-1 if buffer.device_id is None else buffer.device_id)
    return copies.copy_for_gpu(buffer, stream), stream


def stream_of(array: Any) -> Stream:
    device = array.data.device_id
    return _native.resolve_stream(current_stream(device), device)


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
    return dense.transpose(strides.inverse(order))


def _allocator() -> Any:
    from interop.adapters.cupy import allocator

    return allocator


def _watch(undo: ExitStack) -> None:
    from interop.adapters.cupy import check

    check.watch(undo)


ADAPTER = lookup.add(
    Adapter(
        "cupy",
        route_for=route_for,
        export=export,
        can_share=can_share,
        copy_for=copy_for,
        export_like=export_like,
        allocator=_allocator,
        conversions=lambda: convert.CONVERSIONS,
        private_names=lambda: [private.TABLE],
        keep_stream=streams.keeper,
        current_stream=current_stream,
        native_path="/cupy/",
        announce_captures=intercept.announce_captures,
        is_capturing=streams.is_capturing,
        hand_overs=intercept.HAND_OVERS,
        watch=_watch,
        stream_of=stream_of,
        empty_like=empty_like,
        empty_in_order=empty_in_order,
        address=address,
        is_ordered_on=lambda _array, _stream: True,
        describe=describe,
        on_stream=streams.on_stream,
    )
)
