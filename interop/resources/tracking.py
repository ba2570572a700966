from typing import NamedTuple

from interop.resources.adaptor import ResourceAdaptor


class LiveBlock(NamedTuple):
    ptr: int
    size: int


class TrackingResource(ResourceAdaptor):
    """Records the blocks that `upstream` hands out through it."""

    def live(self) -> list[LiveBlock]:
        """The blocks that have not gone back upstream, oldest first."""
        return [LiveBlock(*block) for block in self._live()]
