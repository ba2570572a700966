"""What convert() needs of Numba."""

from typing import Any

from interop import _native
from interop._convert.hooks import ConvertHooks, Form
from interop.adapters.numba import convert_stream, element_type, flavours, gpu_of, memory, private


def _has_dtype(dtype: Any) -> bool:
    try:
        return bool(element_type(flavours.of(None), dtype))
    except BufferError:
        return False


def _allocate(form: Form, place: int, stream: Any) -> tuple[Any, int]:
    flavour = flavours.of(stream)
    if stream is not None and not isinstance(stream, private.of(flavour).driver.get().Stream):
        stream = convert_stream(_native.resolve_stream(stream, place), flavour)
    with gpu_of(flavour, place):
        array = private.of(flavour).device_array.get()(*form[:3], stream=stream or 0)
    return array, memory.address(array)


HOOKS = ConvertHooks(has_host=lambda: False, has_dtype=_has_dtype, allocate=_allocate)
