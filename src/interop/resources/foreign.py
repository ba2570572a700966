"""The common part of resources that draw on another library's allocator."""

from abc import abstractmethod
from typing import Any

from interop import _native
from interop._native import Buffer, Stream
from interop.resources.base import MemoryResource


class ForeignResource(MemoryResource):
    is_device_accessible = True
    is_stream_ordered = True
    _is_shared_pool = True

    def __init__(self, device_id: int | None) -> None:
        self.device_id = _native.current_device(device_id)
        self._blocks: dict[int, tuple[Any, Stream]] = {}

    @abstractmethod
    def _take(self, size: int, stream: Stream) -> tuple[int, Any]:
        """A pointer, and the library's object that frees it when dropped. Raises MemoryError."""

    def _give_back(self, ptr: int, size: int, block: Any, home: Stream, stream: Stream) -> None:
        """Returns a block to another library's pool.

        Most pools return a block to the stream that it came from, whichever used it last.
        """
        if stream != home:
            Buffer.from_handle(ptr, size, owner=block, stream=stream)  # held until that one is done

    def allocate(self, size: int, *, stream: Any = None) -> Buffer:  # type: ignore[override]
        size = _native.check_size(size)
        on = _native.resolve_stream(stream, self.device_id)
        if on.device_id != self.device_id:
            raise ValueError(
                f"the stream is on GPU {on.device_id} but the resource on GPU {self.device_id}"
            )
        if not size:
            return Buffer.from_handle(0, 0, self, stream=on)
        ptr, block = self._take(size, on)
        buffer = Buffer.from_handle(ptr, size, self, stream=on)
        self._blocks[ptr] = block, on
        return buffer

    def deallocate(self, ptr: int, size: int, *, stream: Any = None) -> None:  # type: ignore[override]
        if not size:
            return
        on = _native.resolve_stream(stream, self.device_id)
        if ptr not in self._blocks:
            raise ValueError(f"{ptr:#x} is not a block of this resource, or was given back already")
        self._give_back(ptr, size, *self._blocks.pop(ptr), on)
