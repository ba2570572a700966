"""NumPy."""

from typing import Any

import numpy as np

from interop import _native
from interop._arrays import importers
from interop._native import Buffer
from interop.adapters import Route


class _Base:
    """The `base` of an exported array, which holds its share."""

    def __init__(self, share: Buffer) -> None:
        self._share = share
        self.__array_interface__ = {
            "version": 3,
            "data": (share.handle, share.readonly),
            "shape": share.shape,
            "strides": share.strides,
            # Raw bytes, since a type string cannot name every dtype.
            "typestr": f"|V{share.dtype.itemsize}",
        }


def route_for(cls: type) -> Route | None:
    return Route(importers.from_ndarray) if issubclass(cls, np.ndarray) else None


def export(buffer: Buffer, stream: Any) -> np.ndarray[Any, Any]:
    share = _native.lend_to_host(buffer, stream)
    if share.handle:
        return np.asarray(_Base(share)).view(share.dtype)
    array = np.empty(share.shape, share.dtype)
    array.flags.writeable = not share.readonly
    return array


def as_array(buffer: Buffer, dtype: Any, copy: bool | None) -> np.ndarray[Any, Any]:
    if buffer.is_host_accessible:
        return np.array(export(buffer, None), dtype, copy=copy)
    if not copy:
        raise TypeError(
            "NumPy cannot use device memory in place. "
            "Ask for a copy, with numpy.array(buffer) or buffer.copy_to(array)"
        )
    # As bytes, which DLPack can always express.
    raw = buffer.view("uint8", (*buffer.shape, buffer.dtype.itemsize), strides=(*buffer.strides, 1))
    host = _native.wrap(raw.__dlpack__(max_version=(1, 0), dl_device=(1, 0)))
    typed = host.view(buffer.dtype, buffer.shape, strides=host.strides[:-1])
    return np.array(export(typed, None), dtype, copy=None if typed.is_c_contiguous else True)
