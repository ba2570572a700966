"""An importer's connection to one exporter."""

import contextlib
import os
import socket

from interop.sharing import protocol

PATIENCE = 30.0  # seconds, for an exporter that is alive but does not answer
RELEASED = (
    "has released the shared memory. Keep the Buffer, or the handle that share() returned, until "
    "every importer has opened it"
)


class Client:
    """Connects when first used. Not for two threads at once."""

    def __init__(self, address: str, pid: int, device: int) -> None:
        self._address, self._device = address, device
        self._who = f"the exporter, process {pid},"
        self._connection: socket.socket | None = None
        self._unanswered: bytes | None = None

    def _connect(self) -> socket.socket:
        if self._connection is None:
            self._connection = connection = protocol.new_socket()
            connection.settimeout(PATIENCE)
            connection.connect(self._address)
            if protocol.peer_pid(connection) is None:
                raise BufferError("this was shared by another user's process")
        return self._connection

    def fileno(self) -> int:
        return self._connect().fileno()

    def _send(self, verb: bytes, name: bytes) -> None:
        request = protocol.REQUEST.pack(verb, name, self._device)
        self._connect().send(request, socket.MSG_NOSIGNAL)

    def _receive(self) -> tuple[bytes, list[int]]:
        answer, descriptors, _, _ = socket.recv_fds(self._connect(), 1, 3)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if not answer:
            raise ConnectionResetError
        return answer, descriptors

    def _ask(self, verb: bytes, name: bytes) -> tuple[bytes, list[int]]:
        """An answer that an interrupted call left behind is read first, and its loan ended."""
        if self._unanswered is not None:
            answer, descriptors = self._receive()
            late, self._unanswered = self._unanswered, None
            for descriptor in descriptors:
                os.close(descriptor)
            if answer == protocol.LENT:
                self._send(protocol.CLOSE, late)
        self._send(verb, name)
        self._unanswered = name
        answer, descriptors = self._receive()
        self._unanswered = None
        return answer, descriptors

    def borrow(
        self, name: bytes, verb: bytes = protocol.OPEN, if_gone: str = RELEASED
    ) -> list[int]:
        """Gives the answer's descriptors, which the caller closes."""
        try:
            answer, descriptors = self._ask(verb, name)
        except TimeoutError:
            raise TimeoutError(f"{self._who} did not answer within {PATIENCE:g} seconds") from None
        except ConnectionError:
            raise BufferError(f"{self._who} has gone, or is on another machine") from None
        if answer == protocol.GONE:
            raise BufferError(f"{self._who} {if_gone}")
        if len(descriptors) < (3 if verb == protocol.JOIN else 2):
            for descriptor in descriptors:
                os.close(descriptor)
            self.give_back(name)
            raise OSError("out of file descriptors. Raise the limit, with `ulimit -n`")
        return descriptors

    def give_back(self, name: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # it has gone, and needs no word
            self._send(protocol.CLOSE, name)

    def part(self) -> None:
        """Leaves the exporter. Call it only once nothing is mapped."""
        if self._connection:
            with self._connection, contextlib.suppress(OSError):
                self._send(protocol.BYE, b"")
        self._connection = None
        self._unanswered = None


def descriptors_of_channel(address: str, pid: int, name: bytes) -> list[int]:
    dropped = "has dropped the channel. Keep it until the other process has loaded its pickle"
    try:
        return (client := Client(address, pid, 0)).borrow(name, protocol.JOIN, dropped)
    finally:
        client.part()
