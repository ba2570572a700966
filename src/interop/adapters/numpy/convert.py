"""What convert() needs of NumPy."""

from typing import Any

import numpy as np

from interop._convert.hooks import HOST, ConvertHooks, Form
from interop.adapters import scipy


def _allocate(form: Form, _place: int, _stream: Any) -> tuple[Any, Any]:
    shape, dtype, strides, _ = form
    array = np.ndarray(shape, dtype, strides=strides)
    return array, array


def _leaving(array: Any, _may_detach: bool) -> tuple[Any, bool]:
    if array.dtype.hasobject:
        raise TypeError("it holds Python objects, which only NumPy can")
    if array.dtype.isnative:
        return array, False
    return array.astype(array.dtype.newbyteorder("=")), True


HOOKS = ConvertHooks(
    has_gpu=lambda: False,
    place_of=lambda _: HOST,
    leaving=_leaving,
    heeds_readonly=True,
    allocate=_allocate,
    cast=lambda array, dtype: array.astype(dtype),
    sparse=lambda: scipy.rules("scipy.sparse"),
)
