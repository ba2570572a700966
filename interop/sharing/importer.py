"""SharedHandle.open()."""

import contextlib
import os
import socket
import threading
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from interop import _native
from interop._cuda import call, driver, relaxed_capture
from interop._layouts import Layout
from interop._native import Buffer, CleanupWarning, CUDAError, Stream
from interop.sharing import protocol, server

PATIENCE = 30.0  # seconds, for an exporter that is alive but does not answer
_RELEASED = (
    "has released the shared memory. Keep the Buffer, or the handle that share() returned, until "
    "every importer has opened it"
)


class _Exporter:
    """Another process, and what this one has mapped of its pool on one GPU."""

    def __init__(self, ticket: dict[str, Any]) -> None:
        self._address, self._pid, self._device = ticket["address"], ticket["pid"], ticket["device"]
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._pool: Any = None
        # The driver gives one address however often a block is imported, and does not count.
        self._mapped: Counter[int] = Counter()
        self._unanswered: list[bytes] = []

    @contextlib.contextmanager
    def _locked(self, stream: Stream) -> Iterator[None]:
        _native.pause_tasks()  # or a release on this thread would want the lock again
        try:
            with self._lock, _native.StreamContext(stream), relaxed_capture():
                try:
                    yield
                finally:
                    self._part_if_done()
        finally:
            _native.resume_tasks()

    def _part_if_done(self) -> None:
        if self._mapped:
            return
        pool, self._pool = self._pool, None
        if self._connection:
            with self._connection, contextlib.suppress(OSError):
                self._send(protocol.BYE, b"")
        self._connection = None
        self._unanswered.clear()
        if pool is not None:
            call("cuMemPoolDestroy", pool)

    def _connect(self) -> socket.socket:
        if self._connection is None:
            self._connection = connection = protocol.new_socket()
            connection.settimeout(PATIENCE)
            connection.connect(self._address)
            if protocol.peer_pid(connection) is None:
                raise BufferError("this handle was shared by another user's process")
        return self._connection

    def _send(self, verb: bytes, name: bytes, number: int = 0) -> None:
        request = protocol.REQUEST.pack(verb, name, self._device, number)
        self._connect().send(request, socket.MSG_NOSIGNAL)

    def _receive(self) -> tuple[bytes, list[int]]:
        answer, descriptors, _, _ = socket.recv_fds(self._connect(), 1, 2)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if not answer:
            raise ConnectionResetError
        return answer, descriptors

    def _ask(self, name: bytes, number: int) -> tuple[bytes, list[int]]:
        """An answer that an interrupted call left behind is read first, and its loan ended."""
        while self._unanswered:
            answer, descriptors = self._receive()
            late = self._unanswered.pop()
            for descriptor in descriptors:
                os.close(descriptor)
            if answer == protocol.LENT:
                self._send(protocol.CLOSE, late)
        self._send(protocol.OPEN, name, number)
        self._unanswered.append(name)
        answer, descriptors = self._receive()
        self._unanswered.pop()
        return answer, descriptors

    def _borrow(self, ticket: dict[str, Any]) -> list[int]:
        """The pool's descriptor and perhaps a signal's, which the caller closes."""
        who = f"the exporter, process {self._pid},"
        try:
            answer, descriptors = self._ask(ticket["name"], ticket["number"])
        except TimeoutError:
            raise TimeoutError(f"{who} did not answer within {PATIENCE:g} seconds") from None
        except ConnectionError:
            raise BufferError(f"{who} has gone, or is on another machine") from None
        if answer == protocol.GONE:
            raise BufferError(f"{who} {_RELEASED}")
        return descriptors

    def _map(self, pool: int, exported: bytes) -> int:
        if self._pool is None:
            kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            self._pool = call("cuMemPoolImportFromShareableHandle", pool, kind, 0)
        data = driver.CUmemPoolPtrExportData()
        data.reserved = exported
        base = int(call("cuMemPoolImportPointer", self._pool, data))
        self._mapped[base] += 1
        return base

    def _end_loan(self, name: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # it has gone, and needs no word
            self._send(protocol.CLOSE, name)

    def open(self, ticket: dict[str, Any], size: int, stream: Stream) -> Buffer:
        with self._locked(stream), contextlib.ExitStack() as closing:
            descriptors = self._borrow(ticket)
            for descriptor in descriptors:
                closing.callback(os.close, descriptor)
            try:
                if not descriptors:
                    raise OSError("out of file descriptors. Raise the limit, with `ulimit -n`")
                base = self._map(descriptors[0], ticket["exported"])
            except BaseException:
                self._end_loan(ticket["name"])
                raise
            loan = _Loan(self, ticket["name"], base, stream)
            span = Buffer.from_handle(base + ticket["offset"], size, owner=loan, stream=stream)
            for signal in descriptors[1:]:
                _native.await_signal(span, stream, signal, self._connect().fileno())
            return span

    def close(self, name: bytes, base: int, stream: Stream) -> None:
        with self._locked(stream):
            if self._mapped[base] == 1:
                call("cuMemFree", base)  # which must precede the exporter's free
            self._mapped -= Counter([base])
            self._end_loan(name)


class _Loan:
    """The owner of an opened Buffer's memory, and so let go only after its users' work."""

    def __init__(self, exporter: _Exporter, name: bytes, base: int, stream: Stream) -> None:
        self._end = exporter, name, base, stream

    def __del__(self) -> None:
        exporter, name, base, stream = self._end
        try:
            exporter.close(name, base, stream)
        except (CUDAError, OSError) as error:
            message = f"shared memory stays with this process until it ends: {error}"
            warnings.warn(message, CleanupWarning, stacklevel=1)


_exporters: "weakref.WeakValueDictionary[tuple[str, int], _Exporter]" = (
    weakref.WeakValueDictionary()
)
_exporters_lock = threading.Lock()


def _stream_for(ticket: dict[str, Any], stream: Any) -> Stream:
    """GPUs may be numbered otherwise here."""
    _native.require_gpu()
    uuids = [bytes(call("cuDeviceGetUuid", n).bytes) for n in range(_native.device_count())]
    if ticket["gpu"] not in uuids:
        raise BufferError(
            f"the shared memory is on GPU-{uuid.UUID(bytes=ticket['gpu'])}, which this process "
            "cannot see. Add it to CUDA_VISIBLE_DEVICES, or send the Buffer itself, by value"
        )
    device = uuids.index(ticket["gpu"])
    resolved = _native.resolve_stream(stream, device)
    if resolved.device_id != device:
        raise ValueError(
            f"the stream is on GPU {resolved.device_id} but the memory on GPU {device}"
        )
    if _native.is_capturing(resolved, device):
        raise BufferError("cannot open shared memory during a graph capture. Open it beforehand")
    return resolved


def _open_own(ticket: dict[str, Any], size: int, stream: Stream) -> Buffer:
    if (block := _native.find_published(ticket["name"])) is None:
        raise BufferError(f"this process {_RELEASED}")
    span = block.view(shape=size, offset=ticket["base"] + ticket["offset"] - block.handle)
    return _native.wrap(span, stream=stream)


def open_ticket(ticket: dict[str, Any], stream: Any) -> Buffer:
    layout, on = Layout.parse(ticket), _stream_for(ticket, stream)
    if not layout.span:
        return layout.over(Buffer.from_handle(0, 0, stream=on))
    if server.running and server.running.address == ticket["address"]:
        return layout.over(_open_own(ticket, layout.span, on))
    with _exporters_lock:
        exporter = _exporters.setdefault((ticket["address"], ticket["device"]), _Exporter(ticket))
    return layout.over(exporter.open(ticket, layout.span, on))
