"""JAX on the driver's default pool. The driver moves idle memory between that pool and ours."""

import contextlib
import functools
import os
import warnings
from typing import Any

import jax

from interop import _native
from interop._runtime.cuda import call, driver, relaxed_capture

_SETTINGS = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_bridge = jax._src.xla_bridge
_is_installed = False
_pools: list[Any] = []


def check_not_too_late() -> None:
    if _is_installed:
        return
    if not hasattr(_bridge, "_plugins_registered") or not hasattr(_bridge, "_init_backend"):
        raise RuntimeError(f"cannot install for JAX {jax.__version__}: it starts in an unknown way")
    if _bridge._plugins_registered:
        raise RuntimeError(
            "too late to install for JAX: it has chosen its allocator. Call interop.install() "
            "before JAX's first array, and before jax.devices()"
        )


def _keep_idle_memory(client: Any) -> None:
    """JAX has the pool give it back at every synchronisation, which makes each step slow."""
    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    for device in client.local_devices():
        with relaxed_capture():
            pool = call("cuDeviceGetDefaultMemPool", device.local_hardware_id)
            call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(2**64 - 1))
        _pools.append(pool)


def install(_provider: object, _undo: contextlib.ExitStack) -> None:
    global _is_installed
    if _is_installed:
        return
    start = _bridge._init_backend

    @functools.wraps(start)
    def start_on_pool(platform: str) -> Any:
        client = start(platform)
        if platform == "cuda":
            try:
                _keep_idle_memory(client)
            except _native.CUDAError as error:  # JAX would take it for the lack of a GPU
                warnings.warn(f"JAX's pool will be slow: {error}", RuntimeWarning, stacklevel=2)
        return client

    os.environ.update(_SETTINGS)
    _bridge._init_backend = start_on_pool
    _native.share_pools()
    _is_installed = True


def empty_cache() -> None:
    with relaxed_capture():
        for pool in _pools:
            call("cuMemPoolTrimTo", pool, 0)


def own_pools() -> list[tuple[str, int, int]]:
    if not _bridge.backends_are_initialized():
        return []
    pools = []
    for device in jax.local_devices():
        if stats := device.memory_stats():
            live = stats["bytes_in_use"]
            cached = stats.get("pool_bytes", live) - live
            pools.append((f"JAX's pool, GPU {device.local_hardware_id}", live, cached))
    return pools
