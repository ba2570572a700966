"""Numba's arrays and streams.

`NUMBA_CUDA_MEMORY_MANAGER=interop.adapters.numba` selects the manager without a call to install().
"""

import functools
import sys
from typing import Any

from cuda.bindings.driver import CUdeviceptr

from interop import _native, adapters
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop.adapters import copies, numba_allocator
from interop.adapters import numba_flavours as flavours
from interop.adapters.record import Adapter, Route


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
    is_array = any(base.__name__ == "DeviceNDArrayBase" for base in cls.__mro__)
    return Route(_import) if is_array else None


@functools.cache
def _element_type(flavour: str, dtype: Any) -> Any:
    from_dtype = flavours.part(flavour, "np.numpy_support").from_dtype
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
    element = _element_type(flavours.CLASSIC, buffer.dtype)
    array = flavours.part(flavours.CLASSIC, "types").Array
    return array(element, len(shape), layout, readonly=buffer.readonly)


def _gpu(flavour: str, device: int) -> Any:
    return flavours.part(flavour, "cudadrv.devices").gpus[device]


def export(buffer: Buffer, stream: Any, flavour: str | None = None) -> Any:
    flavour = flavour or flavours.of(stream)
    driver = flavours.part(flavour, "cudadrv.driver")
    dtype, device = buffer.dtype, buffer.device_id
    _element_type(flavour, dtype)
    # A Numba array goes to whichever stream a launch names.
    share = _native.lend(buffer, 1 if stream is None else stream, roaming=True)
    assert device is not None
    if stream is not None and not isinstance(stream, driver.Stream):
        stream = convert_stream(_native.resolve_stream(stream, device), flavour)
    _, high = _native.extent(share)
    context = _gpu(flavour, device).get_primary_context()
    memory = driver.MemoryPointer(context, CUdeviceptr(share.handle), high, owner=share)
    array = flavours.part(flavour, "cudadrv.devicearray").DeviceNDArray
    return array(share.shape, share.strides, dtype, stream or 0, memory)


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    return export(*adapters.ready_for("numba", buffer, stream, copy), flavours.of(array))


can_share = copies.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    return copies.copy_for_gpu(buffer, stream), stream


def convert_stream(stream: Stream, flavour: str | None = None) -> Any:
    context = _gpu(flavour or flavours.of(None), stream.device_id).get_primary_context()
    external = context.create_external_stream(stream.handle)
    external._interop_stream = stream
    return external


def stream_keeper(source: Any, _handle: int, _device: int) -> Any:
    is_stream = isinstance(source, flavours.part(flavours.of(source), "cudadrv.driver").Stream)
    return source if is_stream and not getattr(source, "external", True) else None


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
    flavour = flavours.of(array)
    _element_type(flavour, dtype)
    with _gpu(flavour, _device_of(array)):
        return flavours.part(flavour, "api").device_array(shape, dtype, stream=array.stream)


def __getattr__(name: str) -> Any:
    """Both flavours read one variable, and each needs a manager of its own classes."""
    if name not in ("_numba_memory_manager", "InteropNumbaManager"):
        raise AttributeError(name)
    asker = flavours.of_module(str(sys._getframe(1).f_globals.get("__name__")))
    return numba_allocator.manager_class(asker or flavours.of(None))


ADAPTER = Adapter(
    "numba",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    export_like=export_like,
    keep_stream=stream_keeper,
    allocator=lambda: numba_allocator,
    stream_of=stream_of,
    empty_like=empty_like,
    address=address,
    is_ordered_on=is_ordered_on,
)
