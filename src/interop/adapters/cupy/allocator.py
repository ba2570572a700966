"""CuPy allocating from us, and we from CuPy's pools."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import memory

from interop import _native
from interop._allocator.hooks import AllocatorHooks
from interop._native import OutOfMemoryError, Stream
from interop.resources.default import default_resource
from interop.resources.foreign import ForeignResource
from interop.resources.pinned import PinnedMemoryResource

_MEMORY_ALLOCATION_FAILED = 2  # cudaErrorMemoryAllocation


class CupyOutOfMemoryError(memory.OutOfMemoryError, OutOfMemoryError):
    _has_summary = True

    def __init__(self, size: int, message: str) -> None:
        super().__init__(size, 0)
        self.args = (size, message)

    def __str__(self) -> str:
        return self.args[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


def _out_of_memory(size: int, message: str) -> None:
    raise CupyOutOfMemoryError(size, message)


allocate = memory.CFunctionAllocator(*_native.cupy_hooks(_out_of_memory), None).malloc


class _PinnedMemory:
    def __init__(self, size: int) -> None:
        self._block = _native.allocate_settled(PinnedMemoryResource(), size, -1, "cupy")
        self.ptr, self.size = self._block.handle, size


def _allocate_pinned(size: int) -> Any:
    try:
        return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(size), 0)
    except OutOfMemoryError as error:
        # The one error after which CuPy falls back to a pageable copy.
        raise cupy.cuda.runtime.CUDARuntimeError(_MEMORY_ALLOCATION_FAILED) from error


def _also_freeing(pool: Any, free_ours: Callable[[], None]) -> Any:
    """A pool that is `pool` in all but free_all_blocks(). CuPy's own class cannot be changed."""
    is_freeing = False  # the installed resource may draw on this very pool

    def free_all_blocks(*args: Any, **kwargs: Any) -> None:
        nonlocal is_freeing
        if not is_freeing:
            is_freeing = True
            try:
                _native.drain()
                free_ours()
            finally:
                is_freeing = False
        pool.free_all_blocks(*args, **kwargs)

    members = {name: getattr(pool, name) for name in dir(pool) if not name.startswith("_")}
    members["free_all_blocks"] = staticmethod(free_all_blocks)
    return type(type(pool).__name__, (type(pool),), members)()


_replaced: list[Any] = []
_POOLS = {
    "get_default_memory_pool": lambda: default_resource().trim(),
    "get_default_pinned_memory_pool": lambda: PinnedMemoryResource().trim(),
}
_own_pool_getters = {name: getattr(cupy, name) for name in _POOLS}


def check_not_too_late() -> None:
    try:
        cupy.cuda.set_allocator(cupy.cuda.get_allocator())
    except ValueError:
        raise RuntimeError(
            "cannot install for CuPy inside using_allocator(). Call install() outside that block"
        ) from None


def install(_provider: object, undo: contextlib.ExitStack) -> None:
    """Has CuPy allocate from the default resource."""
    if cupy.cuda.get_allocator() is not allocate:
        _replaced[:] = [cupy.cuda.get_allocator()]
        cupy.cuda.set_allocator(allocate)
        undo.callback(uninstall)
        cupy.cuda.set_pinned_memory_allocator(_allocate_pinned)
        empty_cache()
        for name, free_ours in _POOLS.items():
            pool = _also_freeing(_own_pool_getters[name](), free_ours)
            setattr(cupy, name, functools.wraps(_own_pool_getters[name])(lambda pool=pool: pool))


def empty_cache() -> None:
    if _native.has_context():
        _own_pool_getters["get_default_memory_pool"]().free_all_blocks()


def uninstall() -> None:
    vars(cupy).update(_own_pool_getters)
    if cupy.cuda.get_allocator() is allocate:
        cupy.cuda.set_allocator(_replaced.pop())
        # CuPy has no way to ask which one it had.
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)


def own_pools() -> list[tuple[str, int, int]]:
    """Gives (name, live, cached) for the current GPU; CuPy keeps no total."""
    if not _native.has_context():
        return []
    pool = cupy.get_default_memory_pool()
    return [(f"CuPy's pool, GPU {_native.current_device()}", pool.used_bytes(), pool.free_bytes())]


class PoolResource(ForeignResource):
    """Draws on a cupy.cuda.MemoryPool or MemoryAsyncPool."""

    def __init__(self, pool: Any) -> None:
        super().__init__(None)
        self._pool = pool

    def _take(self, size: int, stream: Stream) -> tuple[int, Any]:
        with cupy.cuda.Device(self.device_id), stream.to_cupy():
            block = self._pool.malloc(size)
        return block.ptr, block

    def trim(self) -> None:
        with cupy.cuda.Device(self.device_id):
            self._pool.free_all_blocks()


def _as_resource(pool: Any) -> PoolResource | None:
    names = {base.__name__ for base in type(pool).__mro__}
    return PoolResource(pool) if names & {"MemoryPool", "MemoryAsyncPool"} else None


HOOKS = AllocatorHooks(
    install=install,
    check_not_too_late=check_not_too_late,
    uninstall=uninstall,
    empty_cache=empty_cache,
    own_pools=own_pools,
    as_resource=_as_resource,
)
