import os
import weakref
from typing import Any

from interop import _native
from interop.resources import sources
from interop.resources.adaptor import ResourceAdaptor
from interop.resources.base import MemoryResource
from interop.resources.tracked import Block, Change

trackers: "weakref.WeakSet[TrackingResource]" = weakref.WeakSet()


def _block(ptr: int, size: int, library: str, site: int) -> Block:
    return Block(ptr, size, library, sources.line_of(site) if site else None)


class TrackingResource(ResourceAdaptor):
    """Records the blocks that `upstream` hands out through it, and who asked for them."""

    def __init__(self, upstream: MemoryResource) -> None:
        super().__init__(upstream, limit=None, tracing=True)
        _native.set_library_paths(sources.library_paths())
        trackers.add(self)

    def live(self) -> list[Block]:
        """The blocks that have not gone back upstream, oldest first."""
        return [_block(*block) for block in self._live()]

    def at_peak(self) -> sources.Sources:
        """Who had the memory when `live_bytes` reached `peak_bytes`."""
        shares = self._at_peak()
        return sources.Sources.summed(
            (sources.line_of(s[0]).stack, s[1], s[2], s[3]) for s in shares
        )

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
