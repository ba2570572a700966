from interop import _native
from interop._native import Buffer
from interop._util.sizes import parse_size
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource


class VirtualMemoryResource(MemoryResource):
    """GPU memory that can grow without a copy.

    Each block takes whole pages, usually of 2 MiB, and none is cached.

    Args:
        device_id: The GPU. By default, the current one.
        reserve: The address space to set aside for each block, within which it grows in place. By
            default, 16 times the block's size, at least 1 GiB and at most the GPU's memory.

    Examples:
        >>> mr = interop.VirtualMemoryResource()
        >>> rows = interop.empty((1000, 3), "float32", mr=mr)
        >>> more = mr.grow(rows, 5000 * 12).view("float32", (-1, 3))
        >>> more.shape, more.handle == rows.handle
        ((5000, 3), True)
    """

    is_device_accessible = True

    def __init__(self, device_id: int | None = None, *, reserve: int | str | None = None) -> None:
        ahead = 0 if reserve is None else max(parse_size(reserve, "reserve"), 1)
        self.device_id = device = _native.current_device(device_id)
        self._attach_virtual(device, ahead)

    def grow(self, buffer: Buffer, new_size: int | str) -> Buffer:
        """Make a larger Buffer that begins with the very bytes of another.

        The two are one block, which stays until both have gone, and which `release()` refuses.
        Past the reserved space, its pages are mapped again at a second address. Do not write
        through one address and read through the other within one kernel or copy. If this raises,
        nothing has changed.

        Args:
            buffer: C-contiguous, and at its block's start. It may come through a `LimitResource` or
                `TrackingResource`, which counts the growth. It stays valid, and keeps its size.
            new_size: In bytes, or a size such as "2GiB".

        Returns:
            A uint8 Buffer, whose new part is uninitialised.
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
