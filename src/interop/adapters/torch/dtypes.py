"""torch's names for NumPy's dtypes."""

import functools
from typing import Any

import torch

from interop._arrays.dtypes import name_of

# torch's int4 and its like are placeholders that it cannot import.
_PLACEHOLDERS = ("int1", "int2", "int4", "uint1", "uint2", "uint4")


@functools.cache
def has(dtype: Any) -> bool:
    name = name_of(dtype)
    return name not in _PLACEHOLDERS and isinstance(getattr(torch, name, None), torch.dtype)


@functools.cache
def own_dtype(dtype: Any) -> Any:
    if not has(dtype):
        raise BufferError(f"torch has no dtype {dtype}. Pass it buffer.view('uint8') instead")
    return getattr(torch, name_of(dtype))
