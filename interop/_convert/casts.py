"""Changes a dtype. A Buffer cannot, so some array library does it."""

from collections.abc import Iterator
from typing import Any

from interop._convert import libraries
from interop._convert.libraries import Library
from interop._native import Buffer
from interop._registry import lookup
from interop._registry.conversions import HOST, place_of_buffer

_ON_GPUS = ("cupy", "torch", "jax")


def _can_cast(library: Library, place: int, dtypes: tuple[Any, Any]) -> bool:
    rules = library.rules
    is_there = rules.has_host() if place == HOST else rules.has_gpu()
    return bool(rules.cast) and is_there and all(map(rules.has_dtype, dtypes))


def _caster(
    preferred: list[Library], place: int, dtypes: tuple[Any, Any], may_import: bool = False
) -> Library | None:
    """The first library that can cast between these dtypes there."""

    def candidates() -> Iterator[Library]:
        yield from preferred
        names = ["numpy"] if place == HOST else list(filter(lookup.is_in_use, _ON_GPUS))
        if may_import:
            names += filter(lookup.is_installed, _ON_GPUS)
        yield from map(libraries.named, names)

    return next((each for each in candidates() if _can_cast(each, place, dtypes)), None)


def comes_first(preferred: list[Library], dtypes: tuple[Any, Any], here: int, there: int) -> bool:
    """Before the move, if that moves fewer bytes, or if no library could do it afterwards."""
    is_narrowing = dtypes[1].itemsize < dtypes[0].itemsize
    if here == there or (is_narrowing and _caster(preferred, here, dtypes)):
        return True
    return there != HOST and here == HOST and not _caster(preferred, there, dtypes)


def cast(preferred: list[Library], buffer: Buffer, dtype: Any) -> tuple[Any, Library]:
    """A new array in the same place, and whose it is."""
    library = _caster(preferred, place_of_buffer(buffer), (buffer.dtype, dtype), may_import=True)
    if not library or not library.rules.cast:
        raise BufferError(
            f"no library here casts {buffer.dtype} to {dtype} on the GPU. Install CuPy, or torch "
            "for CUDA, or convert it to the host first"
        )
    take = library.rules.take_to_cast
    array = take(buffer) if take else library.export(buffer, None, None)
    return library.rules.cast(array, dtype), library
