"""Numba's arrays and streams.

`NUMBA_CUDA_MEMORY_MANAGER=interop.adapters.numba` selects the manager without a call to install().
"""

import functools
from typing import Any

from cuda.bindings.driver import CUdeviceptr
from numba.cuda import api, types
from numba.cuda.cudadrv import devicearray, devices, driver
from numba.cuda.np.numpy_support import from_dtype

from interop import _native
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop.adapters import Route, copies
from interop.adapters.numba_allocator import InteropNumbaManager

ARRAY = devicearray.DeviceNDArrayBase


def _import(array: Any, stream: Any) -> Buffer:
    # Not through its CUDA Array Interface, which can call a broadcast array contiguous.
    return _native.import_pointer(
        array.device_ctypes_pointer.value or 0,
        array.shape,
        array.strides,
        array.dtype,
        readonly=False,
        owner=array,
        on_host=False,
        producer=array.stream or None,
        stream=stream,
    )


def route_for(cls: type) -> Route | None:
    return Route(_import) if issubclass(cls, devicearray.DeviceNDArrayBase) else None


@functools.cache
def _element_type(dtype: Any) -> Any:
    try:
        if not dtypes.is_extension(dtype) or dtype.name == "bfloat16":
            return from_dtype(dtype)
    except Exception:  # Numba has several types of error for this
        pass
    raise BufferError(f"Numba has no dtype {dtype}. Pass it buffer.view('uint8') instead")


def type_of(buffer: Buffer) -> Any:
    """Spares a kernel launch the unordered export from which Numba would learn the type."""
    shape = buffer.shape
    layout = "C"
    if not buffer.is_c_contiguous:
        transposed = buffer.view(shape=shape[::-1], strides=buffer.strides[::-1])
        layout = "F" if transposed.is_c_contiguous else "A"
    return types.Array(_element_type(buffer.dtype), len(shape), layout, readonly=buffer.readonly)


def _context(device: int) -> Any:
    return devices.gpus[device].get_primary_context()


def export(buffer: Buffer, stream: Any) -> Any:
    dtype, device = buffer.dtype, buffer.device_id
    _element_type(dtype)
    # A Numba array goes to whichever stream a launch names.
    share = _native.lend(buffer, 1 if stream is None else stream, roaming=True)
    assert device is not None
    if stream is not None and not isinstance(stream, driver.Stream):
        stream = convert_stream(_native.resolve_stream(stream, device))
    _, high = _native.extent(share)
    memory = driver.MemoryPointer(_context(device), CUdeviceptr(share.handle), high, owner=share)
    return devicearray.DeviceNDArray(share.shape, share.strides, dtype, stream or 0, memory)


can_share = copies.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    return copies.copy_for_gpu(buffer, stream), stream


def convert_stream(stream: Stream) -> Any:
    external = _context(stream.device_id).create_external_stream(stream.handle)
    external._interop_stream = stream
    return external


def stream_keeper(source: Any) -> Any:
    return source if isinstance(source, driver.Stream) and not source.external else None


def _device_of(array: Any) -> int:
    device = _import(array, array.stream or 1).device_id  # its context may be an importer's
    assert device is not None
    return device


def stream_of(array: Any) -> Stream:
    return _native.resolve_stream(array.stream or None, _device_of(array))


def is_ordered_on(array: Any, stream: Stream | None) -> bool:
    return stream is not None and stream_of(array).handle == stream.handle


def address(array: Any) -> int:
    return array.device_ctypes_pointer.value or 0


def empty_like(array: Any, shape: Any, dtype: Any) -> Any:
    _element_type(dtype)
    with devices.gpus[_device_of(array)]:
        return api.device_array(shape, dtype, stream=array.stream)


_numba_memory_manager = InteropNumbaManager
