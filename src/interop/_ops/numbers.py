"""A number among an op's inputs becomes an array of no axes, which no compiler looks into."""

from typing import Any

from interop import _native
from interop._ops.hooks import OpHooks

# torch's compiler stands in for a number that changes with one of these.
_SYMBOLIC = {"SymBool": bool, "SymInt": int, "SymFloat": float}
_DTYPES: dict[type, tuple[str, str]] = {
    bool: ("bool", "bool"),
    int: ("int32", "int64"),
    float: ("float32", "float64"),
    complex: ("complex64", "complex128"),
}


def is_number(value: Any) -> bool:
    import numpy as np

    return isinstance(value, (*_DTYPES, np.number, np.bool_)) or type(value).__name__ in _SYMBOLIC


def as_array(library: OpHooks, first: Any, value: Any) -> Any:
    """Makes a number an array of the library and device of `first`.

    It has 64 bits if that has, and otherwise 32.
    """
    import numpy as np

    if isinstance(value, np.generic):
        dtype, value = value.dtype, value.item()
    else:
        kinds = (kind for kind in _DTYPES if isinstance(value, kind))
        kind = _SYMBOLIC.get(type(value).__name__) or next(kinds)
        like = _native.as_dtype((first if hasattr(first, "dtype") else _native.wrap(first)).dtype)
        dtype = np.dtype(_DTYPES[kind][like.itemsize >= (16 if like.kind == "c" else 8)])
        if isinstance(value, int):
            dtype.type(value)  # raises if it does not fit
    if library.number_like:
        return library.number_like(first, value, dtype)
    made = library.empty_like(first, (), dtype)
    _native.wrap(made).fill(value)
    return made
