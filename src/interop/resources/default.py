"""Which resource serves when the caller names none."""

import functools
import warnings
from collections.abc import Callable

from interop import _native
from interop._arrays import dlpack
from interop.resources.base import MemoryResource
from interop.resources.device import DeviceMemoryResource
from interop.resources.host import HostMemoryResource
from interop.resources.managed import ManagedMemoryResource
from interop.resources.pinned import PinnedMemoryResource

# The resource for each GPU. It is asked only when that GPU is used, and gives one answer for each.
Provider = Callable[[int], MemoryResource]

pool: Provider = functools.cache(DeviceMemoryResource)
_provider = pool
_host = HostMemoryResource()


def set_provider(provider: Provider) -> Provider:
    """Returns the one that it replaces."""
    global _provider
    replaced, _provider = _provider, provider
    _native.forget_defaults()
    return replaced


def default_resource(device_id: int | None = None) -> MemoryResource:
    """Find the resource that serves when a call names none.

    Args:
        device_id: The GPU. By default, the current one.

    Returns:
        What is installed for the GPU, else its pool. With no GPU at all, host memory.

    Examples:
        >>> interop.empty(8, "uint8").memory_resource is interop.default_resource()
        True
    """
    if device_id is None and not _native.device_count():
        if cause := _native.why_gpu_is_unusable():
            message = f"interop uses host memory, because it cannot use the GPU: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return _host
    return _provider(_native.current_device(device_id))


def resource_for_kind(dlpack_type: int, device: int | None) -> MemoryResource:
    """A source of the memory that this DLPack device type names."""
    special = {
        dlpack.HOST: HostMemoryResource,
        dlpack.PINNED: PinnedMemoryResource,
        dlpack.MANAGED: ManagedMemoryResource,
    }
    return special[dlpack_type]() if dlpack_type in special else default_resource(device)


def resource_like(buffer: _native.Buffer) -> MemoryResource:
    """The Buffer's own resource, or for wrapped memory a source of the same kind."""
    if (mr := buffer.memory_resource) is not None:
        return mr
    return resource_for_kind(buffer.__dlpack_device__()[0], buffer.device_id)
