"""JAX can use no pool but the driver's default one, so we join it there."""

import contextlib
import functools
import os
import time
import warnings
from typing import Any

import jax

from interop import _native
from interop._allocator.hooks import AllocatorHooks
from interop._util.cuda import call, driver, relaxed_capture
from interop.adapters.jax import private
from interop.resources.device import draw_on_default_pool

_SETTINGS = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_is_installed = False
_pools: dict[int, Any] = {}


def check_not_too_late() -> None:
    if _is_installed:
        return
    has_chosen, _ = private.start.get()
    if getattr(private.bridge, has_chosen):
        raise RuntimeError(
            "too late to install for JAX: it has chosen its allocator. Call interop.install() "
            "before JAX's first array, and before jax.devices()"
        )


def install(_provider: object, _undo: contextlib.ExitStack) -> None:
    global _is_installed
    if _is_installed:
        return
    _, name = private.start.get()
    start = getattr(private.bridge, name)

    @functools.wraps(start)
    def start_on_pool(platform: str) -> Any:
        # Only afterwards, since JAX has the pool give up its idle memory at every synchronisation.
        client = start(platform)
        if platform == "cuda":
            try:
                for device in (each.local_hardware_id for each in client.local_devices()):
                    _pools[device] = draw_on_default_pool(device)
            except _native.CUDAError as error:  # JAX would take it for the lack of a GPU
                warnings.warn(f"JAX's pool is not shared: {error}", RuntimeWarning, stacklevel=2)
        return client

    os.environ.update(_SETTINGS)
    setattr(private.bridge, name, start_on_pool)
    _native.share_pools()
    _is_installed = True


def _bytes_in_use() -> int:
    used = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
    return sum(int(call("cuMemPoolGetAttribute", pool, used)) for pool in _pools.values())


def empty_cache() -> None:
    """Gives JAX time to free its arrays.

    A thread of JAX's frees a computation's arrays, a little after the GPU has finished it.
    """
    if not _pools:
        return
    with relaxed_capture():
        for _ in range(10):
            for device in _pools:
                _native.wait_for_gpu(device)
            before = _bytes_in_use()
            time.sleep(0.02)
            if _bytes_in_use() >= before:
                break
        for pool in _pools.values():
            call("cuMemPoolTrimTo", pool, 0)


def own_pools() -> list[tuple[str, int, int]]:
    has_started = private.has_started.get()
    if not has_started or not has_started():
        return []
    pools = []
    for device in jax.local_devices():
        if stats := device.memory_stats():
            live = stats["bytes_in_use"]
            cached = stats.get("pool_bytes", live) - live
            pools.append((f"JAX's pool, GPU {device.local_hardware_id}", live, cached))
    return pools


HOOKS = AllocatorHooks(
    install=install,
    check_not_too_late=check_not_too_late,
    is_permanent=True,
    empty_cache=empty_cache,
    own_pools=own_pools,
)
