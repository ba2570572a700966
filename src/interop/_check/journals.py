"""Reads the journals that watched processes write, in the form of engine/journal.cpp."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from interop._check import findings, fixes, wording
from interop._check.findings import Entry, Outcome
from interop._check.ignores import Ignores

_SHARED_LOG = ".shared"  # of engine/shared_log.cpp
_FRAME = ("file", "line", "function", "origin")
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)


class _Journal:
    """One process's. A line that has been written changes only in its count."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: list[bytes] = []
        self._counts: dict[int, int] = {}
        self._frames: dict[int, tuple[int, Entry]] = {}

    def _add_stack(self, site: Entry | None) -> None:
        if not site:
            return
        stack: list[Entry] = []
        frames, at = self._frames, site["stack"]
        while at in frames and len(stack) < len(frames):
            at, frame = frames[at]
            stack.append(frame)
        own = {key: site[key] for key in _FRAME[:3]}
        inner = next((frame for frame in stack if frame["origin"] != "plumbing"), own)
        site |= {"inner": {key: inner[key] for key in own}, "stack": stack[::-1]}

    def _race(self, entry: Entry) -> Entry:
        for use in (entry["earlier"], entry["later"]):
            for site in (use["site"], use["block"]["allocated"], use["block"]["freed"]):
                self._add_stack(site)
        self._add_stack(entry["hand_over"] and entry["hand_over"]["site"])
        entry["fix"] = fixes.fix(entry)
        wording.describe(entry)  # fails on one that is damaged
        return entry

    def _take(self, index: int, line: bytes, outcome: Outcome) -> Iterator[Entry]:
        entry = json.loads(line.decode(errors="replace"))
        before, self._counts[index] = self._counts.get(index, 0), int(entry["count"])
        entry["count"] -= before
        if entry["count"] <= 0:
            return
        if entry["kind"] == "frame":
            self._frames[entry["id"]] = entry["caller"], {key: entry[key] for key in _FRAME}
        elif entry["kind"] == "work":
            outcome.launches += entry["count"]
            outcome.processes += 1
        elif entry["kind"] == "unseen":
            outcome.note(str(entry["what"]), bool(entry["is_fault"]))
        else:
            yield self._race(entry)

    def new_races(self, outcome: Outcome, is_complete: bool) -> Iterator[Entry]:
        """Reads a journal's new races, and puts its other entries into `outcome`."""
        whose = f"the journal of process {self._path.name.partition('-')[0]}"
        try:
            *lines, unfinished = self._path.read_bytes().split(b"\n")
        except OSError as error:
            return outcome.note(f"the findings in {whose}: {error.strerror}", True)
        is_damaged = is_complete and bool(unfinished)
        for index, line in enumerate(lines):
            if self._lines[index : index + 1] == [line]:
                continue
            try:
                yield from self._take(index, line, outcome)
            except _DAMAGE:
                is_damaged = True
        self._lines = lines
        if is_damaged:
            outcome.note(f"some of the findings in {whose}, which is damaged", True)


class Journals:
    """The journals of a check's processes.

    Each read() gives what has happened since the one before.
    """

    def __init__(self, folder: str, process: int | None = None) -> None:
        self._folder, self._prefix = folder, f"{process}-" if process else ""
        self._journals: dict[str, _Journal] = {}

    def read(self, ignores: Ignores | None = None, *, is_complete: bool = False) -> Outcome:
        """Reads what is new.

        `is_complete` once the processes have ended, so that none is in the middle of a line.
        """
        outcome = Outcome()
        try:
            names = sorted(set(os.listdir(self._folder)) - {_SHARED_LOG})
            names = [name for name in names if name.startswith(self._prefix)]
        except OSError as error:
            names = []
            outcome.note(f"the findings in {self._folder}: {error.strerror}", True)
        races: list[Entry] = []
        for name in names:
            journal = self._journals.setdefault(name, _Journal(Path(self._folder, name)))
            races += journal.new_races(outcome, is_complete)
        verdicts = [(race, ignores and ignores.cover(race)) for race in races]
        outcome.findings = findings.merged(race for race, is_ignored in verdicts if not is_ignored)
        outcome.ignored = findings.merged(race for race, is_ignored in verdicts if is_ignored)
        outcome.unmatched = ignores.unmatched() if ignores else []
        return outcome
