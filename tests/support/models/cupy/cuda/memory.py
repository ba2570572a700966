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


class PooledMemory:
    def __init__(self, ptr, size, home):
        self.ptr, self.size, self._home, self._pool = ptr, size, home, pool

    def __del__(self):
        self._home.append(self.ptr)
        self._pool.used -= self.size


class Pool:
    def __init__(self):
        self._free, self.used, self.total = defaultdict(list), 0, 0

    def malloc(self, size):
        home = self._free[get_current_stream().ptr, size]
        if not home:
            home.append(int(cuda.call("cuMemAlloc", size)))
            self.total += size
        self.used += size
        return MemoryPointer(PooledMemory(home.pop(), size, home), 0)

    def used_bytes(self):
        return self.used

    def free_bytes(self):
        return self.total - self.used

    def free_all_blocks(self):
        pass


pool = Pool()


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
