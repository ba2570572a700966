"""Which resource serves when the caller names none."""

import functools
from typing import Any

from interop import _native
from interop.resources.base import MemoryResource
from interop.resources.device import DeviceMemoryResource
from interop.resources.host import HostMemoryResource
from interop.resources.managed import ManagedMemoryResource
from interop.resources.pinned import PinnedMemoryResource

installed: dict[int, MemoryResource] = {}
_pool = functools.cache(DeviceMemoryResource)
_host = HostMemoryResource()


def default_resource(device_id: int | None = None) -> MemoryResource:
    """What is installed for the GPU, else its pool. With no GPU at all, host memory."""
    if device_id is None and not _native.device_count():
        return _host
    device = _native.current_device(device_id)
    return installed[device] if device in installed else _pool(device)


def by_device(mr: MemoryResource | None) -> dict[int, MemoryResource]:
    """The entries that installing `mr` would add to `installed`."""
    if mr is None:
        return {}
    if not isinstance(mr, MemoryResource):
        raise TypeError(f"expected an interop.MemoryResource, not {type(mr).__name__}")
    if mr.is_host_accessible and not mr.is_device_accessible:
        raise ValueError(f"cannot install a {type(mr).__name__}: a GPU cannot use its memory")
    return {_native.current_device(mr.device_id): mr}


def resource_for(device_id: int | None, stream: Any) -> MemoryResource:
    if device_id is None and stream is not None:
        device_id = _native.resolve_stream(stream, None).device_id
    return default_resource(device_id)


def allocate_for_copy(size: int, dlpack_type: int, device: int | None, stream: Any) -> Any:
    """Bytes of the DLPack device type that a consumer asked for."""
    special = {1: HostMemoryResource, 3: PinnedMemoryResource, 13: ManagedMemoryResource}
    mr = special[dlpack_type]() if dlpack_type in special else default_resource(device)
    return _native.empty(size, "uint8", stream=stream, mr=mr)
