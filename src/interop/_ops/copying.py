"""Gives a body compact copies of its inputs, and carries its writes back."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from interop import _native
from interop._native import Buffer


def _share_bytes(first: Buffer, second: Buffer) -> bool:
    """Whether two Buffers overlap. NumPy answers from the addresses alone."""
    import numpy as np

    def outline(buffer: Buffer) -> Any:
        interface = {"shape": buffer.shape, "strides": buffer.strides, "version": 3}
        interface |= {"typestr": f"|V{buffer.dtype.itemsize}"}
        interface |= {"data": (_native.address_of(buffer), True)}
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    (low, high), (other_low, other_high) = _native.extent(first), _native.extent(second)
    apart = _native.address_of(second) - _native.address_of(first)
    is_near = first.size and second.size and low < other_high + apart and other_low + apart < high
    return bool(is_near) and np.shares_memory(outline(first), outline(second))


def through_copies(
    body: Callable[..., Any],
    places: Sequence[int],
    names_writes: bool,
    stream: Any,
    /,
    *buffers: Any,
    **keywords: Any,
) -> Any:
    """Runs a body on compact copies of some of its arguments.

    The last of the Buffers are room for copies of those at `places`. A copy that the body has left
    alone would undo its writes to an input on the same bytes. So unless the op names what it
    writes, such a copy goes back only if it has changed.
    """
    given, copies = buffers[: -len(places)], buffers[-len(places) :]
    arguments, before = list(given), {}
    for place, copy in zip(places, copies, strict=True):
        copy.copy_from(given[place])
        arguments[place] = copy.view(readonly=given[place].readonly)
        rivals = (each for at, each in enumerate(given) if at != place and not each.readonly)
        may_undo = not names_writes and not given[place].readonly
        if may_undo and any(_share_bytes(given[place], each) for each in rivals):
            if stream is not None and _native.is_capturing(stream, stream.device_id):
                raise ValueError(
                    "in a graph capture, an op whose inputs overlap must say which it changes, "
                    "with writes="
                )
            before[place] = copy.tobytes()
    result = body(stream, *arguments, **keywords)
    for place, copy in zip(places, copies, strict=True):
        if not given[place].readonly and (place not in before or before[place] != copy.tobytes()):
            given[place].copy_from(copy)
    return result
