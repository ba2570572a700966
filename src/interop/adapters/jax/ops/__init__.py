"""What an op needs of JAX. The rest of this folder is imported on first use."""

import functools
from importlib import import_module
from typing import Any

import jax

from interop._ops.hooks import OpHooks
from interop.adapters.jax import ADAPTER, dtypes, is_traced, private


def empty_like(array: Any, shape: Any, dtype: Any) -> Any:
    dtypes.require_unnarrowed(dtype)
    if is_traced(array) or not array.committed:
        return jax.numpy.empty(shape, dtype)
    is_split = len(array.devices()) > 1
    if is_split and shape != array.shape:
        raise ValueError("a sharded JAX array does not say how to shard another shape")
    return jax.numpy.empty(shape, dtype, device=array.sharding)


@functools.cache
def _calling() -> Any:
    private.op_parts.get()
    return import_module(f"{__name__}.calling")


HOOKS = OpHooks(
    ADAPTER,
    empty_like=empty_like,
    number_like=lambda _array, value, dtype: dtype.type(value),
    call_op=lambda *call: _calling().call(*call),
    is_traced=is_traced,
)
