"""Ways to cut an array that work in NumPy and CuPy alike."""

import numpy as np

import interop


def base():
    return np.arange(24, dtype=np.float32).reshape(2, 3, 4).copy()


LAYOUTS = {
    "contiguous": lambda a: a,
    "transposed": lambda a: a.T,
    "offset": lambda a: a[1],
    "pitched": lambda a: a[:, :, 1:3],
    "stepped": lambda a: a[:, ::2, ::2],
    "reversed": lambda a: a.ravel()[::-1],
    "partly reversed": lambda a: a[:, ::-1],
    "reversed length 1": lambda a: a[:1][::-1],
    "length 1": lambda a: a[:, 1:2],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (5, 4)),
    "0-d": lambda a: a[1, 1, 1, ...],
    "empty": lambda a: a[:, :0],
}


def on_gpu(array, cut=lambda a: a, mr=None):
    """The array in memory from `mr` or the default pool, and the view of it that `cut` takes."""
    whole, part = interop.empty(array.shape, array.dtype, mr=mr), cut(array)
    whole.copy_from(array)
    offset = part.ctypes.data - array.ctypes.data
    return whole, whole.view(shape=part.shape, strides=part.strides, offset=offset)
