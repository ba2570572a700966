"""A Buffer by value. docs/pickle.md defines the format; stored pickles name `restore` here."""

import pickle
from typing import Any

import numpy as np

from interop import _layouts, _native
from interop._native import Buffer, CUDAError
from interop.resources.base import MemoryResource
from interop.resources.default import default_resource
from interop.resources.host import HostMemoryResource
from interop.resources.managed import ManagedMemoryResource
from interop.resources.pinned import PinnedMemoryResource

VERSION = 1


def _memory_kind(buffer: Buffer) -> str:
    return {1: "host", 2: "device", 3: "pinned", 13: "managed"}[buffer.__dlpack_device__()[0]]


def _resource(memory: str, device_id: int | None = None) -> MemoryResource:
    if memory == "host" or (memory == "pinned" and not _native.device_count()):
        return HostMemoryResource()
    if memory not in ("device", "pinned", "managed"):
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
    if memory == "device":
        return default_resource(device_id)
    return PinnedMemoryResource() if memory == "pinned" else ManagedMemoryResource()


def describe(buffer: Buffer) -> dict[str, Any]:
    """The header, which holds nothing but what JSON can."""
    return {"version": VERSION, "memory": _memory_kind(buffer), **_layouts.describe(buffer)}


def host_bytes(buffer: Buffer) -> np.ndarray[Any, Any]:
    """The elements in address order. Not a copy if the host can read them and they have no gaps."""
    elements = _layouts.elements(buffer).view(readonly=True)
    on_host = elements.to_numpy() if elements.is_host_accessible else np.array(elements)
    return np.ascontiguousarray(on_host).reshape(-1)


def reduce(buffer: Buffer, protocol: int) -> tuple[Any, ...]:
    header, data = describe(buffer), host_bytes(buffer)
    return restore, (header, pickle.PickleBuffer(data.data) if protocol >= 5 else data.tobytes())


def check_version(header: dict[str, Any]) -> None:
    if (version := header.get("version")) != VERSION:
        raise pickle.UnpicklingError(
            f"this Buffer is stored in format {version!r}, and this release of interop reads "
            f"format {VERSION}. Upgrade gpu-interop"
        )


def restore(header: dict[str, Any], data: Any) -> Buffer:
    """A new Buffer with the layout in `header` and a copy of `data`."""
    check_version(header)
    try:
        layout, stored = _layouts.Layout.parse(header), np.frombuffer(data, np.uint8)
        if stored.size != layout.stored_bytes:
            raise ValueError(f"it has {stored.size} bytes of data, not {layout.stored_bytes}")
        span = _native.empty(layout.span, "uint8", mr=_resource(header["memory"]))
        buffer = layout.over(span)
    except (KeyError, TypeError, ValueError) as error:
        why = f"its header has no {error}" if isinstance(error, KeyError) else error
        raise pickle.UnpicklingError(f"the stored Buffer is damaged: {why}") from None
    if _layouts.has_gaps(buffer):
        spread = np.zeros(layout.span, np.uint8)
        target = _layouts.elements(layout._replace(readonly=False).over(_native.wrap(spread)))
        target.copy_from(stored.reshape(target.shape))
        stored = spread
    span.copy_from(stored)
    return buffer


def duplicate(buffer: Buffer) -> Buffer:
    """A copy from the same resource, made on the recorded stream."""
    source = _layouts.span(buffer)
    if (mr := buffer.memory_resource) is None:
        mr = _resource(_memory_kind(buffer), buffer.device_id)
    span = _native.empty(source.nbytes, "uint8", mr=mr, stream=buffer.deallocation_stream)
    span.copy_from(source)
    return _layouts.Layout.of(buffer).over(span)
