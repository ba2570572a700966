"""Converts one dense array. The result may wait for `copies`, or be a Later."""

from typing import Any, NoReturn

import numpy as np

from interop import _native
from interop._arrays import dlpack, host_arrays
from interop._convert import casts, libraries
from interop._convert.copies import Copies, Later
from interop._convert.hooks import HOST
from interop._convert.libraries import KNOWN, NOT_NUMBERS, Endpoint
from interop._convert.targets import Target
from interop._native import Buffer, facts, wrap

# Below this, JAX's own upload is quicker than ours and its copy together.
_WORTH_STAGING = 1 << 20


def refuse_copy(why: str) -> NoReturn:
    raise BufferError(f"{why} takes a copy, and copy=False. Pass copy=None")


def _is_on_host(array: Any) -> bool:
    try:
        return (
            not hasattr(array, "__cuda_array_interface__")
            and array.__dlpack_device__()[0] == dlpack.HOST
        )
    except Exception:  # Arrow says nothing of what DLPack cannot express
        return True


def with_library(array: Any, target: Target) -> tuple[Any, Endpoint | None]:
    """Finds an array's library.

    What NumPy can read, and no library claims, becomes NumPy's. It also knows, as a legacy capsule
    does not, whether the memory is read-only.
    """
    if source := libraries.of_array(array):
        return array, source
    if libraries.is_array_like(array):
        inner = getattr(array, "data", None)  # as in xarray, which may be over CuPy
        if libraries.with_adapter(type(inner)) and inner.shape == getattr(array, "shape", None):  # type: ignore[union-attr]
            return with_library(inner, target)
    elif not hasattr(array, "__array__") or not _is_on_host(array):
        return array, None
    read = host_arrays.view_of if target.copy is False else host_arrays.values_of
    return read(array), libraries.named("numpy")


def _staying(array: Any, target: Target, is_nested: bool) -> Any:
    """An array of the library itself. None if it has to go through a Buffer."""
    library, dtype, place = target.library, None, target.named_place()
    hooks = library.hooks
    if target.dtype is not None:
        if library.namespace is not None or not hooks.cast:
            return None
        own = array.dtype if isinstance(array.dtype, np.dtype) else _native.as_dtype(array.dtype)
        dtype, must_fit = casts.dtype_for(own, target, is_nested)
        if must_fit:
            casts.require_fit(array, library, dtype, target)
        dtype = None if dtype == own else dtype
    if hooks.convert_own:
        result = hooks.convert_own(array, place, dtype, target.copy, target.stream)
        if result is not None:
            return result
    if place is not None or target.stream is not None:
        here = hooks.place_of(array)
        if place not in (None, here) or (target.stream is not None and here not in (None, HOST)):
            return None
    if dtype is None and not target.copy:
        return array
    if not hooks.cast or library.namespace is not None:
        return None
    if dtype is None:
        dtype = array.dtype if isinstance(array.dtype, np.dtype) else _native.as_dtype(array.dtype)
    elif target.copy is False:
        refuse_copy(f"a cast to {dtype}")
    return hooks.cast(array, dtype)


def _share(buffer: Buffer, target: Target) -> Any:
    stream = None if target.stream is None or not buffer.is_device_accessible else target.stream
    if placer := target.library.hooks.placer:
        if stream is not None:
            buffer.record_stream(stream)
        return placer.take(buffer, target.place)
    return target.library.share(buffer, stream=stream)


def _placed_from_host(values: Buffer, target: Target, there: int) -> Any:
    placer: Any = target.library.hooks.placer
    is_free = target.place is None and there == placer.default_place()
    return placer.put(values.to_numpy(), None if is_free else there)


def _placed_from_gpu(buffer: Buffer, target: Target) -> Any:
    placer: Any = target.library.hooks.placer
    # The library shows its copy only once that is queued, so a batch asks after the last.
    return Later(_after_reading, buffer, placer.copy(_share(buffer, target)), target)


def _after_reading(buffer: Buffer, result: Any, target: Target) -> Any:
    casts.finish_reading(buffer, result, target.library)
    return result


def _placed(buffer: Buffer, here: int, there: int, target: Target, copies: Copies) -> Any:
    """A copy for a library that fills its own arrays, and may read its source at any later time."""
    if there == HOST or (here == HOST and buffer.nbytes < _WORTH_STAGING):
        return Later(_placed_from_host, copies.into_buffer(buffer, HOST, False), target, there)
    adapter: Any = target.library.adapter
    is_plain = here == there and not facts(buffer)[1] and buffer.is_c_contiguous
    if is_plain and adapter.can_share(buffer):
        return _placed_from_gpu(buffer, target)
    return Later(_placed_from_gpu, copies.into_buffer(buffer, there, False), target)


def _copied(buffer: Buffer, here: int, there: int, target: Target, copies: Copies) -> Any:
    library = target.library
    if library.hooks.allocate:
        return copies.into_array(buffer, library, there)
    if library.hooks.placer:
        return _placed(buffer, here, there, target, copies)
    return Later(_share, copies.into_buffer(buffer, there, library.namespace is None), target)


def _cast_own(array: Any, library: Endpoint, dtype: Any, must_fit: bool, target: Target) -> Any:
    if must_fit:
        casts.require_fit(array, library, dtype, target)
    return library.hooks.cast(array, dtype)  # type: ignore[misc]


def _cast_here(
    buffer: Buffer,
    caster: Endpoint,
    dtype: Any,
    must_fit: bool,
    there: int,
    target: Target,
    copies: Copies,
) -> Any:
    def cast() -> Any:
        result = _cast_own(
            casts.readable(buffer, caster, target.place), caster, dtype, must_fit, target
        )
        casts.finish_reading(buffer, result, caster)
        return result

    here = facts(buffer)[0]
    if caster is target.library and here == there:
        return target.call(cast)
    result = wrap(cast())
    if here == there and not (target.library.hooks.allocate or target.library.hooks.placer):
        return _shared_or_copied(result, here, target, copies)
    return _copied(result, here, there, target, copies)


def _cast(
    buffer: Buffer,
    source: Endpoint | None,
    dtype: Any,
    must_fit: bool,
    places: tuple[int, int],
    target: Target,
    copies: Copies,
) -> Any:
    """Casts an array, with a move before that or after it."""
    (here, there), library, dtypes = places, target.library, (buffer.dtype, dtype)
    preferred = [library, source] if source else [library]
    if casts.comes_first(preferred, dtypes, must_fit, here, there):
        caster = casts.required_caster(preferred, here, dtypes)
        return _cast_here(buffer, caster, dtype, must_fit, there, target, copies)
    caster = casts.required_caster(preferred, there, dtypes)
    if caster is library and library.hooks.allocate:
        moved = copies.into_array(buffer, library, there)
        return Later(target.call, _cast_own, moved, library, dtype, must_fit, target)
    moved = copies.into_buffer(buffer, there)
    return Later(_cast_here, moved, caster, dtype, must_fit, there, target, copies)


def _shared_or_copied(buffer: Buffer, here: int, target: Target, copies: Copies) -> Any:
    try:
        return _share(buffer, target)
    except BufferError:
        if target.copy is False:
            raise
    return _copied(buffer, here, here, target, copies)


def _as_host_memory(buffer: Buffer, stream: Any) -> Buffer:
    """A library that has both kinds of memory would take pinned or managed memory for a GPU's."""
    return _native.as_host_memory(_native.lend_to_host(buffer, stream))


def _require_dtype(library: Endpoint, dtype: Any) -> None:
    if not library.hooks.has_dtype(dtype):
        advice = "Leave it out" if dtype.kind in NOT_NUMBERS else "Pass dtype=, or leave it out"
        raise BufferError(f"{library.name} has no dtype {dtype}. {advice}")
    library.dtypes.add(dtype)


def passing(
    buffer: Buffer, source: Endpoint | None, target: Target, is_nested: bool, copies: Copies
) -> Any:
    """Converts an array of another library, or one that its own cannot convert."""
    library, copy = target.library, target.copy
    hooks = library.hooks
    here, is_on_both, is_readonly, own = facts(buffer)
    dtype, must_fit = own, False
    if target.dtype is not None or hooks.narrowed:
        dtype, must_fit = casts.dtype_for(own, target, is_nested)
    if dtype not in library.dtypes:
        _require_dtype(library, dtype)
    there = target.destination(here)
    if is_on_both and there == HOST:
        if library.name != "interop" or dtype is not own:
            buffer = _as_host_memory(buffer, target.stream)
        here = HOST
    elif is_on_both and copy is False and target.place is None:
        there = here  # a GPU can read it where it is
    if copy is False:
        if dtype is not own or here != there:
            refuse_copy(
                f"a cast from {own} to {dtype}" if here == there else "a move to another device"
            )
    elif dtype is not own:
        return _cast(buffer, source, dtype, must_fit, (here, there), target, copies)
    elif copy or here != there or hooks.placer or (is_readonly and not hooks.heeds_readonly):
        return _copied(buffer, here, there, target, copies)
    return _shared_or_copied(buffer, here, target, copies)


def _anywhere(
    buffer: Buffer, source: Endpoint | None, target: Target, is_nested: bool, copies: Copies
) -> Any:
    """A library that we do not know may have no arrays on a GPU."""
    try:
        return settled(passing(buffer, source, target, is_nested, copies), copies)
    except (BufferError, RuntimeError, TypeError, ValueError):
        if target.place is not None or target.copy is False:
            raise
    return passing(buffer, source, target.but(place=HOST), is_nested, copies)


def settled(result: Any, copies: Copies) -> Any:
    while type(result) is Later:
        copies.run()
        result = result.make(*result.arguments)
    return result


def _on_own_device(result: Any, target: Target, copies: Copies) -> Any:
    result = settled(result, copies)
    if target.copy is False:
        if result.device != target.own_device:
            refuse_copy("a move to another device")
        return result
    return result.to_device(target.own_device)


def _not_numbers(given: Any, array: Any, target: Target, is_nested: bool) -> tuple[Any, bool]:
    """Handles a NumPy array of objects, strings or dates, which only NumPy can cast.

    With True, that is the result.
    """
    dtype = casts.dtype_for(array.dtype, target, is_nested)[0]
    if dtype is not array.dtype:
        if target.copy is False:
            refuse_copy(f"a cast from {array.dtype} to {dtype}")
        return array.astype(dtype), False
    if not is_nested or target.library.hooks.has_dtype(dtype):
        return array, False
    return given.copy() if target.copy and hasattr(given, "copy") else given, True


def convert(given: Any, target: Target, is_nested: bool, copies: Copies) -> Any:
    array, library = given, target.library
    if not (source := KNOWN.get(type(array))):
        array, source = with_library(array, target)
    if source and source.name == "numpy" and array.dtype.kind in NOT_NUMBERS:
        array, is_result = _not_numbers(given, array, target, is_nested)
        if is_result:
            return array
    result = _staying(array, target, is_nested) if source and source.name == library.name else None
    if result is None:
        if source and source.hooks.leaving:
            array, is_copy = source.hooks.leaving(array, target.may_detach)
            if is_copy and target.copy is False:
                refuse_copy("getting it out of its own library")
        through = passing if library.namespace is None else _anywhere
        result = through(wrap(array), source, target, is_nested, copies)
    return result if target.own_device is None else Later(_on_own_device, result, target, copies)
