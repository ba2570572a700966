"""CuPy."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cupy

from interop import _native, adapters
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop._ops.eager import Bare
from interop.adapters import copies
from interop.adapters.record import Adapter, Route

if int(cupy.__version__.partition(".")[0]) < 13:
    raise ImportError(f"interop needs CuPy 13 or newer, not {cupy.__version__}. Upgrade it")

ARRAY = cupy.ndarray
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


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    """CuPy can hold any dtype, though it computes with few."""
    buffer, stream = adapters.ready_for("cupy", buffer, stream, copy)
    if getattr(array, "dtype", None) == buffer.dtype:
        return _native.export_cupy(buffer, stream, always=False)
    return export(buffer, stream)


can_share = copies.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    if stream is None:
        stream = current_stream(-1 if buffer.device_id is None else buffer.device_id)
    return copies.copy_for_gpu(buffer, stream), stream


def _external(stream: Any) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(stream)
    external = cupy.cuda.ExternalStream(stream.__cuda_stream__()[1])  # CuPy 13
    external._interop_stream = stream
    return external


def _is_borrowed(stream: Any) -> bool:
    return getattr(stream, "_foreign_stream_ref", None) is not None


@functools.cache
def _borrowers_show() -> bool:
    """Whether a Stream that does not own its handle can be told from one that does."""
    probe = _external(SimpleNamespace(__cuda_stream__=lambda: (0, 1)))
    return not isinstance(probe, cupy.cuda.Stream) or _is_borrowed(probe)


def convert_stream(stream: Stream) -> Any:
    if stream.handle == 1:
        return cupy.cuda.Stream.null
    with cupy.cuda.Device(stream.device_id):
        return _external(stream)


def stream_keeper(source: Any, handle: int, device: int) -> Any:
    for stream in (source, current_stream(device)):
        # An ExternalStream, or one made by from_external(), does not own its handle.
        if (
            isinstance(stream, cupy.cuda.Stream)
            and not _is_borrowed(stream)
            and stream.ptr == handle
        ):
            return stream if _borrowers_show() else None
    return None


def is_capturing(device: int) -> bool:
    stream = current_stream(device)
    return stream.ptr > 1 and _native.is_capturing(stream, device)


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
        return ARRAY(shape, dtype)
    with cupy.cuda.Device(device):
        return ARRAY(shape, dtype)


def is_current(stream: Stream) -> bool:
    return (current_stream(stream.device_id).ptr or 1) == stream.handle


@functools.lru_cache(256)
def _stream_with(handle: int) -> Any:
    if handle == 1:
        return cupy.cuda.Stream.null
    return _external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


def call_on_stream(body: Callable[..., Any], stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
    before = current_stream()
    try:
        with _stream_with(stream.handle):
            return body(stream, *args, **kwargs)
    finally:
        before.use()  # the end of a with-block forgets a stream that was set with use()


ADAPTER = Adapter(
    "cupy",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    export_like=export_like,
    keep_stream=stream_keeper,
    allocator=functools.partial(adapters.allocator, "cupy"),
    stream_of=stream_of,
    empty_like=empty_like,
    address=address,
    is_ordered_on=lambda _array, _stream: True,
    describe=describe,
)
