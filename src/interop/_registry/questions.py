"""Questions that are put to every library in use."""

from collections.abc import Iterator
from typing import Any

from interop import _native
from interop._registry import lookup


def stream_keeper(source: object, handle: int, device: int) -> object:
    """An object that keeps the stream `handle` alive for as long as it is held, or None.

    `source` is the object that gave the handle, or None for a bare one. Its own library is asked
    first, since another may have to make streams to answer.
    """
    own = lookup.library_of(type(source))
    for adapter in sorted(lookup.in_use(), key=lambda each: each.name != own):
        if adapter.keep_stream and (keeper := adapter.keep_stream(source, handle, device)):
            return keeper
    return None


def library_is_capturing(device: int) -> bool:
    return any(each.is_capturing and each.is_capturing(device) for each in lookup.in_use())


def library_hides_captures() -> bool:
    return any(each.hides_captures and each.hides_captures() for each in lookup.in_use())


def cai_reader_streams(device: int) -> list[tuple[Any, bool]]:
    """The streams that a reader may be on, and whether it ignores the one that we name."""
    return [
        (stream, each.ignores_named_stream)
        for each in lookup.in_use()
        if each.current_stream and (stream := each.current_stream(device)) is not None
    ]


def allocator_hooks(name: str) -> Iterator[tuple[str, Any]]:
    """That function of each library that has it."""
    for each in lookup.in_use():
        if each.allocator and (hook := getattr(each.allocator(), name, None)):
            yield each.name, hook


def own_pools() -> list[tuple[str, int, int]]:
    """(name, live, cached) for the libraries' own allocators."""
    return [pool for _, pools in allocator_hooks("own_pools") for pool in pools()]


def own_blocks() -> list[tuple[str, int, int, tuple[str, ...]]]:
    """(library, address, size, stack) for the blocks of their own that libraries are tracking."""
    return [
        (name, address, size, stack)
        for name, blocks in allocator_hooks("own_blocks")
        for address, size, stack in blocks()
    ]


def empty_caches() -> None:
    """Before we report that memory has run out."""
    if _native.cuda_is_running():
        for _, empty_cache in allocator_hooks("empty_cache"):
            empty_cache()
