"""CuPy."""

import functools
from typing import Any

import cupy
from cupy.cuda import MemoryPointer, UnownedMemory

from interop import _dtypes, _native
from interop._native import Buffer, Stream
from interop.adapters import Route

current_stream = cupy.cuda.get_current_stream


def _import(array: Any, stream: Any) -> Buffer:
    return _native.import_pointer(
        array.data.ptr,
        array.shape,
        array.strides,
        array.dtype,
        readonly=False,
        owner=array,
        on_host=False,
        producer=current_stream,
        stream=stream,
    )


def route_for(cls: type) -> Route | None:
    return Route(_import, current_stream=current_stream) if issubclass(cls, cupy.ndarray) else None


@functools.cache
def _supported(dtype: Any) -> Any:
    plain = dtype.kind in "biufc" and not _dtypes.is_extension(dtype) and dtype.char not in "gG"
    if not (plain or dtype.name == "bfloat16" or dtype.names):
        raise BufferError(f"CuPy has no dtype {dtype}. Pass it buffer.view('uint8') instead")
    return dtype


def export(buffer: Buffer, stream: Any) -> Any:
    dtype, device = _supported(buffer.dtype), buffer.device_id
    if stream is None and device is not None:
        stream = current_stream(device)
    share = _native.lend(buffer, stream)
    low, high = _native.extent(share)
    memory = UnownedMemory(share.handle + low, high - low, share, device)
    return cupy.ndarray(share.shape, dtype, MemoryPointer(memory, -low), share.strides)


def convert_stream(stream: Stream) -> Any:
    if stream.handle == 1:
        return cupy.cuda.Stream.null
    with cupy.cuda.Device(stream.device_id):
        return cupy.cuda.Stream.from_external(stream)


def stream_keeper(source: Any, handle: int, device: int) -> Any:
    for stream in (source, current_stream(device)):
        # An ExternalStream, or one made by from_external(), does not own its handle.
        borrowed = getattr(stream, "_foreign_stream_ref", None) is not None
        if isinstance(stream, cupy.cuda.Stream) and not borrowed and stream.ptr == handle:
            return stream
    return None


def is_capturing(device: int) -> bool:
    stream = current_stream(device)
    return stream.ptr > 1 and _native.is_capturing(stream, device)
