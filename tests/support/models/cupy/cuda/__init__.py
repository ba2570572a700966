from contextlib import contextmanager
from contextlib import nullcontext as Device

from cupy.cuda import memory
from cupy.cuda.memory import MemoryPointer, UnownedMemory
from cupy.cuda.stream import ExternalStream, Stream, get_current_stream

__all__ = [
    "Device",
    "ExternalStream",
    "MemoryPointer",
    "Stream",
    "UnownedMemory",
    "get_current_stream",
    "memory",
]
_allocators = [memory.pool.malloc]


class MemoryHook:
    pass


def get_allocator():
    return _allocators[0]


def set_allocator(allocator):
    _allocators[0] = allocator


def set_pinned_memory_allocator(allocator):
    _allocators[1:] = [allocator]


@contextmanager
def using_allocator(allocator):
    before, _allocators[0] = _allocators[0], allocator
    try:
        yield
    finally:
        _allocators[0] = before
