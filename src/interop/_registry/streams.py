"""What the native module asks about the streams of every library in use."""

from typing import Any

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
