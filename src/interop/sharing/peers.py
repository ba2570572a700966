"""Who has a channel, what they do with it, and whether anyone is left to serve them.

Each copy of a channel has a seat in a shared table. A copy that is still on its way to another
process has one too, or a quick sender could end the channel before a slow one has started.
"""

import os
import time
from typing import NamedTuple

import numpy as np

from interop._native import SharedLock

SENDS, RECEIVES, IS_CLOSED = 1, 2, 4
# Until a copy sends or receives, how it came about is all that we know. One that was given to a
# process is there to be used. One that made the channel, or passed it on, may only be watching. A
# pickle may never be loaded.
WAS_GIVEN, PASSES_ON, IS_PICKLE = 8, 16, 32
# How the latest sender, or receiver, went. FINISHED is for good: nothing more can be sent.
NOBODY, LEFT, KILLED, CLOSED, FINISHED = range(5)

_SEATS = 1024
_WHO, _FLAGS, _TICKET, _EXPIRY = range(4)
_PID_BITS = 22
_IS_EXITING = 4  # PF_EXITING
TABLE_BYTES = 8 * 4 * (_SEATS + 1)


class Life(NamedTuple):
    who: int
    """Its pid and its start time, since pids are reused. 0 once all its threads have ended."""
    is_ending: bool
    """It runs no more code, though the GPU may still run its work."""


def life_of(pid: int) -> Life:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        fields = []
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return Life(0, True)
    is_ending = fields[0] in b"ZX" or bool(int(fields[6]) & _IS_EXITING)
    return Life(int(fields[19]) << _PID_BITS | pid, is_ending)


def pid_of(who: int) -> int:
    return who & ((1 << _PID_BITS) - 1)


def has_gone(who: int) -> bool:
    return life_of(pid_of(who)).who != who


def is_running(who: int) -> bool:
    return life_of(pid_of(who)) == (who, False)


me = 0


def _introduce() -> None:
    global me
    me = life_of(int(os.readlink("/proc/self"))).who


_introduce()
os.register_at_fork(after_in_child=_introduce)


class Seat(NamedTuple):
    number: int
    ticket: int
    """Tells apart those who have had the seat."""


class Peers:
    """The table. A row counts once it has its `who`, which is therefore written last."""

    def __init__(self, memory: memoryview, lock: SharedLock) -> None:
        table = np.frombuffer(memory, np.int64).reshape(-1, 4)
        self._rows, self._lock = table[1:], lock
        self.endings = memory[:32].cast("q")
        """By role. The first counts the tickets, and the last is the latest pid to be killed."""

    def _is_held(self, seat: Seat) -> bool:
        return bool(self._rows[seat.number, _WHO] and self._rows[seat.number, _TICKET] == seat[1])

    def add(self, flags: int, patience: float | None = None) -> Seat | None:
        """Takes a seat for this process. With `patience`, it is for a guest who may not come."""
        with self._lock:
            if self._rows[:, _WHO].all():
                self.review()
            if self._rows[number := int(self._rows[:, _WHO].argmin()), _WHO]:
                return None
            self.endings[0] += 1
            expiry = 0 if patience is None else time.monotonic_ns() + int(patience * 1e9)
            self._rows[number, _FLAGS:] = flags, self.endings[0], expiry
            self._rows[number, _WHO] = me
            return Seat(number, self.endings[0])

    def is_waiting(self, invitation: Seat) -> bool:
        return self._is_held(invitation) and bool(self._rows[invitation.number, _EXPIRY])

    def address(self, invitation: Seat, pid: int) -> None:
        """Says which process is to come. It is then awaited for as long as it runs."""
        with self._lock:
            if self.is_waiting(invitation):
                who = life_of(pid).who or -1 << _PID_BITS | pid
                self._rows[invitation.number] = who, WAS_GIVEN, invitation.ticket, -1

    def join(self, flags: int, invitation: Seat | None) -> Seat:
        with self._lock:
            if invitation and self.is_waiting(invitation):
                self._rows[invitation.number] = me, flags, invitation.ticket, 0
                return invitation
            if seat := self.add(flags):
                return seat
        raise BufferError(f"the channel has {_SEATS} open copies, which is the most. Drop some")

    def change(self, seat: Seat, added: int, removed: int = 0) -> None:
        with self._lock:
            self._rows[seat.number, _FLAGS] = self._rows[seat.number, _FLAGS] & ~removed | added

    def _note(self, role: int, how: int) -> None:
        before = self.endings[role]
        if before != FINISHED and (how != LEFT or before == NOBODY):
            self.endings[role] = how

    def note_killed(self, role: int, who: int) -> None:
        with self._lock:
            self.endings[3] = pid_of(who)
            self._note(role, KILLED)

    def _remove(self, number: int, how: int) -> None:
        who, flags = self._rows[number, :2].tolist()
        roles = flags & (SENDS | RECEIVES)
        if not roles and not flags & (IS_CLOSED | IS_PICKLE):
            roles = SENDS | RECEIVES
        for role in (SENDS, RECEIVES):
            if roles & role:
                self.note_killed(role, who) if how == KILLED else self._note(role, how)
        self._rows[number, _WHO] = 0

    def leave(self, seat: Seat) -> None:
        with self._lock:
            if self._is_held(seat) and self._rows[seat.number, _WHO] == me:
                self._remove(seat.number, LEFT)

    def close(self, seat: Seat, is_for_everyone: bool) -> None:
        with self._lock:
            self.review()
            self._note(SENDS, FINISHED if is_for_everyone else CLOSED)
            if self._rows[seat.number, _FLAGS] & RECEIVES:
                self._note(RECEIVES, CLOSED)
            self.change(seat, IS_CLOSED, SENDS | RECEIVES)

    def review(self) -> None:
        """Frees the seats of those who have died, or have not come."""
        taken = self._rows[:, _WHO] != 0  # a copy, since nonzero() raises if its array changes
        for number in taken.nonzero()[0].tolist():
            row = who, _, _, expiry = self._rows[number].tolist()
            if not who or (who != me and not is_running(who)) or 0 < expiry < time.monotonic_ns():
                with self._lock:
                    if who and self._rows[number].tolist() == row:
                        self._remove(number, KILLED)

    def may_serve(self, role: int, asker: Seat) -> bool:
        """Whether another copy has this role, or may yet take it."""
        ending, others = self.endings[role], self._rows[:, _WHO] != 0
        others[asker.number] = False
        all_flags = self._rows[others, _FLAGS].tolist()
        return ending == NOBODY or any(_may_serve(each, role, ending) for each in all_flags)


def _may_serve(flags: int, role: int, ending: int) -> bool:
    if flags & (SENDS | RECEIVES):
        return bool(flags & role)
    if flags & IS_CLOSED and (role == SENDS or ending == CLOSED):
        return False
    if flags & PASSES_ON:
        return ending == LEFT  # it may start another process, or close the channel
    return bool(flags & WAS_GIVEN) or ending != KILLED
