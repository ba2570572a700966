"""What install(), as_resource() and report() need of a library."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

from interop import _native
from interop._registry.features import Feature
from interop.resources.base import MemoryResource
from interop.resources.default import Provider
from interop.resources.sources import Stack


class OwnAllocator(NamedTuple):
    """A library's own allocator, on which the other libraries can draw."""

    resource: Provider
    can_serve: Callable[[], bool]
    refuse_among: Callable[[Iterable[MemoryResource]], None]
    """Raises if one of the resources draws on it, since the library would then call itself."""
    record_stacks: Callable[[], None]


class AllocatorHooks(NamedTuple):
    install: Callable[[Provider, ExitStack], None] | None = None
    """Has it allocate from the provider, and puts what undoes that on the stack."""
    check_not_too_late: Callable[[], None] = lambda: None
    is_permanent: bool = False
    """Whether `install` cannot be undone. It must not fail after its check, and comes last."""
    uninstall: Callable[[], None] = lambda: None
    empty_cache: Callable[[], object] = lambda: None
    own_pools: Callable[[], Iterable[tuple[str, int, int]]] = tuple
    """The name, live bytes and cached bytes of each."""
    own_blocks: Callable[[], Iterable[tuple[int, int, Stack]]] = tuple
    """The address, size and stack of each block of its own that it is tracking."""
    as_resource: Callable[[Any], MemoryResource | None] = lambda _: None
    """Gives a resource that draws on the object, if that is one of the library's pools."""
    own_allocator: OwnAllocator | None = None


ALLOCATOR = Feature("allocator", AllocatorHooks())


def empty_caches() -> None:
    """Frees what the libraries have cached, before we report that memory has run out."""
    if _native.cuda_is_running():
        for hooks in ALLOCATOR.in_use():
            hooks.empty_cache()
