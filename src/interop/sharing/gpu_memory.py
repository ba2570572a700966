"""A ring's memory on a GPU, which its first sender of GPU arrays allocates.

It has to outlive that sender, and reach processes that come later. So its descriptor lies for good
in a socket that every process has, unread: to peek at it gives a copy.
"""

import array
import contextlib
import os
import socket
import uuid
from typing import Any

from interop import _native
from interop._native import Buffer, CUDAError, OutOfMemoryError, SharedLock, Stream
from interop._util.cleanup import at_the_end_of
from interop._util.cuda import driver, uuid_of
from interop.sharing.ring import ALIGNMENT, Ring, call_on, rounded

Mailbox = tuple[socket.socket, ...]
_AS_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _peek(mailbox: Mailbox) -> tuple[bytes, int]:
    """Gives the GPU's UUID, and a new descriptor. Raises BlockingIOError if there is none yet."""
    flags = socket.MSG_PEEK | socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
    name, rights, _, _ = mailbox[0].recvmsg(16, socket.CMSG_LEN(4), flags)
    if not rights:
        raise OSError("out of file descriptors. Raise the limit, with `ulimit -n`")
    return name, array.array("i", rights[0][2])[0]


def _properties(gpu: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = gpu
    properties.requestedHandleTypes = _AS_DESCRIPTOR
    return properties


def _in_pages(size: int, stream: Stream) -> int:
    least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    page = call_on(stream, "cuMemGetAllocationGranularity", _properties(stream.device_id), least)
    return rounded(size + ALIGNMENT, page)  # with room for the keeper


def _allocate(mailbox: Mailbox, size: int, stream: Stream) -> None:
    try:
        memory = call_on(stream, "cuMemCreate", size, _properties(stream.device_id), 0)
    except CUDAError as error:
        if error.code != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise
        raise OutOfMemoryError(
            f"GPU {stream.device_id} has no room for the channel's {_native.format_bytes(size)}. "
            "Give it a smaller capacity"
        ) from None
    with contextlib.ExitStack() as closing:
        closing.callback(call_on, stream, "cuMemRelease", memory)
        descriptor = call_on(stream, "cuMemExportToShareableHandle", memory, _AS_DESCRIPTOR, 0)
        closing.callback(os.close, int(descriptor))
        socket.send_fds(mailbox[1], [uuid_of(stream.device_id)], [int(descriptor)])


def provide(mailbox: Mailbox, size: int, gpu: int, lock: SharedLock) -> None:
    """Allocates the memory, unless some process has."""
    stream = _native.resolve_stream(None, gpu)
    size = _in_pages(size, stream)
    with lock:
        try:
            os.close(_peek(mailbox)[1])
        except BlockingIOError:
            _allocate(mailbox, size, stream)


def _number_of(name: bytes) -> int:
    for gpu in range(_native.device_count()):
        if uuid_of(gpu) == name:
            return gpu
    raise BufferError(
        f"the channel's arrays are on GPU-{uuid.UUID(bytes=name)}, which this process cannot use. "
        "Add it to CUDA_VISIBLE_DEVICES, or send arrays that are on the host"
    )


class _Mapping:
    """Keeps the memory mapped, and the ring's words pinned, while it lives."""


def _undo(steps: contextlib.ExitStack) -> None:
    with contextlib.suppress(CUDAError):  # the context has gone
        steps.close()


class GpuMemory:
    """This process's mapping. It ends after the work of every stream that `keeper` was told of."""

    def __init__(self, ring: Ring, mailbox: Mailbox, size: int) -> None:
        with contextlib.ExitStack() as undo:
            stream = self._map(ring, mailbox, size, undo)
            at_the_end_of(mapping := _Mapping(), _undo, undo.pop_all())
        # Past the batches, whose Buffers would otherwise wait for its streams.
        self.keeper = Buffer.from_handle(self.address + size, 1, owner=mapping, stream=stream)

    def _map(self, ring: Ring, mailbox: Mailbox, size: int, undo: contextlib.ExitStack) -> Stream:
        name, descriptor = _peek(mailbox)
        try:
            self.gpu = _number_of(name)
            stream = Stream(self.gpu)
            memory = call_on(stream, "cuMemImportFromShareableHandle", descriptor, _AS_DESCRIPTOR)
        finally:
            os.close(descriptor)
        undo.callback(call_on, stream, "cuMemRelease", memory)
        whole = _in_pages(size, stream)
        self.address = address = int(call_on(stream, "cuMemAddressReserve", whole, 0, 0, 0))
        undo.callback(call_on, stream, "cuMemAddressFree", address, whole)
        call_on(stream, "cuMemMap", address, whole, 0, memory, 0)
        undo.callback(call_on, stream, "cuMemUnmap", address, whole)
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.gpu
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        call_on(stream, "cuMemSetAccess", address, whole, [access], 1)
        ring.pin(0, ring.after_words, stream, undo)
        return stream
