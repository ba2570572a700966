"""A ring whose slots are taken in turn, by any number of senders and receivers.

A batch has bytes in two areas, the host's and the GPU's, and a record that says where. Positions in
an area only rise, and wrap around its size. A batch is ready once its sender's *stream* has written
its word. No receiver takes it before that, so a sender's death leaves nothing half delivered.
"""

import collections
import secrets
import socket
import struct
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple

from interop import _native
from interop.sharing import peers
from interop.sharing.protocol import NAME_BYTES
from interop.sharing.ring import Claim, Ring

if TYPE_CHECKING:
    from interop.sharing.gpu_memory import GpuMemory

SLOTS = 4096
SLACK = 1 << 20
"""The room beyond the capacity, for a batch's description and the gaps between its arrays."""
# A word's last two bits. The rest of a READY one is the batch's number.
FREE, WRITING, READY, TAKEN = range(4)

# After the words come the lock, these counters, the seats, the records and the host's area.
_OLDEST, _UNTAKEN, _NEXT, _FIRST_IN_LINE, _IN_LINE_SINCE = range(5)
_COUNTERS_AT, _PEERS_AT = 64, 128
_RECORDS_AT = _PEERS_AT + peers.TABLE_BYTES
_AREA_AT = 1 << 19
_RECORD = struct.Struct("8q")


class Record(NamedTuple):
    holder: int
    """The process that is writing it, or has taken it."""
    host_start: int
    description_start: int
    host_end: int
    gpu_start: int
    gpu_end: int
    weight_start: int
    weight_end: int


class Sizes(NamedTuple):
    """Of one batch, in bytes. The host's part ends with the description."""

    host_arrays: int
    description: int
    gpu: int
    weight: int
    """What counts against the capacity."""


_EMPTY = Record(*[0] * 8)
queues: "weakref.WeakValueDictionary[bytes, Queue]" = weakref.WeakValueDictionary()
"""Those that this process has, by their secret names."""


def ready_word(number: int) -> int:
    return (number << 2 | READY) & 0xFFFFFFFF


# A ring outlives its queue for as long as this process's streams have work on it.
_writing: "weakref.WeakKeyDictionary[Ring, tuple[memoryview, memoryview]]"
_writing = weakref.WeakKeyDictionary()


def is_writing() -> bool:
    """Whether a batch that this process has sent would be lost if it ended now."""
    slots = (each for tables in list(_writing.values()) for each in zip(*tables, strict=True))
    return (WRITING, peers.me) in slots


def _close(*sockets: socket.socket) -> None:
    for each in sockets:
        each.close()


class Queue:
    def __init__(self, name: bytes, capacity: int, descriptors: list[int] | None = None) -> None:
        """Makes a queue, or with its `descriptors`, which it takes over, opens one."""
        self.name, self.capacity, self.area = name, capacity, capacity + SLACK + -capacity % 256
        if descriptors:
            self.mailbox = tuple(socket.socket(fileno=each) for each in descriptors[1:])
        else:
            self.mailbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        weakref.finalize(self, _close, *self.mailbox)
        self.ring = ring = (
            Ring(descriptors[0], SLOTS) if descriptors else Ring.create(_AREA_AT + self.area, SLOTS)
        )
        self.descriptors = [ring.descriptor, *(each.fileno() for each in self.mailbox)]
        self.lock = _native.SharedLock(ring.address + ring.after_words, not descriptors)
        tables = memoryview(ring.memory)[ring.after_words : _AREA_AT]
        self._counters = tables[_COUNTERS_AT:_PEERS_AT].cast("q")
        self.peers = peers.Peers(tables[_PEERS_AT:_RECORDS_AT], self.lock)
        self._records = tables[_RECORDS_AT : _RECORDS_AT + SLOTS * _RECORD.size]
        self._holders = self._records.cast("q")[:: len(Record._fields)]
        self._gpu_memory: tuple[int, GpuMemory] | None = None
        self._mapping_lock = threading.Lock()
        self._on_streams: collections.deque[int] = collections.deque()
        """The numbers of the batches that this process's streams may still be writing."""
        queues[name] = self

    @classmethod
    def create(cls, capacity: int) -> "Queue":
        return cls(secrets.token_bytes(NAME_BYTES), capacity)

    def gpu_memory(self, gpu: int | None = None) -> "GpuMemory":
        """Maps the GPU's area. A sender names its GPU, on which that is allocated if need be."""
        if self._gpu_memory and self._gpu_memory[0] == peers.me:
            return self._gpu_memory[1]
        from interop.sharing import gpu_memory

        with self._mapping_lock:
            if not self._gpu_memory or self._gpu_memory[0] != peers.me:
                if gpu is not None:
                    gpu_memory.provide(self.mailbox, self.area, gpu, self.lock)
                made = gpu_memory.GpuMemory(self.ring, self.mailbox, self.area)
                _writing[self.ring] = self.ring.words, self._holders
                self._gpu_memory = peers.me, made
        return self._gpu_memory[1]

    def host_offset(self, position: int) -> int:
        return _AREA_AT + position % self.area

    def _record(self, number: int) -> Record:
        return Record._make(_RECORD.unpack_from(self._records, number % SLOTS * _RECORD.size))

    def _start_after(self, end: int, size: int) -> int:
        left = self.area - end % self.area
        return end if size <= left else end + left

    def _placed(self, sizes: Sizes) -> Record | None:
        counters, words = self._counters, self.ring.words
        oldest, number = counters[_OLDEST], counters[_NEXT]
        while oldest < number and not words[oldest % SLOTS]:
            oldest += 1
        counters[_OLDEST] = oldest
        if number - oldest == SLOTS:
            return None
        # An empty ring starts afresh, so it takes no more pages than it has had to hold at once.
        first = last = _EMPTY
        if oldest < number:
            first, last = self._record(oldest), self._record(number - 1)
        host_size = sizes.host_arrays + sizes.description
        host = self._start_after(last.host_end + -last.host_end % 256, host_size)
        gpu, weight = self._start_after(last.gpu_end, sizes.gpu), last.weight_end
        if (
            host + host_size - first.host_start > self.area
            or gpu + sizes.gpu - first.gpu_start > self.area
            or weight + sizes.weight - first.weight_start > self.capacity
        ):
            return None
        ends = gpu + sizes.gpu, weight, weight + sizes.weight
        return Record(peers.me, host, host + sizes.host_arrays, host + host_size, gpu, *ends)

    def reserve(self, sizes: Sizes, since: int) -> tuple[Claim, int, Record] | None:
        """Takes the next slot. It is for the sender that has waited longest, whatever its size."""
        counters = self._counters
        with self.lock:
            if self.peers.endings[peers.SENDS] == peers.FINISHED:
                raise BrokenPipeError(
                    "the channel has ended: the process that made it has closed it, or all its "
                    "other senders have"
                )
            if counters[_FIRST_IN_LINE] not in (0, peers.me) and counters[_IN_LINE_SINCE] < since:
                return None
            if not (record := self._placed(sizes)):
                counters[_IN_LINE_SINCE], counters[_FIRST_IN_LINE] = since, peers.me
                return None
            number = counters[_NEXT]
            _RECORD.pack_into(self._records, number % SLOTS * _RECORD.size, *record)
            counters[_NEXT], counters[_FIRST_IN_LINE] = number + 1, 0
            return self.ring.claim(number % SLOTS, WRITING, FREE), number, record

    def leave_line(self) -> None:
        with self.lock:
            if self._counters[_FIRST_IN_LINE] == peers.me:
                self._counters[_FIRST_IN_LINE] = 0

    def _is_writing(self, number: int) -> bool:
        return number >= self._counters[_OLDEST] and self.ring.words[number % SLOTS] == WRITING

    def note_on_stream(self, number: int) -> None:
        """The checker has to hear which of our earlier writes are over, before the next one."""
        with self.lock:
            waiting = self._on_streams
            for _ in range(len(waiting)):
                if self._is_writing(waiting[0]):
                    break
                done = waiting.popleft()
                _native.saw_word(self.ring.address + done % SLOTS * 8, ready_word(done))
            waiting.append(number)

    def _first_ready(self) -> int | None:
        counters, words, behind = self._counters, self.ring.words, set()
        for number in range(max(counters[_UNTAKEN], counters[_OLDEST]), counters[_NEXT]):
            state = words[slot := number % SLOTS] & 3
            if state == WRITING:
                behind.add(self._holders[slot])
            elif state == READY and self._holders[slot] not in behind:
                return number
        return None

    def take(self) -> tuple[Claim, Record] | None:
        """Takes the first batch that is ready, and follows none of its sender's that is not.

        Unless the claim is given FREE, it puts the batch back.
        """
        if self._first_ready() is None:  # so that waiting receivers leave the lock to the senders
            return None
        counters, words = self._counters, self.ring.words
        with self.lock:
            if (number := self._first_ready()) is None:
                return None
            untaken = max(counters[_UNTAKEN], counters[_OLDEST])
            while untaken < number and words[untaken % SLOTS] in (FREE, TAKEN):
                untaken += 1
            counters[_UNTAKEN] = untaken
            record, slot = self._record(number), number % SLOTS
            self._holders[slot] = peers.me
            claim = self.ring.claim(slot, TAKEN, ready_word(number))
        if record.gpu_end > record.gpu_start:
            _native.saw_word(self.ring.address + slot * 8, ready_word(number))
        return claim, record

    def _in_use(self) -> list[tuple[int, int, int]]:
        """Gives the slot, the state and the holder of each batch, oldest first."""
        slots = [each % SLOTS for each in range(self._counters[_OLDEST], self._counters[_NEXT])]
        return [(slot, self.ring.words[slot] & 3, self._holders[slot]) for slot in slots]

    def has_more(self) -> bool:
        """Whether a batch is ready, or will be."""
        writers = {holder for _, state, holder in self._in_use() if state == WRITING}
        dead = [each for each in writers if not peers.is_running(each)]
        for each in dead:
            self.peers.note_killed(peers.SENDS, each)
        return self._first_ready() is not None or len(dead) < len(writers)

    def review(self) -> None:
        """Frees what dead processes held, once the GPU can no longer be working for them."""
        self.peers.review()
        holders = {holder for _, state, holder in self._in_use() if state in (WRITING, TAKEN)}
        holders.add(self._counters[_FIRST_IN_LINE])
        gone = set(filter(peers.has_gone, holders - {0, peers.me}))
        with self.lock:
            self._counters[_UNTAKEN] = 0  # a batch may have been put back
            if self._counters[_FIRST_IN_LINE] in gone:
                self._counters[_FIRST_IN_LINE] = 0
            cut_short = set()
            for slot, state, holder in self._in_use() if gone else ():
                if holder in gone and state == WRITING:
                    cut_short.add(holder)
                    self.peers.note_killed(peers.SENDS, holder)
                # A receiver would not notice the gap in front of a later batch.
                if holder in gone and (state == TAKEN or holder in cut_short):
                    self.ring.words[slot] = FREE
