"""Lasting shared host memory, through which other processes send batches to this one.

A ring is one file in memory, mapped once by each process. Each writer has a few slots of it, and
each slot has a word at the file's start: 0 while it is free, and otherwise its batch's size. The
writer sets the word, and the reader clears it when the last array on the batch has gone. For an
upload, that is after the GPU has read it, since a Buffer keeps its owner until then. So neither
side waits for the other, writers need no CUDA, and no stream depends on another process.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np

from interop import _native
from interop._native import Buffer, CUDAError, Stream

Bytes = np.ndarray[Any, np.dtype[np.uint8]]

MOST_BYTES = min(16 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)
"""The size of a ring. Only the pages that batches have reached take memory."""
_ALIGNMENT = 256
_FOR_EVERY_GPU = 1  # CU_MEMHOSTREGISTER_PORTABLE
# Pinning a slot takes as long as several uploads of ordinary memory, so a short loop does without.
_USES_BEFORE_PINNING = 3

_rings: "weakref.WeakValueDictionary[int, Ring]" = weakref.WeakValueDictionary()


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step


def _at_the_end_of(value: object, action: Callable[..., object], *arguments: Any) -> None:
    """Calls `action` once `value` has gone, but not in a forked child, which has only a copy."""
    pid = os.getpid()

    def in_this_process() -> None:
        if os.getpid() == pid:
            action(*arguments)

    weakref.finalize(value, in_this_process).atexit = False


def _discard(descriptor: int, memory: mmap.mmap) -> None:
    # Any child that was forked meanwhile has the file too, and would keep its pages.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_REMOVE)
    os.close(descriptor)


class _File:
    """The mapped memory, which lasts as long as a batch or a pinning is on it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.memory = mmap.mmap(descriptor, 0)
        self.address = np.frombuffer(self.memory, np.uint8, 1).ctypes.data


class _Pinning:
    """Keeps a range pinned while it lives."""


def _call_on(stream: Stream, name: str, *arguments: Any) -> None:
    from interop._util.cuda import call, relaxed_capture

    with _native.StreamContext(stream), relaxed_capture():
        call(name, *arguments)


def _unpin(_file: _File, address: int, stream: Stream, pinned: dict[int, int]) -> None:
    with contextlib.suppress(CUDAError):  # pinning it failed, or the context has gone
        _call_on(stream, "cuMemHostUnregister", address)
    pinned.pop(address, None)


class _Slot:
    """What this process knows of one slot."""

    def __init__(self, start: int) -> None:
        self.start, self.uses = start, 0
        self.batch: Callable[[], Bytes | None] = lambda: None
        """The bytes of its batch, while any array of this process is on them."""
        self.keeper: Buffer | None = None
        """Owns its pinning, which so ends only where that is safe, and not in a graph capture."""


class Room:
    """A slot that a writer is filling. It pickles as the batch's bytes, for the reader."""

    def __init__(self, ring: "Ring", number: int, memory: Bytes) -> None:
        self._ring, self._number, self._memory = ring, number, memory
        self.address, self.used = memory.ctypes.data, 0

    def take(self, size: int) -> Bytes | None:
        """Gives the next `size` bytes, or None if they do not fit."""
        start = self.used
        if start + size > self._memory.size:
            return None
        self.used = _rounded(start + size, _ALIGNMENT)
        return self._memory[start : start + size]

    def has(self, address: int) -> bool:
        return 0 <= address - self.address < self.used

    def send(self) -> None:
        """Marks the slot as taken. Its pickle must then be loaded, once."""
        self._ring.words[self._number] = self.used

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._ring.key, self._number)


def _receive(key: int, number: int) -> tuple[Bytes, bool]:
    return _rings[key].receive(number)


class Ring:
    """The slots of some writers. It reaches them by a fork, or among a new process's arguments."""

    def __init__(self, key: int, file: _File, writers: int, slots_each: int) -> None:
        self.key, self._file, self.shape = key, file, (writers, slots_each)
        count = writers * slots_each
        self.words = np.frombuffer(file.memory, np.uint64, count)
        self._first = _rounded(self.words.nbytes, mmap.PAGESIZE)
        pages = (len(file.memory) - self._first) // count // mmap.PAGESIZE
        self._step = pages * mmap.PAGESIZE
        # A slot's first bytes are its keeper's. A Buffer on a batch would otherwise wait for that.
        self._slots = [_Slot(self._first + n * self._step + _ALIGNMENT) for n in range(count)]
        self._pinned: dict[int, int] = {}
        """The bytes that are pinned from each address, until the driver has let go of them."""
        self._stream: Stream | None = None
        self._can_pin = True

    @classmethod
    def create(cls, writers: int, slots_each: int) -> "Ring":
        """Makes a ring that this process reads. Raises OSError if the system refuses."""
        descriptor = os.memfd_create("interop-ring")  # which the size of /dev/shm does not limit
        try:
            os.ftruncate(descriptor, MOST_BYTES)
            file = _File(descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        _at_the_end_of(file, _discard, descriptor, file.memory)
        ring = _rings[id(file)] = cls(id(file), file, writers, slots_each)
        return ring

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.key, reduction.DupFd(self._file.descriptor), *self.shape)

    def _bytes_of(self, slot: _Slot, size: int) -> Bytes:
        memory = np.frombuffer(self._file.memory, np.uint8, size, slot.start)
        slot.batch = weakref.ref(memory)
        return memory

    def start_writing(self) -> None:
        """Forgets the reader's arrays, of which a forked writer has copies that never go."""
        for slot in self._slots:
            slot.batch = lambda: None

    def room_for(self, writer: int) -> Room | None:
        """Finds a writer's first free slot. One on which it has itself kept an array is not."""
        each = self.shape[1]
        for number in range(writer * each, (writer + 1) * each):
            slot = self._slots[number]
            if not self.words[number] and slot.batch() is None:
                return Room(self, number, self._bytes_of(slot, self._step - _ALIGNMENT))
        return None

    def receive(self, number: int) -> tuple[Bytes, bool]:
        """Gives a slot's batch, and whether it can be uploaded from where it is."""
        slot, size = self._slots[number], int(self.words[number])
        memory = self._bytes_of(slot, size)
        _at_the_end_of(memory, _free, self._file, self.words, number)
        slot.uses += 1
        address, size = self._file.address + slot.start - _ALIGNMENT, size + _ALIGNMENT
        if self._pinned.get(address, size) < size:
            slot.keeper = None
        if slot.uses > _USES_BEFORE_PINNING and address not in self._pinned:
            self._pin(slot, address, size)
        # The driver refuses to copy memory of which only a part is pinned.
        return memory, slot.keeper is not None or address not in self._pinned

    def _pin(self, slot: _Slot, address: int, size: int) -> None:
        if not (stream := self._stream) or not self._can_pin:
            return
        size = min(_rounded(size + size // 4, mmap.PAGESIZE), self._step)  # batches may grow
        # These come first, since Ctrl-C during the driver's long call is raised right after it.
        _at_the_end_of(pinning := _Pinning(), _unpin, self._file, address, stream, self._pinned)
        self._pinned[address] = size
        try:
            _call_on(stream, "cuMemHostRegister", address, size, _FOR_EVERY_GPU)
        except CUDAError:
            self._can_pin = False
            return
        slot.keeper = Buffer.from_handle(address, 1, owner=pinning, stream=stream)

    def pin_for(self, stream: Stream) -> None:
        """Has slots pinned from now on, for uploads in this stream's context."""
        self._stream = self._stream or Stream(stream.device_id)

    def _slot_at(self, address: int) -> _Slot | None:
        number = (address - self._file.address - self._first) // self._step
        return self._slots[number] if 0 <= number < len(self._slots) else None

    def has(self, address: int) -> bool:
        return self._slot_at(address) is not None

    def pinned_batch_at(self, address: int) -> Bytes | None:
        slot = self._slot_at(address)
        return slot.batch() if slot and slot.keeper is not None else None


def _free(_file: _File, words: Any, number: int) -> None:
    words[number] = 0


def _attach(key: int, descriptor: Any, writers: int, slots_each: int) -> Ring:
    return Ring(key, _File(descriptor.detach()), writers, slots_each)
