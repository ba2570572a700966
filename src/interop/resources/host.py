from interop.resources.base import MemoryResource


class HostMemoryResource(MemoryResource):
    """Ordinary host memory, aligned to 256 bytes. It has no streams and never loads the driver.

    Examples:
        >>> interop.zeros(2, "int64", mr=interop.HostMemoryResource()).to_numpy()
        array([0, 0])
    """

    is_host_accessible = True

    def __init__(self) -> None:
        self._attach_host()
