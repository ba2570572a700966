from collections.abc import Iterator

from interop.resources.base import MemoryResource


class ResourceAdaptor(MemoryResource):
    """A resource that serves the memory of another, and counts it."""

    def __init__(self, upstream: MemoryResource, *, limit: int | None, tracing: bool) -> None:
        self._attach_adaptor(upstream, limit, tracing)
        self._upstream = upstream
        self.device_id = upstream.device_id
        self.is_host_accessible = upstream.is_host_accessible
        self.is_device_accessible = upstream.is_device_accessible
        self.is_stream_ordered = upstream.is_stream_ordered

    @property
    def upstream(self) -> MemoryResource:
        return self._upstream

    @property
    def live_bytes(self) -> int:
        """Bytes that have not gone back upstream, those of held releases included."""
        return self._live_bytes()

    @property
    def peak_bytes(self) -> int:
        """The most that `live_bytes` has been."""
        return self._peak_bytes()


def layers(mr: MemoryResource) -> Iterator[MemoryResource]:
    """The resource, and each one upstream of it."""
    yield mr
    if isinstance(mr, ResourceAdaptor):
        yield from layers(mr.upstream)
