"""Element types: NumPy's dtypes, and what DLPack and the CUDA Array Interface call them."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# In the order of their DLPack codes, from 7.
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
# NumPy has no packed types, so a pair of FP4 values is a record of one byte.
_FLOAT4_PAIR = np.dtype([("float4_e2m1fn_x2", "u1")])


def _named(name: str) -> np.dtype[Any]:
    if name == "float4_e2m1fn_x2":
        return _FLOAT4_PAIR
    try:
        return np.dtype(name)
    except TypeError:
        import ml_dtypes  # only now, since it can take over a second

        extension = getattr(ml_dtypes, name, None)
        if isinstance(extension, type) and issubclass(extension, np.generic):
            return np.dtype(extension)
        raise


def name_of(dtype: np.dtype[Any]) -> str:
    """The name that ml-dtypes and torch use too."""
    return "float4_e2m1fn_x2" if dtype == _FLOAT4_PAIR else dtype.name


# (code, bits, lanes). Types narrower than a byte are padded to one.
_DLPACK = {
    **{f"int{bits}": (0, bits, 1) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "bfloat16": (4, 16, 1),
    **{f"complex{bits}": (5, bits, 1) for bits in (32, 64, 128)},
    "bool": (6, 8, 1),
    **{f"float8_{form}": (code, 8, 1) for code, form in enumerate(_FLOAT8, 7)},
    "float6_e2m3fn": (15, 6, 1),
    "float6_e3m2fn": (16, 6, 1),
    "float4_e2m1fn": (17, 4, 1),
    "float4_e2m1fn_x2": (17, 4, 2),
    "bcomplex32": (18, 32, 1),
}
_FROM_DLPACK = {triple: name for name, triple in _DLPACK.items()}


class Facts(NamedTuple):
    dtype: np.dtype[Any]
    itemsize: int
    alignment: int
    code: int
    bits: int
    lanes: int
    padded: bool
    is_plain_name: bool
    """The spec cannot change, and holds nothing of the program's, so it may be remembered."""


def _parse(spec: Any) -> np.dtype[Any]:
    if spec is None:
        raise TypeError("dtype: expected a data type such as 'float32', not None")
    if "torch" in sys.modules and type(spec).__module__ == "torch":
        spec = str(spec).removeprefix("torch.")
    try:
        return _named(spec) if isinstance(spec, str) else np.dtype(spec)
    except (TypeError, ValueError, SyntaxError):
        hint = (
            "A shape goes in shape=" if isinstance(spec, int | tuple) else "Name one like 'float32'"
        )
        raise TypeError(
            f"dtype: {spec!r} is not a data type that NumPy or ml-dtypes has. {hint}"
        ) from None


def _record(dtype: Any, convert: Callable[[Any], Any]) -> dict[str, Any]:
    """What numpy.dtype() takes for this record, with each field's type converted."""
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [convert(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
        "aligned": dtype.isalignedstruct,
    }


def copy_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """An equal dtype that shares nothing that can change with this one, and has no metadata."""
    if dtype.subdtype:
        return np.dtype((copy_dtype(dtype.base), dtype.shape))
    if dtype.names is None:
        if not dtype.metadata:
            return dtype
        return np.dtype(dtype.type if is_extension(dtype) else dtype.str)
    record: Any = _record(dtype, copy_dtype)
    return np.dtype(record)


def _is_plain_name(spec: Any) -> bool:
    if isinstance(spec, type):
        return spec.__module__ in ("builtins", "numpy", "ml_dtypes")
    return type(spec) is str or type(spec).__module__ == "torch"


def describe_dtype(spec: Any) -> Facts:
    dtype = copy_dtype(_parse(spec))
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot be shared")
    if not dtype.isnative:
        raise ValueError(f"dtype {dtype} has a foreign byte order; only the native one is shared")
    if not dtype.itemsize or dtype.subdtype:
        raise ValueError(f"dtype {dtype} does not describe one element of a fixed size")
    code, bits, lanes = _DLPACK.get(name_of(dtype), (0, 0, 0))
    # CUDA aligns a complex number to its whole size, where NumPy aligns it to one part.
    alignment = dtype.itemsize if lanes else dtype.alignment
    padded = 0 < bits * lanes < 8
    return Facts(dtype, dtype.itemsize, alignment, code, bits, lanes, padded, _is_plain_name(spec))


def dtype_from_dlpack(code: int, bits: int, lanes: int, padded: bool) -> np.dtype[Any]:
    name = _FROM_DLPACK.get((code, bits, lanes))
    if name is None or padded != (bits * lanes < 8):
        packing = ", packed" if bits < 8 and not padded else ""
        raise BufferError(
            f"no NumPy dtype matches the DLPack type (code {code}, {bits} bits, {lanes} lanes"
            f"{packing}). View the array as bytes before wrapping it"
        )
    return _named(name)


def is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether this is one of ml-dtypes' types, which NumPy's type strings cannot name."""
    return dtype.type.__module__.startswith("ml_dtypes")


def cai_type(dtype: np.dtype[Any]) -> dict[str, Any]:
    if is_extension(dtype):
        raise BufferError(
            f"the CUDA Array Interface cannot express {dtype}. Use DLPack, to_cupy() or to_torch()"
        )
    return {"typestr": dtype.str, "descr": dtype.descr}


def element_bytes(value: Any, dtype: np.dtype[Any]) -> bytes:
    problem = f"cannot fill a buffer of {dtype} with {value!r}"
    if value is None or (isinstance(value, str | bytes) and dtype.kind not in "SUMmV"):
        raise TypeError(problem)
    try:
        element = np.array(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise type(error)(f"{problem}: {error}") from None
    if element.ndim:
        raise ValueError(f"{problem}: it is not a single value")
    if dtype.kind in "iu" and element.item() != value:
        raise ValueError(f"{problem}: the type cannot hold it")
    return element.tobytes()


def encode(dtype: np.dtype[Any]) -> Any:
    """The dtype as data that JSON can hold, in the form that pickling.restore() defines."""
    if dtype.subdtype:
        return {"base": encode(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is None:
        return dtype.name if is_extension(dtype) else dtype.str
    return _record(dtype, encode)


def decode(stored: Any) -> np.dtype[Any]:
    if isinstance(stored, str):
        return _parse(stored)
    if "base" in stored:
        return np.dtype((decode(stored["base"]), tuple(stored["shape"])))
    record: Any = {**stored, "formats": [decode(field) for field in stored["formats"]]}
    return np.dtype(record)
