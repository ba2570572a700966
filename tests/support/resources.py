"""Resources as users would write them."""

import interop
from interop.resources.callback import CallbackResource
from support import cuda


class Recording(interop.MemoryResource):
    """Takes its blocks from `upstream`, and logs what comes back."""

    def __init__(self, upstream=None, *, stream_ordered=None):
        self.upstream = upstream = upstream or interop.HostMemoryResource()
        self.device_id = upstream.device_id
        self.is_host_accessible = upstream.is_host_accessible
        self.is_device_accessible = upstream.is_device_accessible
        self.is_stream_ordered = (
            upstream.is_stream_ordered if stream_ordered is None else stream_ordered
        )
        self.freed = []

    def allocate(self, size, *, stream=None):
        pointer, size, stream = self.upstream.allocate(size, stream=stream).release()
        return interop.Buffer.from_handle(pointer, size, mr=self, stream=stream)

    def deallocate(self, ptr, size, *, stream=None):
        self.freed.append((ptr, size, stream))
        self.upstream.deallocate(ptr, size, stream=stream)

    def trim(self):
        self.upstream.trim()


class Cai:
    """Speaks the CUDA Array Interface for the bytes of a Buffer, with any key overridden."""

    def __init__(self, memory, **overrides):
        self.memory = memory
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (memory.nbytes,),
            "typestr": "|u1",
            "data": (memory.handle, False),
        } | overrides


class Dlpack:
    """Speaks DLPack alone for a Buffer."""

    def __init__(self, buffer):
        self.__dlpack__, self.__dlpack_device__ = buffer.__dlpack__, buffer.__dlpack_device__


class StreamKeyedPool:
    """Like torch's allocator, it gives a freed block at once to the handle that it came from."""

    def __init__(self, plain=False):
        self._plain, self._homes, self._free = plain, {}, {}

    @property
    def blocks(self):
        return len(self._homes)

    @property
    def in_use(self):
        return len(self._homes) - sum(map(len, self._free.values()))

    @property
    def bytes_in_use(self):
        cached = sum(size * len(free) for (size, _), free in self._free.items())
        return sum(size for size, _ in self._homes.values()) - cached

    @property
    def names(self):
        return len({stream for _, stream in self._free})

    def _take(self, size, stream):
        if size > 1 << 40:
            raise MemoryError("no room")
        if free := self._free.setdefault((size, stream), []):
            return free.pop()
        if self._plain:
            pointer = int(cuda.call("cuMemAlloc", size))
        else:
            pointer = cuda.RawBlock(stream or 1, size).handle
        self._homes[pointer] = size, stream
        return pointer

    def _give_back(self, pointer):
        self._free[self._homes[pointer]].append(pointer)

    def _trim(self):
        for (_, stream), free in self._free.items():
            while free and not self._plain:
                del self._homes[free[-1]]
                cuda.call("cuMemFreeAsync", free.pop(), stream or 1)

    def resource(self):
        return CallbackResource(0, self._take, self._give_back, self._trim)
