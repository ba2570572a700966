"""What Buffer.share() returns."""

import pickle
from typing import Any, Self

from interop._native import Buffer

VERSION = 1


class SharedHandle:
    """Opens a Buffer's memory in any process of the same user on this machine. Picklable.

    The handle that `share()` returned co-owns the memory until it is closed or dropped. A copy that
    came through pickle owns nothing: the exporter must keep the memory until that one is opened.

    The exporter answers on an abstract Unix socket, from a thread that its first `share()` starts.
    It lends a block only to a process that presents the handle's 128-bit secret. It keeps three
    file descriptors, one for each GPU, and two for each importer that has memory open. An importer
    keeps one for each exporter, and one for each `open` whose producer is still at work.
    """

    def __init__(self, ticket: dict[str, Any], share: Buffer | None = None) -> None:
        if not isinstance(ticket, dict):
            raise TypeError("a SharedHandle comes from buffer.share()")
        if ticket.get("version") != VERSION:
            raise pickle.UnpicklingError(
                f"this SharedHandle has format {ticket.get('version')!r}, not {VERSION}. "
                "Run the same release of interop in both processes"
            )
        self._ticket: dict[str, Any] | None = ticket
        self._share = share

    def _open_ticket(self) -> dict[str, Any]:
        if self._ticket is None:
            raise ValueError("the SharedHandle is closed")
        return self._ticket

    def open(self, stream: Any = None) -> Buffer:
        """Open the shared memory. It may be opened many times, and by many processes.

        Args:
            stream: Waits, on the GPU, for the work that was queued before `share()`, and becomes
                the recorded stream. By default, the legacy default stream.

        Returns:
            A Buffer. The exporter keeps the memory until this one's users have finished.

        Raises:
            BufferError: If the exporter has gone, or has released the memory.
            TimeoutError: If the exporter is stopped, or keeps the GIL for 30 seconds.

        Examples:
            >>> mr = interop.DeviceMemoryResource(ipc_enabled=True)
            >>> with interop.zeros(4, "int32", mr=mr).share() as handle:
            ...     handle.open().shape
            (4,)
        """
        from interop.sharing import importer

        return importer.open_ticket(self._open_ticket(), stream)

    def close(self) -> None:
        """Drop this object's share of the memory. May be repeated."""
        self._ticket = self._share = None

    def __enter__(self) -> Self:
        self._open_ticket()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedHandle, (self._open_ticket(),)

    def __repr__(self) -> str:
        if (ticket := self._ticket) is None:
            return "<interop.SharedHandle, closed>"
        return f"<interop.SharedHandle {tuple(ticket['shape'])} from process {ticket['pid']}>"
