"""cuda.core's memory resources."""

from typing import Any

from cuda import core

from interop import _native
from interop._allocator.hooks import AllocatorHooks
from interop._native import Stream
from interop.resources.foreign import ForeignResource


class CoreResource(ForeignResource):
    """Draws on a cuda.core resource that a GPU can use."""

    def __init__(self, mr: Any) -> None:
        if not mr.is_device_accessible:
            raise ValueError(f"a {type(mr).__name__} serves no GPU. Use HostMemoryResource")
        self.is_host_accessible = mr.is_host_accessible
        super().__init__(None if mr.is_host_accessible or mr.device_id < 0 else mr.device_id)
        self.is_stream_ordered = isinstance(mr, core.DeviceMemoryResource)
        self._mr = mr

    def _take(self, size: int, stream: Stream) -> tuple[int, Any]:
        try:
            with _native.StreamContext(stream):
                block = self._mr.allocate(size, stream=core.Stream.from_handle(stream.handle))
        except Exception as error:  # it has one type for every driver error
            if "OUT_OF_MEMORY" in str(error):
                raise MemoryError(str(error)) from None
            raise
        return int(block.handle), block

    def _give_back(self, _ptr: int, _size: int, block: Any, _home: Stream, stream: Stream) -> None:
        with _native.StreamContext(stream):
            block.close(core.Stream.from_handle(stream.handle))


def _as_resource(mr: Any) -> CoreResource | None:
    return CoreResource(mr) if isinstance(mr, core.MemoryResource) else None


HOOKS = AllocatorHooks(as_resource=_as_resource)
