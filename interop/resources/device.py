from interop import _native
from interop.resources.base import MemoryResource

# The driver's pools, by GPU and by whether other processes can open them.
pools: dict[tuple[int, bool], int] = {}


def _create_pool(device: int, ipc_enabled: bool) -> None:
    from interop._runtime.cuda import call, driver, relaxed_capture

    properties = driver.CUmemPoolProps()
    properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    if ipc_enabled:
        kinds = driver.CUmemAllocationHandleType
        properties.handleTypes = kinds.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    attribute = driver.CUmemPool_attribute
    settings = {
        # Otherwise every synchronisation hands the free memory back.
        attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: driver.cuuint64_t(2**64 - 1),
        # Otherwise the driver may make one stream wait for another, in order to reuse a block.
        attribute.CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: 0,
    }
    with relaxed_capture():
        pool = call("cuMemPoolCreate", properties)
        try:
            for name, value in settings.items():
                call("cuMemPoolSetAttribute", pool, name, value)
            pools.setdefault((device, ipc_enabled), int(pool))  # another thread may have been first
        finally:
            if pools.get((device, ipc_enabled)) != int(pool):
                driver.cuMemPoolDestroy(pool)


class DeviceMemoryResource(MemoryResource):
    """GPU memory from a stream-ordered pool. All instances for one GPU share the pool.

    Those with `ipc_enabled` share a second pool, whose Buffers can `share()` their memory with
    other processes.
    """

    is_device_accessible = True
    is_stream_ordered = True

    def __init__(self, device_id: int | None = None, *, ipc_enabled: bool = False) -> None:
        self.device_id = device = _native.current_device(device_id)
        self._ipc_enabled = bool(ipc_enabled)
        if (device, self._ipc_enabled) not in pools:
            _create_pool(device, self._ipc_enabled)
        self._attach_pool(pools[device, self._ipc_enabled], device)

    @property
    def ipc_enabled(self) -> bool:
        return self._ipc_enabled
