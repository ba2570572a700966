"""A ring that one process reads, and of which each writer has a few slots to itself.

So a writer takes no lock, needs no CUDA, and can fill a slot before it knows the batch's size. A
slot's word is that size.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np

from interop._native import Buffer, CUDAError, Stream
from interop._util.cleanup import at_the_end_of
from interop.sharing.ring import ALIGNMENT, Bytes, Ring, rounded

MOST_BYTES = min(16 << 30, os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 8)
# Pinning a slot takes as long as several uploads of ordinary memory, so a short loop does without.
_USES_BEFORE_PINNING = 3
_POPULATE_READ, _WORTH_MAPPING = 22, 256 << 10

_rings: "weakref.WeakValueDictionary[int, WorkerRing]" = weakref.WeakValueDictionary()


def _discard(memory: mmap.mmap) -> None:
    # Any child that was forked meanwhile has the file too, and would keep its pages.
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_REMOVE)


class _Pinning:
    """Keeps a slot's first bytes pinned while it lives."""


class _Slot:
    """What this process knows of one slot."""

    def __init__(self, start: int) -> None:
        self.start, self.uses = start, 0
        self.mapped = 0
        """The bytes whose pages a writer has asked for."""
        self.batch: Callable[[], Bytes | None] = lambda: None
        """The bytes of its batch, while any array of this process is on them."""
        self.keeper: Buffer | None = None
        """Owns its pinning, which so ends only where that is safe, and not in a graph capture."""


class Room:
    """A slot that a writer is filling. It pickles as the batch's bytes, for the reader."""

    def __init__(self, ring: "WorkerRing", number: int, memory: Bytes) -> None:
        self._ring, self._number, self._memory = ring, number, memory
        self.address, self.used = memory.ctypes.data, 0

    def take(self, size: int) -> Bytes | None:
        """Gives the next `size` bytes, or None if they do not fit."""
        start = self.used
        if start + size > self._memory.size:
            return None
        self.used = rounded(start + size, ALIGNMENT)
        self._ring.map_pages(self._number, start + size)
        return self._memory[start : start + size]

    def has(self, address: int) -> bool:
        return 0 <= address - self.address < self.used

    def send(self) -> None:
        """Marks the slot as taken. Its pickle must then be loaded, once."""
        self._ring.ring.words[self._number] = self.used

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._ring.key, self._number)


def _receive(key: int, number: int) -> tuple[Bytes, bool]:
    return _rings[key].receive(number)


class WorkerRing:
    """It reaches the writers by a fork, or among a new process's arguments."""

    def __init__(self, key: int, ring: Ring, writers: int, slots_each: int) -> None:
        self.key, self.ring, self.shape = key, ring, (writers, slots_each)
        count, first = writers * slots_each, ring.after_words
        self._step = (len(ring.memory) - first) // count // mmap.PAGESIZE * mmap.PAGESIZE
        # A slot's first bytes are its keeper's. A Buffer on a batch would otherwise wait for that.
        self._slots = [_Slot(first + n * self._step + ALIGNMENT) for n in range(count)]
        self._pinned: dict[int, int] = {}
        """The bytes that are pinned of each slot, until the driver has let go of them."""
        self._stream: Stream | None = None
        self._can_pin = True

    @classmethod
    def create(cls, writers: int, slots_each: int) -> "WorkerRing":
        """Makes one that this process reads. Raises OSError if the system refuses."""
        ring = Ring.create(MOST_BYTES, writers * slots_each)
        at_the_end_of(ring, _discard, ring.memory)
        made = _rings[id(ring)] = cls(id(ring), ring, writers, slots_each)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return _attach, (self.key, reduction.DupFd(self.ring.descriptor), *self.shape)

    def start_writing(self) -> None:
        """Forgets the reader's arrays, of which a forked writer has copies that never go."""
        for slot in self._slots:
            slot.batch = lambda: None

    def room_for(self, writer: int) -> Room | None:
        """Finds a writer's first free slot. One on which it has itself kept an array is not."""
        each = self.shape[1]
        for number in range(writer * each, (writer + 1) * each):
            slot = self._slots[number]
            if not self.ring.words[number] and slot.batch() is None:
                size = self._step - ALIGNMENT
                memory = np.frombuffer(self.ring.memory, np.uint8, size, slot.start)
                slot.batch = weakref.ref(memory)
                return Room(self, number, memory)
        return None

    def map_pages(self, number: int, size: int) -> None:
        """Spares a new writer a fault for each page, which takes twice as long as filling it."""
        slot = self._slots[number]
        if size - slot.mapped >= _WORTH_MAPPING:
            start = (slot.start + slot.mapped) // mmap.PAGESIZE * mmap.PAGESIZE
            with contextlib.suppress(OSError):  # before Linux 5.14
                self.ring.memory.madvise(_POPULATE_READ, start, slot.start + size - start)
            slot.mapped = size

    def receive(self, number: int) -> tuple[Bytes, bool]:
        """Gives a slot's batch, and whether it can be uploaded from where it is."""
        ring, slot = self.ring, self._slots[number]
        size = ring.words[number]
        memory = ring.bytes_under(ring.claim(number, size, 0), slot.start, size)
        slot.batch = weakref.ref(memory)
        slot.uses += 1
        size += ALIGNMENT
        if self._pinned.get(number, size) < size:
            slot.keeper = None
        if slot.uses > _USES_BEFORE_PINNING and number not in self._pinned:
            self._pin(number, size)
        # The driver refuses to copy memory of which only a part is pinned.
        return memory, slot.keeper is not None or number not in self._pinned

    def _pin(self, number: int, size: int) -> None:
        if not (stream := self._stream) or not self._can_pin:
            return
        slot, pinning = self._slots[number], _Pinning()
        start = slot.start - ALIGNMENT
        size = min(rounded(size + size // 4, mmap.PAGESIZE), self._step)  # batches may grow
        at_the_end_of(pinning, (undo := contextlib.ExitStack()).close)
        undo.callback(self._pinned.pop, number, None)
        self._pinned[number] = size
        try:
            self.ring.pin(start, size, stream, undo)
        except CUDAError:
            self._can_pin = False
            return
        slot.keeper = Buffer.from_handle(self.ring.address + start, 1, owner=pinning, stream=stream)

    def pin_for(self, stream: Stream) -> None:
        """Has slots pinned from now on, for uploads in this stream's context."""
        self._stream = self._stream or Stream(stream.device_id)

    def _slot_at(self, address: int) -> _Slot | None:
        number = (address - self.ring.address - self.ring.after_words) // self._step
        return self._slots[number] if 0 <= number < len(self._slots) else None

    def has(self, address: int) -> bool:
        return self._slot_at(address) is not None

    def pinned_batch_at(self, address: int) -> Bytes | None:
        slot = self._slot_at(address)
        return slot.batch() if slot and slot.keeper is not None else None


def _attach(key: int, descriptor: Any, writers: int, slots_each: int) -> WorkerRing:
    return WorkerRing(key, Ring(descriptor.detach(), writers * slots_each), writers, slots_each)
