"""Wraps objects of no particular library, by whichever protocol they speak."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from interop import _native
from interop._arrays import dlpack, host_arrays
from interop._native import Buffer


def _ask_for_capsule(obj: Any, **stream: Any) -> Any:
    try:
        return obj.__dlpack__(**stream, max_version=(1, 4), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return obj.__dlpack__(**stream)


def from_dlpack(obj: Any, stream: Any, *, readonly: bool = False) -> Buffer:
    """Has the producer order our stream after its own, as the protocol asks."""
    kind, device = obj.__dlpack_device__() if hasattr(obj, "__dlpack_device__") else (None, 0)
    if kind not in dlpack.ON_GPU:
        return _native.import_capsule(_ask_for_capsule(obj), None, stream, readonly)
    # Managed memory reports device 0 wherever it is used.
    ours = _native.resolve_stream(stream, device if kind == dlpack.DEVICE else None)
    return _native.import_capsule(_ask_for_capsule(obj, stream=ours.handle), ours, None, readonly)


def from_unordered_dlpack(obj: Any, stream: Any) -> Buffer:
    """Wraps the array of a producer that ignores the stream it is given."""
    return _native.import_capsule(_ask_for_capsule(obj), None, stream)


def _cai_dtype(interface: Mapping[str, Any]) -> np.dtype[Any]:
    typestr, descr = interface["typestr"], interface.get("descr")
    try:
        if not isinstance(typestr, str):
            raise TypeError("it is not a string")
        dtype = np.dtype(typestr)
        if dtype.kind != "V" or not descr or list(descr) == [("", typestr)]:
            return dtype
        fields = np.lib.format.descr_to_dtype([tuple(field) for field in descr])
        if fields.itemsize != dtype.itemsize:
            raise ValueError(f"descr has {fields.itemsize} bytes")
        return fields
    except (TypeError, ValueError, SyntaxError) as error:
        raise ValueError(
            f"__cuda_array_interface__ has a bad typestr, {typestr!r}: {error}"
        ) from None


def from_cai(obj: Any, interface: Any, stream: Any) -> Buffer:
    if not isinstance(interface, Mapping):
        raise TypeError(f"__cuda_array_interface__ must be a dict, not {type(interface).__name__}")
    for key in ("version", "shape", "typestr", "data"):
        if key not in interface:
            raise ValueError(f"__cuda_array_interface__ is missing the key {key!r}")
    if interface["version"] not in (0, 1, 2, 3):
        raise BufferError(
            f"__cuda_array_interface__ version {interface['version']!r} is unknown; "
            "interop reads versions 0 to 3"
        )
    if interface.get("mask") is not None:
        raise BufferError("__cuda_array_interface__ has a mask, which a Buffer cannot carry")
    data = interface["data"]
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise ValueError(
            f"__cuda_array_interface__['data'] must be (pointer, read-only), not {data!r}"
        )
    # No stream should mean that the data is ready, but Numba and RMM say it of data that is not.
    return _native.import_pointer(
        0 if data[0] is None else data[0],
        interface["shape"],
        interface.get("strides"),
        _cai_dtype(interface),
        readonly=bool(data[1]),
        owner=obj,
        on_host=False,
        producer=interface.get("stream"),
        stream=stream,
    )


def from_ndarray(array: np.ndarray[Any, Any], stream: Any) -> Buffer:
    host_arrays.refuse_mask(array)
    return _native.import_pointer(
        array.ctypes.data,
        array.shape,
        array.strides,
        array.dtype,
        readonly=not array.flags.writeable,
        owner=array,
        on_host=True,
        producer=None,
        stream=stream,
    )


def from_any(obj: Any, stream: Any) -> Buffer:
    if hasattr(obj, "__dlpack__"):
        try:
            return from_dlpack(obj, stream)
        except BufferError:
            if not hasattr(obj, "__cuda_array_interface__"):
                raise
    if (interface := getattr(obj, "__cuda_array_interface__", None)) is not None:
        return from_cai(obj, interface, stream)
    return from_ndarray(host_arrays.view_of(obj), stream)


def read_ndarray(array: np.ndarray[Any, Any]) -> Buffer:
    host_arrays.refuse_mask(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return from_ndarray(array, None)


def read_any(obj: Any) -> Buffer:
    if hasattr(obj, "__dlpack__") or hasattr(obj, "__cuda_array_interface__"):
        return from_any(obj, None)
    return read_ndarray(host_arrays.values_of(obj))
