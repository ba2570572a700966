"""Exports a Buffer to a library by name, with a copy where one is asked for or allowed."""

from typing import Any

from interop import _native
from interop._arrays import dlpack
from interop._native import Buffer, Stream
from interop._registry import lookup
from interop._registry.libraries import LIBRARIES
from interop._registry.record import Adapter
from interop.resources.default import default_resource, resource_for_kind


def ready_for(library: str, buffer: Buffer, stream: Any, copy: bool | None) -> tuple[Buffer, Any]:
    """The Buffer and stream to export, after a copy if `copy` asks for one or allows one."""
    adapter = lookup.record(library)
    if copy or (copy is None and not adapter.can_share(buffer)):
        return adapter.copy_for(buffer, stream)
    return buffer, stream


def export_named(library: str, buffer: Buffer, stream: Any, copy: bool | None) -> Any:
    return lookup.record(library).export(*ready_for(library, buffer, stream, copy))


def export_like(buffer: Buffer, array: Any, stream: Any, copy: bool | None) -> Any:
    if isinstance(array, Buffer):
        if copy:
            return buffer.copy(stream=stream)
        return buffer.view() if stream is None else _native.lend(buffer, stream)
    if (library := lookup.library_of(type(array))) is None:
        raise lookup.not_an_array("to_like()", array)
    if special := lookup.record(library).export_like:
        return special(buffer, array, stream, copy)
    return export_named(library, buffer, stream, copy)


def gpu_can_share(buffer: Buffer) -> bool:
    return buffer.is_device_accessible and _native.is_aligned(buffer)


def plain_copy(buffer: Buffer, stream: Any) -> Buffer:
    """Copies a Buffer within the same kind of memory.

    A copy that the caller never sees is not charged to the Buffer's resource, whose blocks may be
    scarce or oddly aligned.
    """
    kind = buffer.__dlpack_device__()[0]
    return buffer.copy(stream=stream, mr=resource_for_kind(kind, buffer.device_id))


def copy_for_gpu(buffer: Buffer, stream: Any) -> Buffer:
    if buffer.is_device_accessible:
        return plain_copy(buffer, stream)
    if not _native.device_count():
        return buffer  # whose export says that there is no GPU
    device = _native.resolve_stream(stream, None).device_id
    return buffer.copy(stream=stream, mr=default_resource(device))


def stream_of_buffer(array: Any) -> Stream | None:
    buffer = _native.wrap(array)
    return buffer.deallocation_stream if buffer.__dlpack_device__()[0] in dlpack.ON_GPU else None


BUFFERS = Adapter(
    "interop",
    route_for=lambda _: None,
    export=lambda buffer, _: buffer,
    can_share=lambda _: True,
    copy_for=lambda buffer, stream: (buffer.copy(stream=stream), stream),
    stream_of=stream_of_buffer,
)
"""Buffers, as one more library."""


def without_arrays(name: str) -> Adapter:
    """The record of a library that has only memory resources."""

    def refuse(*_: Any) -> Any:
        raise TypeError(
            f"{LIBRARIES[name].title} has no array that can be made on another's memory"
        )

    return Adapter(name, lambda _: None, export=refuse, can_share=lambda _: True, copy_for=refuse)
