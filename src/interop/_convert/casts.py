"""Which dtype an array gets, and who casts it. A Buffer cannot, so some array library does."""

import functools
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from interop import _native
from interop._arrays import dtypes
from interop._convert import libraries
from interop._convert.hooks import HOST
from interop._convert.libraries import Endpoint
from interop._convert.targets import Target
from interop._native import Buffer
from interop._registry import lookup
from interop._registry.libraries import WITH_OPERATIONS


@functools.cache
def _kind(dtype: Any) -> str:
    """Gives NumPy's letter, for ml-dtypes' types too, with "i" for every integer."""
    if dtypes.is_extension(dtype):
        return "i" if "int" in dtype.name else "c" if "complex" in dtype.name else "f"
    return "i" if dtype.kind == "u" else dtype.kind


def _asked_in_container(own: Any, dtype: Any) -> Any:
    kind = _kind(dtype)
    if kind not in "fic":
        raise ValueError(
            f"dtype={dtype} does not say which arrays of a container it is for. Pass a mapping, "
            f"such as {{'uint8': '{dtype}'}}"
        )
    is_pixel = own in (np.uint8, np.int8)
    is_meant = _kind(own) == kind or (kind != "i" and (is_pixel or _kind(own) == "f"))
    return dtype if is_meant else own


def dtype_for(own: Any, target: Target, is_nested: bool) -> tuple[Any, bool]:
    """Gives the result's dtype, and whether the values have to be shown to fit it."""
    asked, must_fit = target.dtype, False
    if asked is None:
        asked = own
    elif type(asked) is dict:
        asked = asked.get(own, own)
    elif is_nested:
        asked, must_fit = _asked_in_container(own, asked), True
    narrowed = target.library.hooks.narrowed
    dtype = narrowed(asked) if narrowed else asked
    if dtype == own:
        return own, False
    must_fit = (must_fit or dtype != asked) and _kind(dtype) == "i" and _kind(own) in "if"
    return dtype, must_fit and not np.can_cast(own, dtype)


def require_fit(array: Any, library: Endpoint, dtype: Any, target: Target) -> None:
    """Raises unless the values fit the dtype. On a GPU, the host waits for the values."""
    if 0 in array.shape:
        return
    limits = ml_dtypes.iinfo(dtype)
    for value in library.hooks.extremes(array):
        if value < limits.min or value > limits.max:
            remedy = "Choose another dtype"
            if target.library.hooks.narrowed and dtype.itemsize == 4:
                remedy += ", or call jax.config.update('jax_enable_x64', True) first"
            raise ValueError(f"its value {value} does not fit in {dtype}. {remedy}")


def _can_cast(library: Endpoint, place: int, dtypes: tuple[Any, Any]) -> bool:
    """Whether the library can make this cast there.

    On the host, a library that computes later would read the source too late.
    """
    hooks = library.hooks
    is_there = (hooks.has_host() and not hooks.placer) if place == HOST else hooks.has_gpu()
    return bool(hooks.cast) and is_there and all(map(hooks.has_dtype, dtypes))


def caster(
    preferred: list[Endpoint], place: int, dtypes: tuple[Any, Any], may_import: bool = False
) -> Endpoint | None:
    """The first library that can cast between these dtypes there."""

    def candidates() -> Iterator[Endpoint]:
        yield from preferred
        names = ["numpy"] if place == HOST else list(filter(lookup.is_in_use, WITH_OPERATIONS))
        if may_import:
            names += filter(lookup.is_installed, WITH_OPERATIONS)
        yield from map(libraries.named, names)

    return next((each for each in candidates() if _can_cast(each, place, dtypes)), None)


def comes_first(
    preferred: list[Endpoint], dtypes: tuple[Any, Any], must_fit: bool, here: int, there: int
) -> bool:
    """Whether to cast before the move: if that moves fewer bytes or spares a wait for the GPU, or
    if no library could do it afterwards.
    """
    if here == there or (must_fit and HOST in (here, there)):
        return here in (there, HOST)
    if dtypes[1].itemsize < dtypes[0].itemsize and caster(preferred, here, dtypes):
        return True
    return here == HOST and not caster(preferred, there, dtypes)


def required_caster(preferred: list[Endpoint], place: int, dtypes: tuple[Any, Any]) -> Endpoint:
    if library := caster(preferred, place, dtypes, may_import=True):
        return library
    raise BufferError(
        f"no library here casts {dtypes[0]} to {dtypes[1]} on the GPU. Install CuPy, or torch "
        "for CUDA, or convert it to the host first"
    )


def readable(buffer: Buffer, library: Endpoint, place: int | None) -> Any:
    """The library's array, to be read once. It is a copy only if it has to be."""
    take = library.hooks.placer and library.hooks.placer.take
    try:
        reader = buffer.view(readonly=True) if library.adapter else buffer
        return take(reader, place) if take else library.share(reader)
    except BufferError:
        return take(buffer.copy(), place) if take else library.share(buffer.copy())


def finish_reading(source: Buffer, result: Any, library: Endpoint) -> None:
    """The source's own library knows nothing of the work that makes `result` from it."""
    if (reader := source.deallocation_stream) is None:
        return
    if library.hooks.placer:
        library.hooks.placer.order_after(result, reader.handle)
    elif library.adapter and library.adapter.current_stream:
        reader = library.adapter.current_stream(reader.device_id)
    else:
        reader = _native.wrap(result).deallocation_stream
    _native.finish_reading(source, reader)
