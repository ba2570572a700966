"""What an op needs of NumPy."""

from typing import Any

import numpy as np

from interop._ops.hooks import OpHooks
from interop.adapters.numpy import ADAPTER, empty_in_order


def address(array: Any) -> int:
    return np.asarray(array).ctypes.data


def empty_like(_array: Any, shape: Any, dtype: Any) -> np.ndarray[Any, Any]:
    return np.empty(shape, dtype)


HOOKS = OpHooks(ADAPTER, empty_like, empty_in_order, address=address)
