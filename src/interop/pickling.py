"""A Buffer by value. Stored pickles name `restore` here, which defines the format."""

import contextlib
import pickle
import reprlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from interop import _native
from interop._arrays import dlpack, layouts
from interop._native import Buffer, CUDAError, OutOfMemoryError
from interop.resources.base import MemoryResource
from interop.resources.default import resource_for_kind
from interop.resources.host import HostMemoryResource

VERSION = 1
_KINDS = {
    dlpack.HOST: "host",
    dlpack.DEVICE: "device",
    dlpack.PINNED: "pinned",
    dlpack.MANAGED: "managed",
}


def _resource_to_load_into(memory: str) -> MemoryResource:
    if memory == "host" or (memory == "pinned" and not _native.device_count()):
        return HostMemoryResource()
    dlpack_type = next((code for code, name in _KINDS.items() if name == memory), None)
    if dlpack_type is None:
        raise ValueError(f"its memory is of an unknown kind, {memory!r}")
    try:
        _native.require_gpu()
    except CUDAError as cause:
        error = CUDAError(
            f"this Buffer was stored from {memory} memory, and there is {cause}. Load it on a "
            "machine with a GPU, or store numpy.array(buffer) instead"
        )
        error.code = cause.code
        raise error from None
    return resource_for_kind(dlpack_type, None)


def describe(buffer: Buffer) -> dict[str, Any]:
    """The header, which holds nothing but what JSON can."""
    memory = _KINDS[buffer.__dlpack_device__()[0]]
    return {"version": VERSION, "memory": memory, **layouts.describe(buffer)}


def host_bytes(buffer: Buffer) -> np.ndarray[Any, Any]:
    """The elements in address order. Not a copy if the host can read them and they have no gaps."""
    elements = layouts.elements(buffer).view(readonly=True)
    return elements.to_numpy(copy=None if elements.is_c_contiguous else True).reshape(-1)


def reduce(buffer: Buffer, protocol: int) -> tuple[Any, ...]:
    header, data = describe(buffer), host_bytes(buffer)
    return restore, (header, pickle.PickleBuffer(data.data) if protocol >= 5 else data.tobytes())


def check_version(header: Any) -> None:
    version = header.get("version") if isinstance(header, dict) else None
    if type(version) is not int or version < 1:
        raise _damaged(f"its header has no format number, but {reprlib.repr(version)}")
    if version != VERSION:
        raise pickle.UnpicklingError(
            f"this Buffer is stored in format {version!r}, and this release of interop reads "
            f"format {VERSION}. Upgrade gpu-interop"
        )


class _NoRoomError(OutOfMemoryError, pickle.UnpicklingError):
    """A stored Buffer spans more memory than there is.

    Damaged strides look like a view of a very large array.
    """


def _damaged(why: object) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(f"the stored Buffer is damaged: {why}")


@contextlib.contextmanager
def reading_header() -> Iterator[None]:
    """Blames the header for whatever goes wrong inside, unless it is the machine's fault."""
    try:
        yield
    except (CUDAError, MemoryError, pickle.UnpicklingError):
        raise
    except Exception as error:
        why = f"its header has no {error}" if isinstance(error, KeyError) else error
        raise _damaged(why) from None


def restore(header: dict[str, Any], data: Any) -> Buffer:
    """Load a Buffer from format 1, which every later release reads. Stored pickles call this.

    `header["dtype"]` is NumPy's type string, such as "<f4", or an ml-dtypes name, such as
    "bfloat16". A record is a dict of `names`, `formats`, `offsets`, `titles`, `itemsize` and
    `aligned`, as `numpy.dtype` takes it, and an array in a record is a dict of `base` and `shape`.
    `formats` and `base` hold dtypes in this same form.

    Args:
        header: Has `version` (1), `memory` ("host", "pinned", "device" or "managed"), `shape` and
            `strides` (lists of integers, the latter in bytes), `readonly` and `dtype`.
        data: The elements, packed in C order after dropping the axes of stride 0, reversing those
            of negative stride, and sorting the rest by falling stride (ties keep their order). For
            a layout with no gaps, that is its memory from the lowest address up.

    Returns:
        A new Buffer with that layout and a copy of the data.

    Raises:
        pickle.UnpicklingError: For a newer format or a damaged header. If the strides span more
            memory than there is, it is an `OutOfMemoryError` too.

    Examples:
        >>> from interop.pickling import restore
        >>> header = dict(version=1, memory="host", shape=[2], strides=[1], dtype="|u1")
        >>> restore(header | {"readonly": False}, b"hi").tobytes()
        b'hi'
    """
    check_version(header)
    with reading_header():
        layout, stored = layouts.Layout.parse(header), np.frombuffer(data, np.uint8)
        if stored.size != layout.stored_bytes:
            raise ValueError(f"it has {stored.size} bytes of data, not {layout.stored_bytes}")
        mr = _resource_to_load_into(header["memory"])
        try:
            span = _native.empty(layout.span, "uint8", mr=mr)
        except MemoryError as error:
            if layout.span <= stored.size:
                raise
            raise _NoRoomError(
                f"the stored Buffer has {stored.size} bytes, but its strides span {layout.span}. "
                f"It is damaged, or a view of an array that does not fit here: {error}"
            ) from None
        buffer = layout.over(span)
    if layouts.has_gaps(buffer):
        span.fill(0)
    target = layouts.elements(layout._replace(readonly=False).over(span))
    target.copy_from(stored.reshape(target.shape))
    return buffer


def duplicate(buffer: Buffer) -> Buffer:
    """A copy with the same strides, from the same resource, made on the recorded stream."""
    return layouts.Layout.of(buffer).over(layouts.span(buffer).copy())
