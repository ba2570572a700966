"""Numba's arrays and streams.

`NUMBA_CUDA_MEMORY_MANAGER=interop.adapters.numba` selects the manager without a call to install().
"""

import functools
import weakref
from typing import Any

from cuda.bindings.driver import CUdeviceptr

from interop import _native
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop._registry import exporting, lookup
from interop._registry.record import Adapter, Route
from interop.adapters.numba import allocator, flavours, memory, private


def _import(array: Any, stream: Any) -> Buffer:
    # Someone who watches the array may act on its end, which must then follow its users' work.
    is_plain = type(array).__name__ == "DeviceNDArray" and not weakref.getweakrefcount(array)
    owner = memory.keeper_of(array) if is_plain else array
    return memory.import_array(array, stream, owner)


def route_for(cls: type) -> Route | None:
    is_array = any(base.__name__ == "DeviceNDArrayBase" for base in cls.__mro__)
    return Route(_import) if is_array else None


@functools.cache
def element_type(flavour: str, dtype: Any) -> Any:
    from_dtype = private.of(flavour).from_dtype.get()
    try:
        if not dtypes.is_extension(dtype) or dtype.name == "bfloat16":
            return from_dtype(dtype)
    except Exception:  # Numba has several types of error for this
        pass
    raise BufferError(f"Numba has no dtype {dtype}. Pass it buffer.view('uint8') instead")


def numba_type(buffer: Buffer) -> Any:
    """Spares a kernel launch the unordered export from which Numba would learn the type.

    Only numba-cuda can use it, and its successor asks too.
    """
    is_wanted = flavours.CLASSIC in flavours.imported() and flavours.of_caller() != flavours.MLIR
    array = is_wanted and private.of(flavours.CLASSIC).array_type
    if not array or buffer.is_closed or not buffer.is_device_accessible:
        raise AttributeError("_numba_type_")
    shape = buffer.shape
    layout = "C"
    if not buffer.is_c_contiguous:
        transposed = buffer.view(shape=shape[::-1], strides=buffer.strides[::-1])
        layout = "F" if transposed.is_c_contiguous else "A"
    element = element_type(flavours.CLASSIC, buffer.dtype)
    return array(element, len(shape), layout, readonly=buffer.readonly)


def gpu_of(flavour: str, device: int) -> Any:
    return private.of(flavour).gpus.get()[device]


def export(buffer: Buffer, stream: Any, flavour: str | None = None) -> Any:
    flavour = flavour or flavours.of(stream)
    driver = private.of(flavour).driver.get()
    dtype, device = buffer.dtype, buffer.device_id
    element_type(flavour, dtype)
    # A Numba array goes to whichever stream a launch names.
    share = _native.lend(buffer, 1 if stream is None else stream, roaming=True)
    assert device is not None
    if stream is not None and not isinstance(stream, driver.Stream):
        stream = convert_stream(_native.resolve_stream(stream, device), flavour)
    _, high = _native.extent(share)
    context = gpu_of(flavour, device).get_primary_context()
    pointer = driver.MemoryPointer(context, CUdeviceptr(share.handle), high, owner=share)
    array = private.of(flavour).array.get()
    return array(share.shape, share.strides, dtype, stream or 0, pointer)


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    return export(*exporting.ready_for("numba", buffer, stream, copy), flavours.of(array))


can_share = exporting.gpu_can_share


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    return exporting.copy_for_gpu(buffer, stream), stream


def convert_stream(stream: Stream, flavour: str | None = None) -> Any:
    context = gpu_of(flavour or flavours.of(None), stream.device_id).get_primary_context()
    external = context.create_external_stream(stream.handle)
    external._interop_stream = stream
    return external


def stream_keeper(source: Any, _handle: int, _device: int) -> Any:
    if not (flavour := flavours.of_type(type(source))):
        return None
    names = private.of(flavour)
    is_stream = isinstance(source, names.driver.get().Stream) and names.is_external
    return source if is_stream and not getattr(source, names.is_external) else None


def device_of(array: Any) -> int:
    device = _import(array, array.stream or 1).device_id  # its context may be an importer's
    assert device is not None
    return device


def stream_of(array: Any) -> Stream:
    return _native.resolve_stream(array.stream or None, device_of(array))


def __getattr__(name: str) -> Any:
    """Gives Numba its memory manager.

    Both flavours read one variable, and each needs a manager of its own classes.
    """
    if name not in ("_numba_memory_manager", "InteropNumbaManager"):
        raise AttributeError(name)
    return allocator.manager_class(flavours.of_caller() or flavours.of(None))


ADAPTER = Adapter(
    "numba",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    export_like=export_like,
    keep_stream=stream_keeper,
    stream_of=stream_of,
)
lookup.add(ADAPTER)
