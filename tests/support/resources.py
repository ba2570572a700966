"""Resources as users would write them."""

import interop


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
