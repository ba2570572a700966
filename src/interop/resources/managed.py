from interop import _native
from interop.resources.base import MemoryResource


class ManagedMemoryResource(MemoryResource):
    """Unified memory, which migrates between the host and the GPU that is current now.

    The driver's free waits for the whole GPU, so all instances share a cache of freed blocks. It is
    emptied by `trim()`, and by an allocation that finds over 1 GiB in it.

    Examples:
        >>> interop.zeros(2, "int64", mr=interop.ManagedMemoryResource()).to_numpy()
        array([0, 0])
    """

    is_host_accessible = True
    is_device_accessible = True

    def __init__(self) -> None:
        self.device_id = device = _native.current_device()
        self._attach_managed(device)
