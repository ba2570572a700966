"""NumPy."""

from typing import Any

import numpy as np

from interop import _native
from interop._arrays import dtypes, geometry, importers, layouts
from interop._native import Buffer
from interop._registry import lookup
from interop._registry.record import Adapter, Route


class _Base:
    """The `base` of an exported array, which holds its share."""

    def __init__(self, share: Buffer) -> None:
        self._share = share
        self.__array_interface__ = {
            "version": 3,
            "data": (_native.address_of(share), share.readonly),
            "shape": share.shape,
            "strides": share.strides,
            # Raw bytes, since a type string cannot name every dtype.
            "typestr": f"|V{share.dtype.itemsize}",
        }


def route_for(cls: type) -> Route | None:
    if issubclass(cls, np.ndarray):
        native = _native.numpy_importer() if cls is np.ndarray else None
        return Route(importers.from_ndarray, native, importers.read_ndarray)
    return None


def export(buffer: Buffer, stream: Any) -> np.ndarray[Any, Any]:
    share = _native.lend_to_host(buffer, stream)
    if _native.address_of(share):
        return np.asarray(_Base(share)).view(share.dtype)
    array = np.empty(share.shape, share.dtype)
    array.flags.writeable = not share.readonly
    return array


def can_share(buffer: Buffer) -> bool:
    return buffer.is_host_accessible


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    return _native.wrap(_download(buffer, "C", stream)), None


def _download(buffer: Buffer, order: str, stream: Any) -> np.ndarray[Any, Any]:
    """Downloads into NumPy's memory, whose large pages are quicker to touch than malloc's."""
    if order == "K" and not buffer.is_c_contiguous:
        axes = sorted(range(buffer.ndim), key=lambda axis: -abs(buffer.strides[axis]))
        array = empty_in_order(None, buffer.shape, buffer.dtype, axes)
    else:
        array = np.empty(buffer.shape, buffer.dtype)
    buffer.copy_to(array, stream=stream)
    return array


def tobytes(buffer: Buffer) -> bytes:
    if buffer.is_host_accessible:
        return export(buffer.view(readonly=True), None).tobytes()
    return _download(buffer, "C", None).tobytes()


def array_interface(buffer: Buffer) -> dict[str, Any]:
    """Makes a Buffer's `__array_interface__`.

    `data` is an array with a share of its own, so that what is made of it outlives close().
    `strides` is always there: without it, Pillow would want the buffer protocol.
    """
    dtype = buffer.dtype
    if dtype.kind == "V" or dtypes.is_extension(dtype) or not buffer.size:
        raise AttributeError(f"__array_interface__ does not describe {buffer!r}. Use to_numpy()")
    return {
        "version": 3,
        "data": export(layouts.span(buffer), None),
        "offset": -_native.extent(buffer)[0],
        "shape": buffer.shape,
        "strides": buffer.strides,
        "typestr": dtype.str,
    }


def as_array(buffer: Buffer, dtype: Any, copy: bool | None) -> np.ndarray[Any, Any]:
    if buffer.is_host_accessible:
        source = buffer.view(readonly=True) if copy else buffer
        return np.array(export(source, None), dtype, copy=copy)
    if not copy:
        raise TypeError(
            "NumPy cannot use device memory in place. "
            "Ask for a copy, with numpy.array(buffer) or buffer.copy_to(array)"
        )
    return np.asarray(_download(buffer, "K", None), dtype)


def empty_in_order(_array: Any, shape: Any, dtype: Any, order: Any) -> np.ndarray[Any, Any]:
    return np.empty([shape[axis] for axis in order], dtype).transpose(geometry.inverse(order))


ADAPTER = Adapter(
    "numpy",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
)
lookup.add(ADAPTER)
