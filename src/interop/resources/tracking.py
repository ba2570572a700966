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
    """Records the blocks that another resource hands out through it, and who asked for them.

    Args:
        upstream: The resource that has the memory.

    Examples:
        >>> mr = interop.TrackingResource(interop.default_resource())
        >>> buffer = mr.allocate(1024)
        >>> [block.size for block in mr.live()], mr.peak_bytes
        ([1024], 1024)
    """

    def __init__(self, upstream: MemoryResource) -> None:
        super().__init__(upstream, limit=None, tracing=True)
        _native.set_library_paths(sources.library_paths())
        trackers.add(self)

    def live(self) -> list[Block]:
        """List the blocks that have not gone back upstream.

        Returns:
            Each one's `ptr`, `size`, `library`, `source` and `stack`, oldest first.
        """
        return [_block(*block) for block in self._live()]

    def at_peak(self) -> sources.Sources:
        """Tell who had the memory when `live_bytes` reached `peak_bytes`.

        Returns:
            The `blocks` and `live` bytes of each `stack` and `library`. It prints as a table.
        """
        shares = self._at_peak()
        return sources.Sources.summed(
            (sources.line_of(s[0]).stack, s[1], s[2], s[3]) for s in shares
        )

    def timeline(self) -> list[Change]:
        """List the latest 100,000 allocations and frees.

        Returns:
            Each one's `seconds`, `freed`, `block` and `live_bytes`, oldest first.
        """
        return [
            Change(at, freed, _block(*block), live) for at, freed, block, live in self._changes()
        ]

    def plot(self, ax: Any = None) -> Any:
        """Draw live bytes over time, stacked by library.

        Args:
            ax: matplotlib's axes. By default, new ones.

        Returns:
            The axes.
        """
        from interop.resources import timeline

        return timeline.plot(self.timeline(), ax)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline in the Trace Event format, which ui.perfetto.dev opens.

        Args:
            path: The JSON file to write.
        """
        from interop.resources import timeline

        timeline.save_trace(self.timeline(), path)
