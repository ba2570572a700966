"""RMM's memory resources."""

from typing import Any

from rmm.pylibrmm.stream import Stream as RmmStream

from interop import _native
from interop._native import Stream
from interop.resources.foreign import ForeignResource


class RmmResource(ForeignResource):
    """Draws on an RMM resource, which must have been made for the current GPU."""

    def __init__(self, mr: Any) -> None:
        super().__init__(None)
        self._mr = source = mr
        while hasattr(source, "get_upstream"):
            source = source.get_upstream()
        names = ("Managed", "Pinned", "System", "SamHeadroom")
        self.is_host_accessible = any(name in type(source).__name__ for name in names)

    def _take(self, size: int, stream: Stream) -> tuple[int, Any]:
        with _native.StreamContext(stream):
            return self._mr.allocate(size, RmmStream(stream)), None

    def _give_back(self, ptr: int, size: int, _block: Any, _home: Stream, stream: Stream) -> None:
        with _native.StreamContext(stream):
            self._mr.deallocate(ptr, size, RmmStream(stream))
