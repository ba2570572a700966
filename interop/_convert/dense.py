"""Converts one array."""

from typing import Any, NoReturn

import numpy as np

from interop import _native
from interop._arrays import host_arrays
from interop._convert import casts, libraries
from interop._convert.libraries import Library
from interop._convert.wish import Wish
from interop._native import Buffer
from interop._registry.conversions import HOST, place_of_buffer
from interop.resources.default import default_resource


def refuse_copy(why: str) -> NoReturn:
    raise BufferError(f"{why} takes a copy, and copy=False. Pass copy=None")


def dtype_for(wish: Wish, dtype: Any) -> Any:
    """That of the result."""
    library = wish.library
    result = library.rules.narrowed(dtype if wish.dtype is None else wish.dtype)
    if not library.rules.has_dtype(result):
        raise BufferError(f"{library.name} has no dtype {result}. Pass dtype=, or leave it out")
    return result


def _staying(array: Any, wish: Wish) -> Any:
    """An array of the library itself. None if it has to go through a Buffer."""
    rules = wish.library.rules
    if rules.convert_own:
        result = rules.convert_own(array, wish.place, wish.dtype, wish.copy, wish.stream)
        if result is not None:
            return result
    if wish.place is not None or wish.stream is not None:
        here = rules.place_of(array)
        if wish.place not in (None, here) or (wish.stream is not None and here not in (None, HOST)):
            return None
    if wish.dtype is None and not wish.copy:
        return array
    if not rules.cast or wish.library.namespace is not None:
        return None
    own = array.dtype if isinstance(array.dtype, np.dtype) else _native.as_dtype(array.dtype)
    dtype = own if wish.dtype is None else rules.narrowed(wish.dtype)
    if dtype != own and wish.copy is False:
        refuse_copy(f"a cast from {own} to {dtype}")
    return rules.cast(array, dtype) if wish.copy or dtype != own else array


def _moved(buffer: Buffer, there: int, wish: Wish, must_finish: bool) -> Buffer:
    if there == HOST:
        return _native.wrap(np.array(buffer))
    moved = buffer.copy(order="K", stream=wish.stream_on(there), mr=default_resource(there))
    if must_finish:
        moved.sync()
    return moved


def _as_host_memory(buffer: Buffer, wish: Wish) -> Buffer:
    """Libraries that have both kinds would take pinned or managed memory for a GPU's."""
    is_shared = buffer.is_host_accessible and buffer.is_device_accessible
    if not is_shared or wish.library.name == "interop":
        return buffer
    return _native.wrap(buffer.to_numpy(stream=wish.stream))


def _require_sharing(is_copy: bool, dtypes: tuple[Any, Any], must_move: bool) -> None:
    if is_copy:
        refuse_copy("getting it out of its own library")
    if dtypes[0] != dtypes[1]:
        refuse_copy(f"a cast from {dtypes[0]} to {dtypes[1]}")
    if must_move:
        refuse_copy("a move to another device")


def _passing(array: Any, source: Library | None, wish: Wish) -> Any:
    """Through a Buffer, with a move and a cast in either order."""
    ready, is_copy = source.rules.leaving(array) if source else (array, False)
    buffer, target = _native.wrap(ready), wish.library
    dtypes = own_dtype, dtype = buffer.dtype, dtype_for(wish, buffer.dtype)
    here = place_of_buffer(buffer)
    there, is_pinned = wish.destination(here), here == HOST and buffer.is_device_accessible
    if there == HOST and buffer.is_host_accessible:
        buffer, here = _as_host_memory(buffer, wish), HOST
    elif is_pinned and wish.copy is False and wish.place is None:
        there = here  # a GPU can read it where it is
    must_move, must_cast = here != there, dtype != own_dtype
    if wish.copy is False:
        _require_sharing(is_copy, dtypes, must_move)
    is_copy = is_copy or must_move or must_cast

    # JAX itself has NumPy narrow what comes from the host.
    preferred = [target] * (wish.dtype is not None or here != HOST) + ([source] if source else [])
    if must_move and not (must_cast and casts.comes_first(preferred, dtypes, here, there)):
        # The program may refill a pinned array at once. A Buffer's user knows better.
        buffer = _moved(buffer, there, wish, is_pinned and type(array) is not Buffer)
        must_move = False
    if must_cast:
        result, owner = casts.cast(preferred, buffer, dtype)
        if owner.name == target.name and not must_move and wish.stream is None:
            return result
        buffer = _native.wrap(result)
    if must_move:
        buffer = _moved(buffer, there, wish, False)
    stream = wish.stream if buffer.is_device_accessible else None
    return target.export(buffer, stream, None if is_copy else wish.copy)


def _anywhere(array: Any, source: Library | None, wish: Wish) -> Any:
    """A library that we do not know may have no arrays on a GPU."""
    try:
        return _passing(array, source, wish)
    except (BufferError, RuntimeError, TypeError, ValueError):
        if wish.library.namespace is None or wish.place is not None or wish.copy is False:
            raise
    return _passing(array, source, wish._replace(place=HOST))


def with_library(array: Any, wish: Wish) -> tuple[Any, Library | None]:
    """What only NumPy can read becomes NumPy's, and only NumPy can cast Python's objects."""
    if not (source := libraries.of_array(array)) and libraries.is_array_like(array):
        read = host_arrays.view_of if wish.copy is False else host_arrays.values_of
        array, source = read(array), libraries.named("numpy")
    if wish.dtype is not None and isinstance(array, np.ndarray) and array.dtype == object:
        if wish.copy is False:
            refuse_copy(f"a cast from object to {wish.dtype}")
        array = array.astype(wish.dtype)
    return array, source


def convert(array: Any, wish: Wish) -> Any:
    array, source = with_library(array, wish)
    result = _staying(array, wish) if source and source.name == wish.library.name else None
    if result is None:
        result = _anywhere(array, source, wish)
    if wish.own_device is None or result.device == wish.own_device:
        return result
    if wish.copy is False:
        refuse_copy("a move to another device")
    return result.to_device(wish.own_device)
