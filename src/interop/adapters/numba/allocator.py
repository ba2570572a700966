"""Numba's external memory manager."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as bindings

from interop import _native
from interop._allocator.hooks import AllocatorHooks
from interop._native import Buffer, OutOfMemoryError
from interop._registry import lookup
from interop._util.cuda import call
from interop.adapters.numba import flavours, private
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource
from interop.resources.default import default_resource
from interop.resources.limit import LimitResource
from interop.resources.managed import ManagedMemoryResource
from interop.resources.pinned import PinnedMemoryResource

_Base: Any = object  # Numba's classes come after this one, in manager_class()


class _Manager(_Base):
    """Serves device arrays from interop.default_resource(), and pinned and managed ones too.

    Numba's base class keeps what we have no resource for: write-combined memory, host-attached
    managed memory, and pinning memory that exists already.
    """

    interface_version = 1
    _driver: Any
    _no_size: Any
    _out_of_memory: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Each block, with the Numba object that its arrays refer to only weakly, if there is one.
        self._blocks: dict[int, list[Any]] = {}
        self._deferred: list[Any] = []
        self._deferrals = 0  # read at every free, where Numba's is_disabled would cost a call
        self._keys = itertools.count()

    def initialize(self) -> None:
        if self.deallocations.memory_capacity == self._no_size:
            self.deallocations.memory_capacity = self._driver.driver.cuMemGetInfo()[1]

    @functools.cached_property
    def _device(self) -> int:
        return self.context.device.id

    @functools.cached_property
    def _weak_context(self) -> Any:
        return weakref.proxy(self.context)

    def _take(self, mr: MemoryResource | None, size: int) -> tuple[Buffer, int, Callable[[], None]]:
        try:
            block = _native.allocate_settled(mr, size, self._device, "numba")
        except OutOfMemoryError as error:
            code = bindings.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise self._out_of_memory(code, str(error)) from None
        key = next(self._keys)
        self._blocks[key] = [block]
        return block, key, functools.partial(self._give_back, key)

    def _give_back(self, key: int) -> None:
        entry = self._blocks.pop(key, None)  # gone already after reset()
        if self._deferrals:
            self._deferred.append(entry)
        elif entry:
            _native.release_settled(entry[0])

    def _take_shared(self, mr: MemoryResource, size: int, kind: Any, pointer_type: Any) -> Any:
        block, key, finalizer = self._take(mr, size)
        memory = kind(self._weak_context, pointer_type(block.handle), size, finalizer=finalizer)
        self._blocks[key].append(memory)
        return memory.own()

    def memalloc(self, size: int) -> Any:
        block, _, finalizer = self._take(None, size)
        pointer = bindings.CUdeviceptr(block.handle)
        return self._driver.MemoryPointer(self._weak_context, pointer, size, None, finalizer)

    def memhostalloc(
        self, size: int, mapped: bool = False, portable: bool = False, wc: bool = False
    ) -> Any:
        if wc or not size:
            return super().memhostalloc(size, mapped, portable, wc)
        # Ours is always portable.
        if mapped:
            return self._take_shared(PinnedMemoryResource(), size, self._driver.MappedMemory, int)
        block, _, finalizer = self._take(PinnedMemoryResource(), size)
        return self._driver.PinnedMemory(self._weak_context, block.handle, size, None, finalizer)

    def memallocmanaged(self, size: int, attach_global: bool) -> Any:
        if not attach_global or not size:
            return super().memallocmanaged(size, attach_global)
        mr = ManagedMemoryResource()
        return self._take_shared(mr, size, self._driver.ManagedMemory, bindings.CUdeviceptr)

    def get_memory_info(self) -> Any:
        """Gives the free and the total memory.

        Our cached memory counts as free, and a LimitResource as a smaller GPU.
        """
        free, total = self._driver.driver.cuMemGetInfo()
        places, _ = _native.usage()
        free += sum(cached for place, _, cached in places if place == f"GPU {self._device}")
        for layer in layers(default_resource(self._device)):
            if isinstance(layer, LimitResource):
                free = min(free, layer.max_bytes - layer.live_bytes)
                total = min(total, layer.max_bytes)
        return self._driver.MemoryInfo(free=min(free, total), total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        capable = bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
        if not call("cuPointerGetAttribute", capable, int(memory.handle)):
            raise BufferError(
                "Numba's IPC shares only memory from cuMemAlloc, and this is from a stream-ordered "
                "pool or the like. Install a resource that uses cuMemAlloc, such as "
                "interop.as_resource('torch') or a cupy.cuda.MemoryPool"
            )
        return super().get_ipc_handle(memory)

    def reset(self) -> None:
        """Frees Numba's blocks alone, and at once: its context may be about to be destroyed."""
        self._blocks.clear()
        self._deferred.clear()
        super().reset()
        if _native.cuda_is_running():
            _native.drain()

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        self._deferrals += 1
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._deferrals -= 1
            if not self._deferrals:
                self._deferred.clear()


def _driver(flavour: str) -> Any:
    return private.of(flavour).driver.get()


@functools.cache
def manager_class(flavour: str) -> Any:
    driver = _driver(flavour)
    error = type("NumbaOutOfMemoryError", (driver.CudaAPIError, OutOfMemoryError), {})
    bases = _Manager, driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager
    members = {"_driver": driver, "_out_of_memory": error, "__module__": __name__}
    members["_no_size"] = private.of(flavour).no_size.get()
    return type(driver.HostOnlyCUDAMemoryManager)("InteropNumbaManager", bases, members)


def __getattr__(name: str) -> Any:
    if name not in ("InteropNumbaManager", "NumbaOutOfMemoryError"):
        raise AttributeError(name)
    manager = manager_class(flavours.of(None))
    return manager if name == "InteropNumbaManager" else manager._out_of_memory


def _foreign_managers() -> list[tuple[int, Any]]:
    devices = (
        each for flavour in flavours.imported() for each in _driver(flavour).driver.devices.values()
    )
    return [
        (device.id, device.primary_context.memory_manager)
        for device in devices
        if device.primary_context is not None
        and not isinstance(device.primary_context.memory_manager, _Manager)
    ]


def check_not_too_late() -> None:
    if not flavours.installed():
        raise lookup.not_installed("numba", flavours.CLASSIC)
    for device, _ in _foreign_managers():
        raise RuntimeError(
            f"too late to install for Numba: it is already using GPU {device} with another "
            "memory manager. Call interop.install() before Numba's first use of the GPU, or "
            "set NUMBA_CUDA_MEMORY_MANAGER=interop.adapters.numba"
        )


def install(_provider: object, undo: contextlib.ExitStack) -> None:
    """Has Numba allocate from the default resource."""
    for flavour in flavours.installed():
        driver, name = _driver(flavour), private.of(flavour).manager.get()
        undo.callback(setattr, driver, name, getattr(driver, name))
        driver.set_memory_manager(manager_class(flavour))


def own_pools() -> list[tuple[str, int, int]]:
    pools = []
    for device, manager in _foreign_managers():
        names = private.of(flavours.of(manager))
        if type(manager) is names.own_manager and (pending := names.pending_bytes.get()):
            live = sum(memory.size for memory in list(manager.allocations.values()))
            cached = getattr(manager.deallocations, pending)
            pools.append((f"Numba's allocations, GPU {device}", live, cached))
    return pools


HOOKS = AllocatorHooks(install=install, check_not_too_late=check_not_too_late, own_pools=own_pools)
