"""A Buffer by value. docs/pickle.md defines the format; stored pickles name `restore` here."""

import pickle
from typing import Any

import numpy as np

from interop import _native
from interop._arrays import layouts
from interop._native import Buffer, CUDAError
from interop.resources.base import MemoryResource
from interop.resources.default import resource_for_kind
from interop.resources.host import HostMemoryResource

VERSION = 1
_KINDS = {1: "host", 2: "device", 3: "pinned", 13: "managed"}  # by DLPack device type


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
        layout, stored = layouts.Layout.parse(header), np.frombuffer(data, np.uint8)
        if stored.size != layout.stored_bytes:
            raise ValueError(f"it has {stored.size} bytes of data, not {layout.stored_bytes}")
        span = _native.empty(layout.span, "uint8", mr=_resource_to_load_into(header["memory"]))
        buffer = layout.over(span)
    except (KeyError, TypeError, ValueError) as error:
        why = f"its header has no {error}" if isinstance(error, KeyError) else error
        raise pickle.UnpicklingError(f"the stored Buffer is damaged: {why}") from None
    if layouts.has_gaps(buffer):
        spread = np.zeros(layout.span, np.uint8)
        target = layouts.elements(layout._replace(readonly=False).over(_native.wrap(spread)))
        target.copy_from(stored.reshape(target.shape))
        stored = spread
    span.copy_from(stored)
    return buffer


def duplicate(buffer: Buffer) -> Buffer:
    """A copy from the same resource, made on the recorded stream."""
    source = layouts.span(buffer)
    if (mr := buffer.memory_resource) is None:
        mr = resource_for_kind(buffer.__dlpack_device__()[0], buffer.device_id)
    span = _native.empty(source.nbytes, "uint8", mr=mr, stream=buffer.deallocation_stream)
    span.copy_from(source)
    return layouts.Layout.of(buffer).over(span)
