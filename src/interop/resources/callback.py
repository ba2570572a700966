from collections.abc import Callable

from interop.resources.base import MemoryResource


class CallbackResource(MemoryResource):
    """Draws on a pool that returns each block to the stream that it came from.

    `take(size, stream_handle)` gives a pointer or raises `exhausted` or MemoryError.
    `give_back(pointer)` must be harmless to an open graph capture.
    """

    is_device_accessible = True
    is_stream_ordered = True

    def __init__(
        self,
        device_id: int,
        take: Callable[[int, int], int],
        give_back: Callable[[int], object],
        trim: Callable[[], object],
        exhausted: type[Exception] = MemoryError,
    ) -> None:
        self.device_id = device_id
        self._attach_callbacks(device_id, take, give_back, trim, exhausted)
