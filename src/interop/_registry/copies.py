"""What the adapters share for to_*(copy=None) and to_*(copy=True)."""

from typing import Any

from interop import _native
from interop._native import Buffer
from interop.resources.default import default_resource, resource_for_kind


def gpu_can_share(buffer: Buffer) -> bool:
    return buffer.is_device_accessible and _native.is_aligned(buffer)


def plain_copy(buffer: Buffer, stream: Any) -> Buffer:
    """In the same kind of memory. A copy that the caller never sees is not charged to the Buffer's
    resource, whose blocks may be scarce or oddly aligned."""
    kind = buffer.__dlpack_device__()[0]
    return buffer.copy(stream=stream, mr=resource_for_kind(kind, buffer.device_id))


def copy_for_gpu(buffer: Buffer, stream: Any) -> Buffer:
    if buffer.is_device_accessible:
        return plain_copy(buffer, stream)
    if not _native.device_count():
        return buffer  # whose export says that there is no GPU
    device = _native.resolve_stream(stream, None).device_id
    return buffer.copy(stream=stream, mr=default_resource(device))
