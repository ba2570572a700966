"""torch allocating from us, and we from torch's caching allocator."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from interop import _native
from interop._allocator.hooks import AllocatorHooks, OwnAllocator
from interop._util.imports import tolerating
from interop.adapters.torch import private
from interop.adapters.torch.allocator import statistics
from interop.adapters.torch.streams import pooled_streams
from interop.resources import sources
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource
from interop.resources.callback import CallbackResource
from interop.resources.default import Provider

_HOOKS = _native.torch_hooks()
_NO_GPU = f"torch {torch.__version__} cannot use the GPU. Install a CUDA build"
# Set once torch allocates through our hooks, which is for good.
_provider: Provider | None = None
_scopes: list[MemoryResource] = []
_records_stacks = False


class TorchResource(CallbackResource):
    """Draws on torch's caching allocator, whose statistics and limit then cover these blocks."""

    def __init__(self, device_id: int) -> None:
        raw_take = private.allocate

        def take(size: int, stream: int) -> int:
            if private.current_device() == device_id:
                return raw_take(size, stream)
            return torch.cuda.caching_allocator_alloc(size, device_id, stream)

        super().__init__(
            device_id,
            raw_take if _native.device_count() == 1 else take,
            private.deallocate,
            torch.cuda.empty_cache,
            torch.OutOfMemoryError,
        )


@functools.cache
def resource(device: int) -> MemoryResource:
    if not torch.cuda.is_available():
        raise RuntimeError(_NO_GPU)
    torch.cuda.init()
    return TorchResource(device)


def is_cuda_build() -> bool:
    return torch.version.cuda is not None


def is_ours() -> bool:
    return _provider is not None


def can_serve() -> bool:
    return _provider is None and torch.cuda.is_available()


def refuse_own_allocator(resources: Iterable[MemoryResource]) -> None:
    if any(isinstance(layer, TorchResource) for layer in resources):
        raise ValueError("torch cannot allocate from its own allocator. Use DeviceMemoryResource")


def check_not_too_late() -> None:
    if not is_cuda_build():
        raise RuntimeError(_NO_GPU)
    if _provider is not None:
        return
    private.custom_allocator.get()
    private.replacing_allocator.get()
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "too late to install for torch: it has started CUDA with its own allocator. Call "
            "interop.install() before torch's first use of the GPU, or leave 'torch' out of "
            "`libraries` to put the others on torch's allocator"
        )
    if torch.cuda.get_allocator_backend() == "pluggable":
        raise RuntimeError(
            "too late to install for torch: its allocator can be replaced once, and has been. "
            "Remove the other call of change_current_allocator()"
        )


def install(provider: Provider, _undo: contextlib.ExitStack) -> None:
    global _provider
    if _provider is None:
        allocator = private.custom_allocator.get()(
            _HOOKS["allocate_installed"], _HOOKS["deallocate_installed"]
        )
        allocator.set_record_stream_fn(_HOOKS["record_stream"])
        allocator.set_reset_fn(_HOOKS["empty_cache"])
        torch.cuda.change_current_allocator(private.replacing_allocator.get()[0](allocator))
    is_first, _provider = _provider is None, provider
    _native.forget_torch_resources()
    if is_first:
        with tolerating("keep torch's memory statistics"):
            statistics.stand_in()


def resource_for_torch(device: int) -> MemoryResource:
    """Gives the resource that serves torch. It is asked at torch's first allocation on each GPU."""
    assert _provider is not None
    pooled_streams(device)
    return _provider(device)


@functools.cache
def _scoped_allocator() -> Any:
    return private.custom_allocator.get()(_HOOKS["allocate_scoped"], _HOOKS["deallocate"])


@contextlib.contextmanager
def scoped_pool(mr: MemoryResource) -> Iterator[Any]:
    if not isinstance(mr, MemoryResource):
        raise TypeError(f"expected an interop.MemoryResource, not {type(mr).__name__}")
    if not mr.is_device_accessible:
        raise ValueError(f"a {type(mr).__name__} serves no GPU, so torch cannot draw on it")
    if _provider is not None:
        raise RuntimeError("torch has no MemPools once install() has replaced its allocator")
    refuse_own_allocator(layers(mr))
    torch.cuda.init()
    with torch.cuda.device(mr.device_id):
        pooled_streams(torch.cuda.current_device())
        pool = torch.cuda.MemPool(_scoped_allocator())
    outer = _native.swap_scoped_resource(mr)
    _scopes.append(mr)
    try:
        with torch.cuda.use_mem_pool(pool, mr.device_id):
            yield pool
    finally:
        _scopes.pop()
        _native.swap_scoped_resource(outer)


def _when_cuda_starts(action: Callable[[], None]) -> None:
    if call_later := private.when_cuda_starts.get():
        call_later(action)


def limit_own_allocator(max_bytes: int) -> None:
    """Limits torch's own allocator on every GPU, from when torch starts CUDA."""

    def apply() -> None:
        for device in range(torch.cuda.device_count()):
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(max_bytes / total, 1.0), device)

    _when_cuda_starts(apply)


def _has_own_cache() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() != "pluggable"


def empty_cache() -> None:
    """Empties torch's cache.

    Behind a MemPool, torch has its allocator locked, and empties the cache by itself.
    """
    if _has_own_cache() and not _scopes:
        torch.cuda.empty_cache()


def record_stacks() -> None:
    """Has torch's own allocator record its tensors' stacks, from when torch starts CUDA."""

    def start() -> None:
        global _records_stacks
        if torch.cuda.get_allocator_backend() == "native" and (history := private.history.get()):
            is_recording, record = history
            if not is_recording():  # the program's own settings stay
                record("state", "state", "python")
            _records_stacks = True

    _when_cuda_starts(start)


def own_blocks() -> Iterator[tuple[int, int, sources.Stack]]:
    libraries = sources.library_paths()
    for segment in torch.cuda.memory_snapshot() if _records_stacks else ():
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                lines = (
                    f"{frame['filename']}:{frame['line']}" for frame in block.get("frames", ())
                )
                stack = tuple(line for line in lines if not line.startswith(libraries))
                yield block["address"], block["requested_size"], stack[: _native.STACK_DEPTH]


def own_peak() -> int:
    devices = range(torch.cuda.device_count()) if _has_own_cache() else ()
    return sum(map(torch.cuda.max_memory_allocated, devices))


def own_pools() -> list[tuple[str, int, int]]:
    if not _has_own_cache():
        return []
    pools = []
    for device in range(torch.cuda.device_count()):
        live, reserved = torch.cuda.memory_allocated(device), torch.cuda.memory_reserved(device)
        pools.append((f"torch's allocator, GPU {device}", live, reserved - live))
    return pools


HOOKS = AllocatorHooks(
    install=install,
    check_not_too_late=check_not_too_late,
    is_permanent=True,
    empty_cache=empty_cache,
    own_pools=own_pools,
    own_blocks=own_blocks,
    own_allocator=OwnAllocator(resource, can_serve, refuse_own_allocator, record_stacks),
)
