"""Buffer.share()."""

import os
import secrets
from typing import Any

from interop import _native
from interop._arrays import layouts
from interop._native import Buffer
from interop._util.cuda import call, driver, export_data, relaxed_capture, uuid_of
from interop.resources.device import pools
from interop.sharing import protocol, server
from interop.sharing.handle import VERSION, SharedHandle


def _is_shareable(span: Buffer) -> bool:
    pool = pools.get((span.device_id or 0, True))
    if pool is None or span.is_host_accessible:
        return False
    if not span.nbytes:
        return True
    asked = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE
    status, found = driver.cuPointerGetAttribute(asked, span.handle)
    return not status and int(found) == pool


def _lend(span: Buffer) -> dict[str, Any]:
    pool, stream = server.start(), _native.resolve_stream(None, span.device_id)
    with _native.StreamContext(stream), relaxed_capture():
        pool.offer_pool(stream.device_id)
        base = int(call("cuMemGetAddressRange", span.handle)[0])
        data = call("cuMemPoolExportPointer", base)
    return {
        "address": pool.address,
        "name": _native.name_block(span, secrets.token_bytes(protocol.NAME_BYTES)),
        "signal": _native.signal_after_writers(span),
        "exported": bytes(export_data(data)),
        "base": base,
        "offset": span.handle - base,
    }


def share(buffer: Buffer) -> SharedHandle:
    span = layouts.span(buffer)
    if not _is_shareable(span):
        raise BufferError(
            "only memory that this process took from DeviceMemoryResource(ipc_enabled=True) can be "
            "shared. Copy the data into such a Buffer, or pickle this one to send it by value. "
            "Memory that was opened from a handle is passed on by sending that handle"
        )
    ticket = {
        "version": VERSION,
        "pid": os.getpid(),
        "device": span.device_id,
        "gpu": uuid_of(span.device_id or 0),
        **layouts.describe(buffer),
    }
    return SharedHandle(ticket | _lend(span) if span.nbytes else ticket, span)
