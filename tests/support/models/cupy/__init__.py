"""A model of the parts of CuPy that interop touches, for machines with no GPU.

Like CuPy's, its pool gives a freed block at once to the stream that it was allocated on.
tests/gpu runs the same stories on the real library.
"""

import math
import os

import numpy as np

from cupy import _core as _core
from cupy import cuda

__version__ = os.environ.get("CUPY_MODEL", "14.2.0")


class ndarray:
    _c_contiguous, base = True, None

    def __init__(self, shape, dtype, data=None):
        self.shape, self.dtype = shape, np.dtype(dtype)
        self.data = data or cuda.get_allocator()(math.prod(shape) * self.dtype.itemsize)

    def view(self):
        return ndarray(self.shape, self.dtype, cuda.MemoryPointer(self.data.mem, 0))


def empty(size):
    return ndarray((size,), "uint8")


def get_default_memory_pool():
    return cuda.memory.pool


def get_default_pinned_memory_pool():
    return cuda.memory.pool
