from interop import _native
from interop._native import Buffer
from interop._util.sizes import parse_size
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource


class VirtualMemoryResource(MemoryResource):
    """GPU memory that can grow without a copy. Each block takes whole pages, usually of 2 MiB.

    `reserve` is the address space set aside for each block, within which it grows in place. The
    default is 16 times the block's size, at least 1 GiB and at most the GPU's memory.
    """

    is_device_accessible = True

    def __init__(self, device_id: int | None = None, *, reserve: int | str | None = None) -> None:
        ahead = 0 if reserve is None else max(parse_size(reserve, "reserve"), 1)
        self.device_id = device = _native.current_device(device_id)
        self._attach_virtual(device, ahead)

    def grow(self, buffer: Buffer, new_size: int | str) -> Buffer:
        """A uint8 Buffer of `new_size` bytes that begins with the very bytes of `buffer`.

        `buffer` and its exports stay valid and keep their size. The address stays too, unless the
        reserved space has run out. If this raises, nothing has changed.
        """
        if not isinstance(buffer, Buffer):
            raise TypeError(f"grow() takes an interop.Buffer, not a {type(buffer).__name__}")
        new_size = _native.check_size(new_size, "new_size")
        if new_size < buffer.nbytes:
            raise ValueError(
                f"new_size is {new_size} bytes, but the buffer has {buffer.nbytes}. "
                "For a smaller one, take a view()"
            )
        if not buffer.is_c_contiguous:
            raise ValueError("the buffer is not C-contiguous. Grow the one that it is a view of")
        source = buffer.memory_resource
        if not buffer.handle and self in layers(source):  # an empty block has no bytes to keep
            fresh = source.allocate(new_size, stream=buffer.deallocation_stream)
            return fresh.view(readonly=buffer.readonly)
        return self._grow(buffer, new_size)
