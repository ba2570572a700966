"""Buffer.export(), to_like(), and the to_*() methods when they may copy."""

from typing import Any

from interop import _native
from interop._native import Buffer
from interop._registry import lookup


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
