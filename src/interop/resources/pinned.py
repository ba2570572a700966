from interop import _native
from interop.resources.base import MemoryResource


class PinnedMemoryResource(MemoryResource):
    """Page-locked host memory, which every GPU can address and copy asynchronously.

    All instances share one cache of freed blocks, which `trim()` empties.
    """

    is_host_accessible = True
    is_device_accessible = True

    def __init__(self) -> None:
        _native.require_gpu()
        self._attach_pinned()
