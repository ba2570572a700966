from interop._util.sizes import parse_size
from interop.resources.adaptor import ResourceAdaptor
from interop.resources.base import MemoryResource


class LimitResource(ResourceAdaptor):
    """Lets at most `max_bytes` of `upstream` be live at once. Also takes a size like "20GiB"."""

    def __init__(self, upstream: MemoryResource, max_bytes: int | str) -> None:
        self._max_bytes = parse_size(max_bytes, "max_bytes")
        super().__init__(upstream, limit=self._max_bytes, tracing=False)

    @property
    def max_bytes(self) -> int:
        return self._max_bytes
