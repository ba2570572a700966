"""One copy of a channel: how it reaches another process, and how long it waits for its peers."""

import functools
import gc
import os
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable
from multiprocessing import context, process, util
from typing import Any, TypeVar

from interop import _native
from interop.sharing import client, peers, queue
from interop.sharing.peers import RECEIVES, SENDS, Seat
from interop.sharing.queue import Queue, Record, Sizes
from interop.sharing.ring import Claim

VERSION = 1
_T = TypeVar("_T")
# In seconds. A stream's write wakes nobody, so a wait polls, the less often the longer it lasts.
_SPIN, _LONGEST_PAUSE, _BETWEEN_REVIEWS = 3e-4, 2e-3, 0.1
# A pool's worker is without the channel between two tasks.
_GRACE = 0.5

_members: "weakref.WeakSet[Member]" = weakref.WeakSet()


def _finish_sending() -> None:
    deadline = time.monotonic() + 2 * client.PATIENCE  # a failed context never gets there
    while queue.is_writing() and time.monotonic() < deadline:
        time.sleep(_LONGEST_PAUSE)


def _watch_exit(_module: object = None) -> None:
    """multiprocessing's children skip atexit, and forget the finalizers that they have so far."""
    util.Finalize(None, _finish_sending, exitpriority=1)
    for member in _members:
        member.leave_at_end()


class Member:
    def __init__(self, shared: Queue, flags: int, invitation: Seat | None = None) -> None:
        self.queue = shared
        self.is_closed = False
        self._sender: threading.Thread | None = None
        self._next_review = self._next_look_for_receivers = 0.0
        self._deserted_since: float | None = None
        self.sit(flags, invitation)
        _members.add(self)

    def sit(self, flags: int, invitation: Seat | None = None) -> None:
        self._seat = self.queue.peers.join(flags, invitation)
        self._only_watches = flags == peers.PASSES_ON
        """It made the channel, and has sent nothing. Its close() is then for everyone."""
        self._who, self._roles, self._sender = peers.me, 0, None
        self.leave_at_end()

    def leave_at_end(self) -> None:
        if self._who == peers.me:
            util.Finalize(self, self.queue.peers.leave, [self._seat], exitpriority=0)

    def _act_as(self, role: int) -> None:
        if self._who != peers.me:  # a forked child that we did not expect to use it
            self.sit(peers.WAS_GIVEN)
        if not self._roles & role:
            self.queue.peers.change(self._seat, role)
            self._roles |= role

    def invite(self) -> Seat | None:
        if self._who == peers.me:
            self.queue.peers.change(self._seat, peers.PASSES_ON)
        return self.queue.peers.add(peers.IS_PICKLE, client.PATIENCE)

    def __reduce__(self) -> tuple[Any, ...]:
        from interop.sharing import server

        shared, running, invitation = self.queue, server.start(), self.invite()
        running.channels[shared.name] = shared
        if invitation and (starter := context.get_spawning_popen()):
            arguments = shared, invitation, starter
            threading.Thread(target=_await_guest, args=arguments, daemon=True).start()
        where = running.address, peers.me, shared.name
        return _joined, (VERSION, *where, shared.capacity, invitation and tuple(invitation))

    def close(self) -> None:
        self._act_as(0)
        self.queue.peers.close(self._seat, self._only_watches)
        self.is_closed, self._roles, self._sender = True, 0, None

    def _desertion(self, role: int, is_waiting: bool) -> int | None:
        """Says how the last peer with this role went, if there is none left nor any to come."""
        table = self.queue.peers
        ending = table.endings[role]
        if ending == peers.LEFT and not is_waiting:
            return None
        if table.may_serve(role, self._seat):
            self._deserted_since = None
            return None
        self._deserted_since = self._deserted_since or time.monotonic()
        is_early = ending == peers.LEFT and time.monotonic() < self._deserted_since + _GRACE
        return None if is_early else ending

    def _how(self, ending: int) -> str:
        if ending == peers.KILLED:
            return f"process {self.queue.peers.endings[3]} has died"
        return "the last has closed it" if ending == peers.CLOSED else "the last has ended"

    def _require_receiver(self, is_waiting: bool = True) -> None:
        if self._roles & RECEIVES or (ending := self._desertion(RECEIVES, is_waiting)) is None:
            return
        raise BrokenPipeError(f"the channel has no receiver left: {self._how(ending)}")

    def _require_sender(self) -> None:
        own, table = self._sender, self.queue.peers
        is_sending = own and own is not threading.current_thread() and own.is_alive()
        with self.queue.lock:
            is_open = table.endings[SENDS] != peers.FINISHED
            if is_open and (is_sending or self._desertion(SENDS, True) is None):
                return
            if self.queue.has_more():
                return
            if (ending := table.endings[SENDS]) in (peers.CLOSED, peers.FINISHED):
                table.endings[SENDS] = peers.FINISHED
                raise EOFError("the channel is closed, and has no batch left")
        how = "the last has ended without close()" if ending == peers.LEFT else self._how(ending)
        raise ConnectionResetError(f"the channel is empty, and has no sender left: {how}")

    def _wait_for(
        self,
        attempt: Callable[[], _T | None],
        require_peer: Callable[[], None],
        timeout: float | None,
        state: str,
    ) -> _T:
        start = time.monotonic()
        if self.queue.peers.endings[SENDS] >= peers.CLOSED:
            self._next_review = min(self._next_review, start)
        while True:
            _native.poll()  # for our own batches that the GPU has read meanwhile
            if found := attempt():
                return found
            now = time.monotonic()
            if now >= self._next_review:
                self._next_review = now + _BETWEEN_REVIEWS
                self.queue.review()
                require_peer()
                continue
            if timeout is not None and now - start >= timeout:
                raise TimeoutError(f"the channel was {state} for {timeout:g} seconds")
            if now - start < _SPIN:
                os.sched_yield()
            else:
                time.sleep(min((now - start) / 8, _LONGEST_PAUSE))

    def reserve(self, sizes: Sizes, timeout: float | None) -> tuple[Claim, int, Record]:
        if self.is_closed:
            raise ValueError("this process has closed the channel, and cannot send")
        shared = self.queue
        self._act_as(SENDS)
        self._sender, self._only_watches = threading.current_thread(), False
        if (now := time.monotonic()) >= self._next_look_for_receivers:
            shared.peers.review()
            self._require_receiver(False)
            self._next_look_for_receivers = now + _BETWEEN_REVIEWS
        attempt = functools.partial(shared.reserve, sizes, int(now * 1e9))
        try:
            return attempt() or self._wait_for(attempt, self._require_receiver, timeout, "full")
        except BaseException:
            shared.leave_line()
            raise

    def take(self, timeout: float | None) -> tuple[Claim, Record]:
        self._act_as(RECEIVES)
        take = self.queue.take
        return take() or self._wait_for(take, self._require_sender, timeout, "empty")


def _await_guest(shared: Queue, invitation: Seat, starter: Any) -> None:
    """Keeps the queue for a process that is being spawned, and lets its peers see if it dies."""
    while shared.peers.is_waiting(invitation):
        if pid := getattr(starter, "pid", None):
            shared.peers.address(invitation, pid)
        time.sleep(0.02)
        shared.peers.review()


def _joined(
    version: int, address: str, host: int, name: bytes, capacity: int, invitation: Any
) -> Member:
    if version != VERSION:
        raise BufferError("this Channel is from another release of interop. Run the same in both")
    if not (shared := queue.queues.get(name)):
        descriptors = client.descriptors_of_channel(address, peers.pid_of(host), name)
        shared = Queue(name, capacity, descriptors)
        if peers.has_gone(host):  # though it has just answered
            raise BufferError(
                "the channel's other processes are hidden from this one, which could not tell if "
                "they died. Run them in one PID namespace, as with `docker run --pid`"
            )
    return Member(shared, peers.WAS_GIVEN, invitation and Seat(*invitation))


def _given_to_new_process() -> list[Member]:
    """Finds the members among the arguments of the Process that is being started, if one is.

    A forked child gets them all, but one such as a DataLoader's worker is no peer.
    """
    start = process.BaseProcess.start.__code__
    frames = [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is start]
    level, found = [frame.f_locals["self"] for frame in frames[:1]], []
    if process.current_process() in level:  # the frame is its parent's
        return []
    for _ in range(6):
        parts = gc.get_referents(*level)[:1000]  # a data set may have millions
        found += [each for each in parts if type(each) is Member]
        level = [
            x for x in parts if not isinstance(x, type | types.ModuleType | types.FunctionType)
        ]
    return list(dict.fromkeys(found))


_forking = threading.local()


def _before_fork() -> None:
    given = _given_to_new_process() if _members else []
    _forking.guests = [(member, member.invite()) for member in given]


def _in_parent() -> None:
    """Waits until the child has its seats, so that its death is seen however soon it comes."""
    deadline = time.monotonic() + 1
    for member, seat in vars(_forking).pop("guests", ()):
        while seat and member.queue.peers.is_waiting(seat) and time.monotonic() < deadline:
            time.sleep(_SPIN)


def _in_child() -> None:
    for member, invitation in vars(_forking).pop("guests", ()):
        member.is_closed = False
        member.sit(peers.WAS_GIVEN, invitation)


_watch_exit()
util.register_after_fork(queue, _watch_exit)
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
