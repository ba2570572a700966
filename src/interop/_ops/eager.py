"""Runs an op now, for a caller whose results can be allocated and then written."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from interop import _native
from interop._arrays import geometry
from interop._native import Buffer, Stream
from interop._ops.copying import through_copies
from interop._ops.definition import Definition, Keywords, Spec
from interop._ops.hooks import OPS, Bare, OpHooks
from interop._registry import lookup


def _place_of(stream: Stream | None) -> str:
    return "the host" if stream is None else f"GPU {stream.device_id}"


def wrap_input(op: Definition, place: int, array: Any) -> Buffer:
    try:
        return _native.wrap(array)
    except TypeError as error:
        raise TypeError(
            f"input {place} of op {op.name}: {error}. Pass what is not an array by keyword"
        ) from None


def _wrap(op: Definition, place: int, array: Any, stream: Stream | None) -> Buffer:
    buffer = wrap_input(op, place, array)
    if buffer.is_host_accessible:
        if stream is None or buffer.is_device_accessible:
            return buffer
    elif stream is not None and buffer.device_id == stream.device_id:
        return buffer
    where = "the host" if buffer.is_host_accessible else f"GPU {buffer.device_id}"
    raise ValueError(
        f"op {op.name} runs on {_place_of(stream)}, where its first input is, but input {place} is "
        f"on {where}. Move one of them"
    )


def can_write(array: Buffer | Bare, original: Any) -> bool:
    steps = zip(array.strides or (), array.shape, strict=False)
    is_broadcast = any(not step and length > 1 for step, length in steps) and 0 not in array.shape
    is_fixed = getattr(array, "readonly", False) or getattr(original, "requires_grad", False)
    return not (is_broadcast or is_fixed)


def _is_argument(array: Any, arguments: Sequence[tuple[Any, ...]]) -> bool:
    adapter = lookup.record_for(type(array))
    library = adapter and OPS.of(adapter.name)
    if type(array) is Buffer:
        address = array.handle
    elif library and library.address:
        address = library.address(array)  # wrap() would give a capturing graph a share
    else:
        return bool(library and not library.call_op)  # we cannot tell, but JAX's are always new
    for each in arguments:
        given = each[0] if len(each) == 3 else Bare(*each[:5])
        if 0 <= address - given.handle < math.prod(given.shape) * given.dtype.itemsize:
            return True
    return False


def _check_result(name: str, result: Any, arguments: Sequence[tuple[Any, ...]]) -> None:
    """Refuses a body that returns a new array.

    A launch may return a kernel, or its `out=`. A new array would be lost in silence.
    """
    for array in result if isinstance(result, tuple | list) else [result]:
        shape = getattr(array, "shape", (0,))
        if 0 not in shape and not _is_argument(array, arguments):
            raise TypeError(
                f"the body of op {name} returned a new {type(array).__name__} of shape "
                f"{tuple(shape)}. It must write into the outputs that it is given"
            )


def call_body(
    op: Definition,
    body: Callable[..., Any],
    stream: Stream | None,
    arguments: list[tuple[Any, ...]],
    keywords: Keywords,
    caller: str | None = None,
) -> None:
    """Calls the body with `stream` current in every library that has such a thing.

    In the caller's it is.
    """
    if stream is not None:
        for library in lookup.in_use():
            if library.on_stream and library.name != caller:
                body = library.on_stream(body, stream)
    _native.call_body(body, stream, arguments, keywords, _check_result, op.name)


def _allocate(
    library: OpHooks, like: Any, shape: Any, dtype: Any, order: geometry.Order
) -> tuple[Any, tuple[Any, ...]]:
    """A new array, and the argument for it that the native module takes."""
    strides = None
    order = order and geometry.applied_to(order, shape)
    if not order:
        made = library.empty_like(like, shape, dtype)
    elif library.empty_in_order:
        made = library.empty_in_order(like, shape, dtype, order)
        strides = geometry.dense_strides(shape, dtype.itemsize, order)
    else:
        dense = library.empty_like(like, tuple(shape[axis] for axis in order), dtype)
        view = _native.wrap(dense).transpose(geometry.inverse(order))
        return view.to_like(dense), (view, True, False)
    if library.address:
        return made, (made, library.address(made), shape, strides, dtype, True)
    return made, (_native.wrap(made), True, False)


def _is_own(library: OpHooks, array: Any, first: Any) -> bool:
    return type(array) is type(first) or lookup.library_of(type(array)) == library.adapter.name


def run(
    op: Definition,
    library: OpHooks,
    inputs: Sequence[Any],
    keywords: Keywords,
    *,
    bare: bool = False,
    written: Sequence[int] | None = None,
) -> Any:
    """Runs an op at once.

    `library` is the first input's. With `bare`, it answers for the order and life of its arrays, as
    it does in a graph capture, where a share of ours would keep each from being reused.
    """
    first = inputs[0]
    stream = library.adapter.stream_of(first)
    if stream is None or not library.describe:
        bare = False
    elif not bare and stream.handle != 1:
        bare = _native.is_capturing(stream, stream.device_id)
    arrays: list[Any] = []
    specs = []
    for place, given in enumerate(inputs):
        array: Bare | Buffer | None = None
        if bare and stream and library.describe and _is_own(library, given, first):
            array = library.describe(given, stream.device_id)
        array = array or _wrap(op, place, given, stream)
        arrays.append(array)
        specs.append(Spec(array.shape, array.dtype))
    outputs, is_single = op.outputs(specs, keywords)
    if written is None and (op.writes or not outputs):
        written = op.written(
            len(outputs), len(inputs), keywords, lambda at: can_write(arrays[at], inputs[at])
        )
    written = written or ()

    order = geometry.order_of_array(arrays[0]) if op.keeps_order else None
    made = [_allocate(library, first, shape, dtype, order) for shape, dtype in outputs]
    arguments = [argument for _, argument in made]
    to_copy = []
    for place, array in enumerate(arrays):
        if type(array) is Bare:
            arguments.append((*array, place in written))
            if place in written:
                library.note_write(array.owner)
        else:
            given = inputs[place]
            is_foreign = type(given) is not Buffer and not (
                _is_own(library, given, first) and library.is_ordered_on(given, stream)
            )
            arguments.append((array, place in written, is_foreign))
        if op.contiguous and not (
            geometry.is_dense(array, order) if order else array.is_c_contiguous
        ):
            to_copy.append(place)
    body = op.body_for(len(outputs), keywords)
    if to_copy:
        arguments += [_allocate(library, first, *specs[place], order)[1] for place in to_copy]
        places = [len(outputs) + place for place in to_copy]
        body = functools.partial(through_copies, body, places, op.writes is not None)
    call_body(op, body, stream, arguments, keywords, library.adapter.name)
    return made[0][0] if is_single else tuple(array for array, _ in made) or None
