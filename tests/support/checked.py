"""What the small programs that run under `interop check` are written with."""

import ctypes

import numpy as np

from support import cuda
from support.cuda import call

SIZE = 1 << 16
cuda.prepare()
a, b = (int(call("cuStreamCreate", 1)) for _ in "ab")


def device(size=SIZE):
    return int(call("cuMemAlloc", size))


def _array_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(address)))


def pinned(size=SIZE):
    return _array_at(call("cuMemHostAlloc", size, 0), size)


def managed(size=SIZE):
    return _array_at(call("cuMemAllocManaged", size, 1), size)


def fill(stream, address, size=64, value=1):
    call("cuMemsetD8Async", address, value, size, stream)


def copy(stream, target, source, size=None):
    """Each end is an address or a host array."""
    ends = target, source
    size = size or next((end.nbytes for end in ends if hasattr(end, "nbytes")), 64)
    target, source = (end if isinstance(end, int) else end.ctypes.data for end in ends)
    call("cuMemcpyAsync", target, source, size, stream)


def record(stream):
    event = call("cuEventCreate", 0)
    call("cuEventRecord", event, stream)
    return event


def wait(stream, other):
    call("cuStreamWaitEvent", stream, record(other), 0)


class Kernel:
    """Its arguments are 64-bit numbers, or lists of them for structs."""

    def __init__(self, name, ptx):
        self.module = call("cuModuleLoadData", ptx.encode() + b"\0")
        self.function = call("cuModuleGetFunction", self.module, name.encode())

    def __call__(self, stream, *arguments):
        values = [np.array(each, "i8") for each in arguments]
        pointers = np.array([each.ctypes.data for each in values], "u8")
        call("cuLaunchKernel", self.function, *[1] * 6, 0, stream, pointers.ctypes.data, 0)


def opaque(name, parameters):
    """A kernel of which only the name is known."""
    return Kernel(name, f".entry {name}({', '.join(['.param .u64 p'] * parameters)})")
