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


def place_of(array):
    return array.device.ordinal if array.device.is_cuda else -1


def allocate(form, place, _stream):
    """So that convert() copies into an ordinary array, from Warp's own allocator."""
    shape, dtype, strides, _ = form
    device = "cpu" if place == -1 else f"cuda:{place}"
    array = warp.empty(shape, warp.dtype_from_numpy(dtype), device=device)
    if strides is not None:
        array.strides, array.is_contiguous = strides, False
    return array, array.ptr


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
    convert=interop.ConvertHooks(
        has_gpu=warp.is_cuda_available,
        has_dtype=lambda dtype: dtype.kind in "biuf",
        place_of=place_of,
        allocate=allocate,
    ),
    install=lambda: warp.set_cuda_allocator(Allocator()),
    uninstall=lambda: warp.set_cuda_allocator(None),
)
