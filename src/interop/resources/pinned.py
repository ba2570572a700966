from interop import _native
from interop.resources.base import MemoryResource


class PinnedMemoryResource(MemoryResource):
    """Page-locked host memory, which every GPU can address and copy asynchronously.

    Pinning takes milliseconds, and the driver's free waits for the whole GPU, so all instances
    share a cache of freed blocks. Blocks of up to 256 MiB are rounded up to a power of two, and one
    also serves a request of half its size. The cache is emptied by `trim()`, and by an allocation
    that finds over 1 GiB in it, and over twice the most that was in use.

    Examples:
        >>> interop.zeros(2, "int64").copy(mr=interop.PinnedMemoryResource()).to_numpy()
        array([0, 0])
    """

    is_host_accessible = True
    is_device_accessible = True

    def __init__(self) -> None:
        _native.require_gpu()
        self._attach_pinned()
