import warnings
from typing import Any

from interop import _native
from interop.resources.base import MemoryResource

# The driver's pools, by GPU and by whether other processes can open them.
pools: dict[tuple[int, bool], int] = {}


def _grant_peers(pool: Any, device: int) -> None:
    """Lets the other GPUs use a pool's memory.

    cudaDeviceEnablePeerAccess, which is all that the libraries call, does nothing for a pool.
    """
    from interop._util.cuda import call, driver

    for peer in range(_native.device_count()):
        if peer == device or not call("cuDeviceCanAccessPeer", peer, device):
            continue
        grant = driver.CUmemAccessDesc()
        grant.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        grant.location.id = peer
        grant.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        try:
            call("cuMemPoolSetAccess", pool, [grant], 1)
        except _native.CUDAError as error:  # a GPU can have only so many peers
            message = f"kernels on GPU {peer} cannot use interop's memory on GPU {device}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _has_pools(device: int) -> bool:
    from interop._util.cuda import call, driver

    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
    return bool(call("cuDeviceGetAttribute", attribute, device))


def _create_pool(device: int, ipc_enabled: bool) -> None:
    from interop._util.cuda import call, driver, relaxed_capture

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
            _grant_peers(pool, device)
            pools.setdefault((device, ipc_enabled), int(pool))  # another thread may have been first
        finally:
            if pools.get((device, ipc_enabled)) != int(pool):
                driver.cuMemPoolDestroy(pool)


def draw_on_default_pool(device: int) -> Any:
    """Moves the GPU's resources to the driver's default pool, for a library that is tied to it.

    The driver passes memory from one pool to another only once the host has seen its free finish.
    Within a pool, a stream can wait for that.
    """
    from interop._util.cuda import call, driver, relaxed_capture

    threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    with relaxed_capture():
        pool = call("cuDeviceGetDefaultMemPool", device)
        call("cuMemPoolSetAttribute", pool, threshold, driver.cuuint64_t(2**64 - 1))
        _grant_peers(pool, device)
        if (former := pools.setdefault((device, False), int(pool))) != int(pool):
            _native.replace_pool(former, int(pool), device)
            pools[device, False] = int(pool)
            call("cuMemPoolSetAttribute", former, threshold, driver.cuuint64_t(0))
            call("cuMemPoolTrimTo", former, 0)
    return pool


class DeviceMemoryResource(MemoryResource):
    """GPU memory from a stream-ordered pool. All instances for one GPU share the pool.

    In front of it, up to 256 MiB of freed blocks of up to 32 MiB are kept, by stream. A GPU that
    has no pools gets a cache of plain allocations.

    Args:
        device_id: The GPU. By default, the current one.
        ipc_enabled: Whether to use a second pool, whose Buffers can `share()` their memory with
            other processes.

    Examples:
        >>> interop.DeviceMemoryResource(0).allocate("1KiB").nbytes
        1024
    """

    is_device_accessible = True
    is_stream_ordered = True

    def __init__(self, device_id: int | None = None, *, ipc_enabled: bool = False) -> None:
        self.device_id = device = _native.current_device(device_id)
        self._ipc_enabled = bool(ipc_enabled)
        if (device, self._ipc_enabled) not in pools:
            if not _has_pools(device):
                self._serve_without_pool(device)
                return
            _create_pool(device, self._ipc_enabled)
        self._attach_pool(pools[device, self._ipc_enabled], device)

    def _serve_without_pool(self, device: int) -> None:
        if self._ipc_enabled:
            raise _native.CUDAError(f"GPU {device} has no memory pools, which ipc_enabled needs")
        self.is_stream_ordered = False
        self._attach_unpooled(device)

    @property
    def ipc_enabled(self) -> bool:
        return self._ipc_enabled
