"""Host objects that NumPy understands, whether or not they show their own memory."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from interop._native import Buffer

Array = np.ndarray[Any, Any]


class NoMemoryError(BufferError, TypeError):
    """The object has values, but no memory that could be shared."""


def refuse_mask(array: Array) -> None:
    if (masked := sys.modules.get("numpy.ma.core")) and isinstance(array, masked.MaskedArray):
        raise BufferError("a masked array has a mask, which a Buffer cannot carry. Wrap its .data")


def _from_interface(obj: Any, interface: Any) -> Array:
    if not isinstance(interface, Mapping):
        raise TypeError(f"__array_interface__ must be a dict, not {type(interface).__name__}")
    if interface.get("mask") is not None:
        raise BufferError("__array_interface__ has a mask, which a Buffer cannot carry")
    holder = SimpleNamespace(__array_interface__=dict(interface), owner=obj)
    array = np.asarray(holder)
    if isinstance(array.base, SimpleNamespace):
        return array
    # NumPy keeps only the interface's `data`, whose memory may last no longer than `obj`.
    holder = SimpleNamespace(__array_interface__=array.__array_interface__, owners=(obj, array))
    return np.asarray(holder).view(array.dtype)


def _from_method(obj: Any, in_place: bool) -> Array:
    try:
        array = obj.__array__(copy=False) if in_place else obj.__array__()
    except TypeError:
        if not in_place:
            raise
        return _from_method(obj, False)  # written before NumPy 2
    if not isinstance(array, np.ndarray):
        raise TypeError(f"__array__() must return an array, not {type(array).__name__}")
    return array


def _from_buffer_protocol(obj: Any) -> Array | None:
    try:
        return np.asarray(memoryview(obj))
    except TypeError:
        # The type first, since reading Pillow's interface copies the image.
        interface = (hasattr(holder, "__array_interface__") for holder in (type(obj), obj))
        if hasattr(obj, "__array__") or any(interface):
            return None
        raise TypeError(
            f"cannot wrap this {type(obj).__name__}: it has neither __dlpack__, "
            "__cuda_array_interface__, the buffer protocol, __array_interface__ nor __array__. "
            "Make an array of it first, as with numpy.asarray() or cupy.asarray()"
        ) from None


def values_of(obj: Any) -> Array:
    """Gives the object's values, in its own memory or in a copy."""
    if (array := _from_buffer_protocol(obj)) is not None:
        return array
    if (interface := getattr(obj, "__array_interface__", None)) is not None:
        return _from_interface(obj, interface)
    return _from_method(obj, False)


def view_of(obj: Any) -> Array:
    """Views the object's own memory.

    An object that gives out copies has a new address each time it is asked.
    """
    if (array := _from_buffer_protocol(obj)) is not None:
        return array
    refusal = (
        f"cannot wrap this {type(obj).__name__}: it gives out only copies of its values. "
        "Pass it to copy_from(), or wrap numpy.asarray() of it"
    )
    if (interface := getattr(obj, "__array_interface__", None)) is not None:
        first, second = _from_interface(obj, interface), values_of(obj)
    else:
        try:
            first, second = _from_method(obj, True), _from_method(obj, True)
        except (ValueError, RuntimeError) as error:
            raise NoMemoryError(refusal) from error
    if first.size and first.ctypes.data != second.ctypes.data:
        raise NoMemoryError(refusal)
    return first


def copy_to_swapped(buffer: Buffer, target: Any, stream: Any) -> bool:
    """Makes the copy if `target` is an array in the other byte order."""
    if not isinstance(target, np.ndarray) or target.dtype.isnative:
        return False
    refuse_mask(target)
    native = np.empty_like(target, target.dtype.newbyteorder("="), subok=False)
    buffer.copy_to(native, stream=stream)
    np.copyto(target, native)
    return True
