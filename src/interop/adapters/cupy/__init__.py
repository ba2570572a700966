"""CuPy's arrays."""

from typing import Any

import cupy

from interop import _native
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop._registry import exporting, lookup
from interop._registry.record import Adapter, Route
from interop.adapters.cupy import private, streams
from interop.adapters.cupy.streams import current_stream

if int(cupy.__version__.partition(".")[0]) < 13:
    raise ImportError(f"interop needs CuPy 13 or newer, not {cupy.__version__}. Upgrade it")

convert_stream = streams.convert_stream
_ROUTE = Route(None, _native.register_cupy(cupy, private))
streams.add_stream_protocol()


def route_for(cls: type) -> Route | None:
    return _ROUTE if issubclass(cls, cupy.ndarray) else None


def has_dtype(dtype: Any) -> bool:
    plain = dtype.kind in "biufcmM" and not dtypes.is_extension(dtype) and dtype.char not in "gG"
    return bool(plain or dtype.name == "bfloat16" or dtype.names)


def export(buffer: Buffer, stream: Any) -> Any:
    """Makes a CuPy array on a Buffer.

    Reached once for each dtype, after which the native module does without it.
    """
    if not has_dtype(dtype := buffer.dtype):
        raise BufferError(f"CuPy has no dtype {dtype}. Pass it buffer.view('uint8') instead")
    return _native.export_cupy(buffer, stream, always=True)


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    """Exports to CuPy, whatever the dtype. CuPy can hold any dtype, though it computes with few."""
    buffer, stream = exporting.ready_for("cupy", buffer, stream, copy)
    if getattr(array, "dtype", None) == buffer.dtype:
        return _native.export_cupy(buffer, stream, always=False)
    return export(buffer, stream)


can_share = exporting.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    if stream is None:
        stream = current_stream(-1 if buffer.device_id is None else buffer.device_id)
    return exporting.copy_for_gpu(buffer, stream), stream


def stream_of(array: Any) -> Stream:
    device = array.data.device_id
    return _native.resolve_stream(current_stream(device), device)


ADAPTER = Adapter(
    "cupy",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    export_like=export_like,
    on_stream=streams.on_stream,
    keep_stream=streams.keeper,
    current_stream=current_stream,
    is_capturing=streams.is_capturing,
    stream_of=stream_of,
)
lookup.add(ADAPTER)
