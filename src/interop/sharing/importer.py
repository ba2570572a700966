"""SharedHandle.open()."""

import contextlib
import os
import threading
import time
import uuid
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from interop import _native
from interop._arrays.layouts import Layout
from interop._native import Buffer, CleanupWarning, CUDAError, Stream
from interop._util.cleanup import pausing_releases
from interop._util.cuda import call, driver, export_data, relaxed_capture, uuid_of
from interop.sharing import server
from interop.sharing.client import RELEASED, Client

# In seconds. To import a pool takes far longer than to open one more block of it.
_LINGER = 0.5


class _Exporter:
    """Another process, and what this one has mapped of its pool on one GPU."""

    def __init__(self, ticket: dict[str, Any]) -> None:
        self._client = Client(ticket["address"], ticket["pid"], ticket["device"])
        self._lock = threading.Lock()
        self._pool: Any = None
        # The driver gives one address however often a block is imported, and does not count.
        self._mapped: Counter[int] = Counter()
        self._last_use: float | None = None
        """Set while a thread waits to part from the exporter."""

    @contextlib.contextmanager
    def _locked(self, stream: Stream) -> Iterator[None]:
        with self._lock, _native.StreamContext(stream), relaxed_capture():
            try:
                yield
            finally:
                if not self._mapped:
                    self._part_soon(stream)

    def _part_soon(self, stream: Stream) -> None:
        if self._pool is None:
            return self._part()
        is_lingering, self._last_use = self._last_use, time.monotonic()
        if not is_lingering:
            own = _native.resolve_stream(None, stream.device_id)
            threading.Thread(target=self._linger, args=[own], daemon=True).start()

    def _linger(self, stream: Stream) -> None:
        while self._last_use:
            time.sleep(max(self._last_use + _LINGER - time.monotonic(), 0))
            if self._part_if_idle(stream):
                return

    @pausing_releases
    def _part_if_idle(self, stream: Stream) -> bool:
        with self._lock:
            if self._last_use and not self._mapped and time.monotonic() < self._last_use + _LINGER:
                return False
            self._last_use = None
            if not self._mapped:
                with (
                    contextlib.suppress(CUDAError),
                    _native.StreamContext(stream),
                    relaxed_capture(),
                ):
                    self._part()
            return True

    def _part(self) -> None:
        pool, self._pool = self._pool, None
        self._client.part()
        if pool is not None:
            call("cuMemPoolDestroy", pool)

    def _map(self, pool: int, exported: bytes) -> int:
        if self._pool is None:
            kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
            self._pool = call("cuMemPoolImportFromShareableHandle", pool, kind, 0)
        data = driver.CUmemPoolPtrExportData()
        export_data(data)[:] = exported
        base = int(call("cuMemPoolImportPointer", self._pool, data))
        self._mapped[base] += 1
        return base

    @pausing_releases  # or a release on this thread would want the lock again
    def open(self, ticket: dict[str, Any], size: int, stream: Stream) -> Buffer:
        loans: list[_Loan] = []
        with contextlib.ExitStack() as closing:
            closing.callback(loans.clear)  # after the lock, which ending a loan takes again
            closing.enter_context(self._locked(stream))
            descriptors = self._client.borrow(ticket["name"])
            for descriptor in descriptors:
                closing.callback(os.close, descriptor)
            try:
                base = self._map(descriptors[0], ticket["exported"])
            except BaseException:
                self._client.give_back(ticket["name"])
                raise
            loans.append(_Loan(self, ticket["name"], base, stream))
            span = Buffer.from_handle(base + ticket["offset"], size, owner=loans[0], stream=stream)
            peer = self._client.fileno()
            _native.await_signal(span, stream, descriptors[1], ticket["signal"], peer)
        return span

    @pausing_releases
    def close(self, name: bytes, base: int, stream: Stream) -> None:
        with self._locked(stream):
            if self._mapped[base] == 1:
                call("cuMemFree", base)  # which must precede the exporter's free
            self._mapped[base] -= 1
            if not self._mapped[base]:
                del self._mapped[base]
            self._client.give_back(name)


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
    """Finds the stream on which to open a handle. GPUs may be numbered otherwise here."""
    _native.require_gpu()
    uuids = [uuid_of(n) for n in range(_native.device_count())]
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
    if (block := _native.find_named(ticket["name"])) is None:
        raise BufferError(f"this process {RELEASED}")
    span = block.view(shape=size, offset=ticket["base"] + ticket["offset"] - block.handle)
    return _native.wrap(span, stream=stream)


def open_ticket(ticket: dict[str, Any], stream: Any) -> Buffer:
    layout, on = Layout.parse(ticket), _stream_for(ticket, stream)
    if not layout.span:
        return layout.over(Buffer.from_handle(0, 0, stream=on))
    if server.running and server.running.address == ticket["address"]:
        return layout.over(_open_own(ticket, layout.span, on))
    with _exporters_lock:
        key = ticket["address"], ticket["device"]
        exporter = _exporters[key] = _exporters.get(key) or _Exporter(ticket)
    return layout.over(exporter.open(ticket, layout.span, on))
