"""What an importer and an exporter say over their socket.

An importer keeps one connection to each exporter from which it has memory. It sends OPEN for a
block's secret name, and is answered GONE, or LENT with the descriptors of the pool and of the board
(see core/block/signals.h). Each LENT is matched by one CLOSE, once the importer has unmapped the
block. BYE says that nothing is mapped any more. Without it, loans end when the importer's process
does.

JOIN has a channel's secret name, and is answered GONE, or LENT with that channel's descriptors.
"""

import os
import socket
import struct

OPEN, CLOSE, BYE, JOIN = b"O", b"C", b"B", b"J"
LENT, GONE = b"L", b"G"
NAME_BYTES = 16
# Verb, the block's name, and the GPU in the exporter's numbering.
REQUEST = struct.Struct(f"c{NAME_BYTES}si")


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def peer_pid(connection: socket.socket) -> int | None:
    """Gives the id of the process at the other end, or None if it is another user's."""
    credentials = struct.Struct("iII")
    answer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    pid, uid, _ = credentials.unpack(answer)
    return pid if uid == os.geteuid() else None
