from interop import _native
from interop.resources.base import MemoryResource


class ManagedMemoryResource(MemoryResource):
    """Unified memory, which migrates between the host and the GPU that is current now.

    All instances share one cache of freed blocks, which `trim()` empties.
    """

    is_host_accessible = True
    is_device_accessible = True

    def __init__(self) -> None:
        self.device_id = device = _native.current_device()
        self._attach_managed(device)
