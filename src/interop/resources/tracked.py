"""What a TrackingResource tells of its blocks."""

from typing import NamedTuple

from interop.resources import sources


class Block(NamedTuple):
    ptr: int
    size: int
    library: str
    source: str | None
    """The line that asked for it, as file:line. None on a thread that runs no Python."""

    @property
    def stack(self) -> sources.Stack:
        """That line and its callers."""
        return getattr(self.source, "stack", ())


class Change(NamedTuple):
    seconds: float
    """Since the resource was made."""
    freed: bool
    block: Block
    live_bytes: int
    """Of the block's library, after the change."""
