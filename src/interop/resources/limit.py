from interop._util.sizes import parse_size
from interop.resources.adaptor import ResourceAdaptor
from interop.resources.base import MemoryResource


class LimitResource(ResourceAdaptor):
    """Lets only so much of another resource's memory be live at once.

    Args:
        upstream: The resource that has the memory.
        max_bytes: A number of bytes, or a size such as "20GiB". Held blocks count.

    Examples:
        >>> mr = interop.LimitResource(interop.default_resource(), "1KiB")
        >>> buffer = mr.allocate(1024)
        >>> mr.live_bytes == mr.max_bytes
        True
    """

    def __init__(self, upstream: MemoryResource, max_bytes: int | str) -> None:
        self._max_bytes = parse_size(max_bytes, "max_bytes")
        super().__init__(upstream, limit=self._max_bytes, tracing=False)

    @property
    def max_bytes(self) -> int:
        return self._max_bytes
