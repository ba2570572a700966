import ctypes
from collections import defaultdict
from ctypes import PYFUNCTYPE, c_int, c_size_t, c_void_p

from support import cuda

from cupy.cuda.stream import get_current_stream


class OutOfMemoryError(MemoryError):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, 0


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner = ptr, size, owner


class _Chunk:
    def __init__(self, mem, offset, size, arena):
        self.mem, self.size, self._arena = mem, size, arena

    arena = property(lambda self: self._arena)


class PooledMemory:
    __slots__ = ("_chunk", "pool", "ptr", "size")

    def __init__(self, chunk, pool):
        self._chunk, self.pool, self.ptr, self.size = chunk, pool, chunk.mem.ptr, chunk.size

    def __del__(self):
        if self.ptr:
            self._chunk.arena[self.size].append(self._chunk.mem)
            self.pool().used -= self.size


class SingleDeviceMemoryPool:
    def __init__(self):
        self._arenas, self.used, self.total = defaultdict(lambda: defaultdict(list)), 0, 0

    def _arena(self, stream):
        return self._arenas[stream]

    def malloc(self, size):
        arena = self._arena(get_current_stream().ptr)
        if not arena[size]:
            arena[size].append(UnownedMemory(int(cuda.call("cuMemAlloc", size)), size, None, 0))
            self.total += size
        self.used += size
        chunk = _Chunk(arena[size].pop(), 0, size, arena)
        return MemoryPointer(PooledMemory(chunk, lambda: self), 0)

    def used_bytes(self):
        return self.used

    def free_bytes(self):
        return self.total - self.used

    def free_all_blocks(self):
        pass


pool = SingleDeviceMemoryPool()


class CFunctionAllocatorMemory:
    def __init__(self, ptr, size, free):
        self.ptr, self.size, self._free = ptr, size, free

    def __del__(self):
        self._free(None, self.ptr, 0)


class CFunctionAllocator:
    def __init__(self, param, malloc, free, owner):
        self._param = ctypes.c_void_p(param)
        self._malloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int)(malloc)
        self._free = PYFUNCTYPE(None, c_void_p, c_void_p, c_int)(free)

    def malloc(self, size):
        pointer = self._malloc(self._param, size, 0)
        return MemoryPointer(CFunctionAllocatorMemory(pointer, size, self._free), 0)
