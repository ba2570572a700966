"""An adapter for Warp, on interop's public names alone."""

import warp

import interop


def stream_of(array):
    return array.device.stream.cuda_stream if array.device.is_cuda else None


def export(buffer, stream):
    warp.init()
    if stream is None:
        return warp.from_dlpack(buffer)
    if not isinstance(stream, warp.Stream):
        handle = stream if isinstance(stream, int) else stream.__cuda_stream__()[1]
        stream = warp.Stream(f"cuda:{buffer.device_id}", cuda_stream=handle)
    with warp.ScopedStream(stream, sync_enter=False):
        return warp.from_dlpack(buffer)


def empty_like(array, shape, dtype):
    return warp.empty(shape, warp.dtype_from_numpy(dtype), device=array.device)


class Allocator:
    def __init__(self):
        self._blocks = {}

    def allocate(self, size):
        block = interop.empty(size, "uint8", stream=warp.get_stream())
        self._blocks[block.handle] = block
        return block.handle

    def deallocate(self, ptr, size):
        del self._blocks[ptr]


interop.register_adapter(
    "warp",
    arrays=warp.array,
    export=export,
    stream_of=stream_of,
    current_stream=lambda gpu: warp.get_stream(f"cuda:{gpu}").cuda_stream,
    can_share=lambda buffer: min(buffer.strides, default=0) >= 0,
    empty_like=empty_like,
    install=lambda: warp.set_cuda_allocator(Allocator()),
    uninstall=lambda: warp.set_cuda_allocator(None),
)
