"""What convert() needs of CuPy."""

from typing import Any

from interop._arrays import dtypes
from interop._registry.conversions import Conversions
from interop.adapters import scipy


def has_dtype(dtype: Any) -> bool:
    plain = dtype.kind in "biufcmM" and not dtypes.is_extension(dtype) and dtype.char not in "gG"
    return bool(plain or dtype.name == "bfloat16" or dtype.names)


def _cast(array: Any, dtype: Any) -> Any:
    with array.device:
        return array.astype(dtype)


CONVERSIONS = Conversions(
    has_host=lambda: False,
    has_dtype=has_dtype,
    place_of=lambda array: array.data.device_id,
    cast=_cast,
    sparse=lambda: scipy.rules("cupyx.scipy.sparse"),
)
