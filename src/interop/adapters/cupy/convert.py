"""What convert() needs of CuPy."""

from typing import Any

import cupy

from interop._convert.hooks import ConvertHooks, Form
from interop.adapters import scipy
from interop.adapters.cupy import has_dtype


def _cast(array: Any, dtype: Any) -> Any:
    with array.device:
        return array.astype(dtype)


def _allocate(form: Form, place: int, stream: Any) -> tuple[Any, int]:
    if place != cupy.cuda.runtime.getDevice():
        with cupy.cuda.Device(place):
            return _allocate(form, place, stream)
    shape, dtype, strides, size = form
    if strides is None:
        array = cupy.ndarray(shape, dtype)
    else:
        array = cupy.ndarray(shape, dtype, cupy.cuda.alloc(size), strides)
    return array, array.data.ptr


HOOKS = ConvertHooks(
    has_host=lambda: False,
    has_dtype=has_dtype,
    place_of=lambda array: array.data.device_id,
    allocate=_allocate,
    cast=_cast,
    sparse=lambda: scipy.rules("cupyx.scipy.sparse"),
)
