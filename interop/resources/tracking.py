import os
import sys
import weakref
from typing import Any, NamedTuple

from interop.resources.adaptor import ResourceAdaptor
from interop.resources.base import MemoryResource

trackers: "weakref.WeakSet[TrackingResource]" = weakref.WeakSet()

_PACKAGES = ("interop", "cupy", "cupyx", "numba", "numba_cuda", "torch")


def is_library_file(path: str) -> bool:
    """Whether a frame in this file is passed over in search of the line that allocates."""
    modules = (sys.modules.get(name) for name in _PACKAGES)
    folders = (folder for module in modules for folder in getattr(module, "__path__", ()))
    return os.path.basename(path) == "contextlib.py" or path.startswith(
        tuple(folder + os.sep for folder in folders)
    )


class Block(NamedTuple):
    ptr: int
    size: int
    library: str
    source: str | None
    """The line that asked for it, as file:line. None if torch's allocator hook asked."""


class Change(NamedTuple):
    seconds: float
    """Since the resource was made."""
    freed: bool
    block: Block
    live_bytes: int
    """Of the block's library, after the change."""


def _block(ptr: int, size: int, library: str, site: tuple[str, int] | None) -> Block:
    return Block(ptr, size, library, site and f"{site[0]}:{site[1]}")


class TrackingResource(ResourceAdaptor):
    """Records the blocks that `upstream` hands out through it, and who asked for them."""

    def __init__(self, upstream: MemoryResource) -> None:
        super().__init__(upstream, limit=None, tracing=True)
        trackers.add(self)

    def live(self) -> list[Block]:
        """The blocks that have not gone back upstream, oldest first."""
        return [_block(*block) for block in self._live()]

    def timeline(self) -> list[Change]:
        """The latest 100,000 allocations and frees, oldest first."""
        return [
            Change(at, freed, _block(*block), live) for at, freed, block, live in self._changes()
        ]

    def plot(self, ax: Any = None) -> Any:
        """Draws live bytes over time, stacked by library, on matplotlib axes that it returns."""
        from interop.resources import timeline

        return timeline.plot(self.timeline(), ax)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the timeline in the Trace Event format, which ui.perfetto.dev opens."""
        from interop.resources import timeline

        timeline.save_trace(self.timeline(), path)
