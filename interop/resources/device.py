from typing import Any

from interop import _native
from interop.resources.base import MemoryResource

_pools: dict[int, int] = {}


def checked(result: tuple[Any, ...], call: str) -> Any:
    """The value in what a cuda-bindings function returned, or its error."""
    status, *values = result
    if status:
        error = _native.CUDAError(f"{call} failed with {status.name}")
        error.code = int(status)
        raise error
    return values[0] if values else None


def _create_pool(device: int) -> None:
    from cuda.bindings import driver

    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    attribute = driver.CUmemPool_attribute
    settings = {
        # Otherwise every synchronisation hands the free memory back.
        attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: driver.cuuint64_t(2**64 - 1),
        # Otherwise the driver may make one stream wait for another, in order to reuse a block.
        attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: 0,
    }
    exchange = driver.cuThreadExchangeStreamCaptureMode
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(exchange(relaxed), "cuThreadExchangeStreamCaptureMode")
    pool = None
    try:
        pool = checked(driver.cuMemPoolCreate(properties), "cuMemPoolCreate")
        for name, value in settings.items():
            checked(driver.cuMemPoolSetAttribute(pool, name, value), "cuMemPoolSetAttribute")
        if _pools.setdefault(device, int(pool)) == int(pool):  # another thread may have been first
            pool = None
    finally:
        if pool is not None:
            driver.cuMemPoolDestroy(pool)
        exchange(mode)


class DeviceMemoryResource(MemoryResource):
    """GPU memory from a stream-ordered pool. All instances for one GPU share the pool."""

    is_device_accessible = True
    is_stream_ordered = True

    def __init__(self, device_id: int | None = None) -> None:
        self.device_id = device = _native.current_device(device_id)
        if device not in _pools:
            _create_pool(device)
        self._attach_pool(_pools[device], device)
