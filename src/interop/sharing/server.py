"""The exporter's thread, which keeps a share of each block for as long as an importer has it.

It also lets in the processes that load a channel's pickle. It makes no driver call of its own, only
those of any release.
"""

import array
import contextlib
import functools
import os
import secrets
import selectors
import socket
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from interop import _native
from interop._native import Buffer
from interop._util.cuda import call, driver
from interop.resources.device import pools
from interop.sharing import protocol


class _Importer:
    def __init__(self, connection: socket.socket, pid: int) -> None:
        self.connection = connection
        self.loans: dict[bytes, list[Buffer]] = {}
        # A killed process's socket may close while its kernels still run. This descriptor becomes
        # readable only once the process has gone, and its context with it.
        self.process: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self.process = os.pidfd_open(pid)


def _reply(importer: _Importer, descriptors: list[int]) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
    answer, ancillary = (protocol.LENT, [rights]) if descriptors else (protocol.GONE, [])
    importer.connection.sendmsg([answer], ancillary, socket.MSG_NOSIGNAL)


class Server:
    def __init__(self) -> None:
        # In the abstract namespace, so that it leaves no file behind.
        self.address = f"\0interop-{os.getpid()}-{secrets.token_hex(8)}"
        self._selector = selectors.DefaultSelector()
        self._listener = protocol.new_socket()
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._watch(self._listener.fileno(), self._accept)
        self._pools: dict[int, int] = {}  # a descriptor for each GPU
        self.channels: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
        """The queues of those that this process has pickled."""
        self._importers: set[_Importer] = set()
        threading.Thread(target=self._serve, name="interop sharing", daemon=True).start()

    def offer_pool(self, device: int) -> None:
        """The driver exports a pointer only after its pool."""
        if device not in self._pools:
            kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            exported = call("cuMemPoolExportToShareableHandle", pools[device, True], kind, 0)
            os.set_inheritable(exported, False)
            if self._pools.setdefault(device, exported) != exported:  # another thread was first
                os.close(exported)

    def _watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, handler)

    def _close(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        os.close(descriptor)

    def _serve(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if self._selector.get_map().get(key.fd) is key:  # unless another handler closed it
                    key.data()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # out of descriptors, so the caller stays in the queue
            return time.sleep(0.05)
        if (pid := protocol.peer_pid(connection)) is None:
            return connection.close()
        connection.setblocking(False)
        self._importers.add(importer := _Importer(connection, pid))
        self._watch(connection.fileno(), functools.partial(self._answer, importer))
        if importer.process is not None:
            self._watch(importer.process, functools.partial(self._dismiss, importer))

    def _answer(self, importer: _Importer) -> None:
        try:
            request = importer.connection.recv(protocol.REQUEST.size + 1)
        except (ConnectionResetError, BlockingIOError):  # its last requests are still to come
            return
        if len(request) != protocol.REQUEST.size:
            self._hang_up(importer)
            if not importer.loans or importer.process is None:
                self._dismiss(importer)
            return
        verb, name, device = protocol.REQUEST.unpack(request)
        if verb == protocol.OPEN:
            with contextlib.suppress(OSError):  # it has gone
                self._lend(importer, name, device)
        elif verb == protocol.JOIN:
            with contextlib.suppress(OSError):
                queue = self.channels.get(name)
                _reply(importer, queue.descriptors if queue else [])
        elif verb == protocol.CLOSE and name in importer.loans:
            importer.loans[name].pop()
            if not importer.loans[name]:
                del importer.loans[name]
        elif verb == protocol.BYE:
            self._dismiss(importer)

    def _lend(self, importer: _Importer, name: bytes, device: int) -> None:
        block = _native.find_named(name)
        if block is None or block.device_id != device:
            return _reply(importer, [])
        _reply(importer, [self._pools[device], _native.board_descriptor()])
        importer.loans.setdefault(name, []).append(block)

    def _hang_up(self, importer: _Importer) -> None:
        if importer.connection.fileno() >= 0:
            self._close(importer.connection.detach())

    def _dismiss(self, importer: _Importer) -> None:
        self._hang_up(importer)
        if importer.process is not None:
            self._close(importer.process)
        self._importers.discard(importer)
        importer.loans.clear()

    def leave_to_parent(self) -> None:
        """Closes a forked child's copies of the sockets, which would hide the parent's death."""
        for descriptor in self._pools.values():
            os.close(descriptor)
        self._selector.close()
        self._listener.close()
        for importer in self._importers:
            importer.connection.close()
            if importer.process is not None:
                os.close(importer.process)


running: Server | None = None
_starting = threading.Lock()


def start() -> Server:
    global running
    with _starting:
        running = running or Server()
        return running


def _forget_in_child() -> None:
    global running
    if running:
        running.leave_to_parent()
    running = None


os.register_at_fork(after_in_child=_forget_in_child)
