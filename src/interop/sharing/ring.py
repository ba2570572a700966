"""Lasting shared memory, through which processes send batches to each other.

A ring is one file in memory, mapped once by each process. Each batch has a slot, and each slot has
a word at the file's start, which is 0 while it is free. The writer sets the word, and the reader
clears it when the last array on the batch has gone. Where a GPU reads the batch, that is after it
has finished, since a Buffer keeps its owner until then. So no stream waits for another process.

`worker_ring` and `queue` are the two ways in which a writer gets a slot.
"""

import contextlib
import mmap
import os
import weakref
from typing import Any

import numpy as np

from interop import _native
from interop._native import CUDAError, Stream

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

ALIGNMENT = 256
_FOR_EVERY_GPU = 3  # CU_MEMHOSTREGISTER_PORTABLE and _DEVICEMAP


def rounded(size: int, step: int) -> int:
    return -(-size // step) * step


def call_on(stream: Stream, name: str, *arguments: Any) -> Any:
    from interop._util.cuda import call, relaxed_capture

    with _native.StreamContext(stream), relaxed_capture():
        return call(name, *arguments)


class Claim(_native.Word):
    """A process's hold on a slot, which ends with the last array on it."""

    __slots__ = ("__array_interface__",)
    __array_interface__: dict[str, Any]


class Ring:
    """The mapped file, which lasts as long as a claim or a pinning is on it."""

    def __init__(self, descriptor: int, slots: int) -> None:
        """Takes the descriptor over."""
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.descriptor, self.memory = descriptor, mmap.mmap(descriptor, 0)
        self.address: int = np.frombuffer(self.memory, np.uint8, 1).ctypes.data
        self.words = memoryview(self.memory)[: 8 * slots].cast("Q")
        self.after_words = rounded(8 * slots, mmap.PAGESIZE)

    @classmethod
    def create(cls, size: int, slots: int) -> "Ring":
        """Only the pages that get written take memory. Raises OSError if the system refuses."""
        descriptor = os.memfd_create("interop-ring")  # which the size of /dev/shm does not limit
        try:
            os.ftruncate(descriptor, size)
        except BaseException:
            os.close(descriptor)
            raise
        return cls(descriptor, slots)

    def claim(self, number: int, now: int, later: int) -> Claim:
        return Claim(self.address + 8 * number, now, later, self)

    def bytes_under(self, claim: Claim, start: int, size: int) -> Bytes:
        data = self.address + start, False
        claim.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}
        return np.asarray(claim)

    def pin(self, start: int, size: int, stream: Stream, undo: contextlib.ExitStack) -> None:
        """Pins a range until `undo` closes."""
        # This comes first, since Ctrl-C during the driver's long call is raised right after it.
        undo.callback(self._unpin, start, stream)
        call_on(stream, "cuMemHostRegister", self.address + start, size, _FOR_EVERY_GPU)

    def _unpin(self, start: int, stream: Stream) -> None:
        with contextlib.suppress(CUDAError):  # pinning it failed, or the context has gone
            call_on(stream, "cuMemHostUnregister", self.address + start)
