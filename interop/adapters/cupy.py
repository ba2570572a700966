"""CuPy."""

from typing import Any

import cupy

from interop import _native
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop.adapters import Route, copies

current_stream = cupy.cuda.get_current_stream
_ROUTE = Route(None, _native.meet_cupy(cupy))


def route_for(cls: type) -> Route | None:
    return _ROUTE if issubclass(cls, cupy.ndarray) else None


def export(buffer: Buffer, stream: Any) -> Any:
    """Reached once for each dtype, after which the native module does without it."""
    dtype = buffer.dtype
    plain = dtype.kind in "biufcmM" and not dtypes.is_extension(dtype) and dtype.char not in "gG"
    if not (plain or dtype.name == "bfloat16" or dtype.names):
        raise BufferError(f"CuPy has no dtype {dtype}. Pass it buffer.view('uint8') instead")
    return _native.export_cupy(buffer, stream, always=True)


def export_container(buffer: Buffer, stream: Any, copy: bool | None) -> Any:
    """CuPy can hold any dtype, though it computes with few."""
    if copy or (copy is None and not can_share(buffer)):
        buffer, stream = copy_for(buffer, stream)
    return _native.export_cupy(buffer, stream, always=False)


can_share = copies.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    if stream is None:
        stream = current_stream(-1 if buffer.device_id is None else buffer.device_id)
    return copies.copy_for_gpu(buffer, stream), stream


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
