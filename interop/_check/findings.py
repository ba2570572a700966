"""Reads the journals that watched processes write."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Entry = dict[str, Any]


@dataclass
class Outcome:
    findings: list[Entry] = field(default_factory=list)
    """The certain ones first."""
    unseen: list[str] = field(default_factory=list)
    launches: int = 0
    """Kernels, copies, fills and graphs. A process that is killed may have had up to twice that."""
    processes: int = 0

    def failing(self, strict: bool) -> list[Entry]:
        return [finding for finding in self.findings if strict or finding["certain"]]


def _lines_of(finding: Entry) -> tuple[Any, ...]:
    sites = (finding[use]["site"] or {} for use in ("earlier", "later"))
    return finding["kind"], *((site.get("file"), site.get("line")) for site in sites)


class Journals:
    """Each read() gives what has happened since the one before."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._counts: dict[tuple[str, int], int] = {}
        self._texts: dict[str, bytes] = {}

    def _new_entries(self) -> Iterator[Entry]:
        for name in sorted(os.listdir(self._folder)):
            with open(os.path.join(self._folder, name), "rb") as file:
                text = file.read()
            if text == self._texts.get(name):
                continue
            self._texts[name] = text
            # What follows the last newline is still being written.
            for index, line in enumerate(text.split(b"\n")[:-1]):
                entry = json.loads(line.decode(errors="replace"))
                before = self._counts.get((name, index), 0)
                self._counts[name, index] = entry["count"]
                if entry["count"] > before:
                    yield entry | {"count": entry["count"] - before}

    def read(self) -> Outcome:
        outcome = Outcome()
        races = []
        for entry in self._new_entries():
            if entry["kind"] == "work":
                outcome.launches += entry["count"]
                outcome.processes += 1
            elif entry["kind"] != "unseen":
                races.append(entry)
            elif entry["what"] not in outcome.unseen:
                outcome.unseen.append(entry["what"])
        merged: dict[tuple[Any, ...], Entry] = {}
        for race in sorted(races, key=lambda race: not race["certain"]):
            first = merged.setdefault(_lines_of(race), race)
            if first is not race and first["certain"] == race["certain"]:
                first["count"] += race["count"]
        outcome.findings = list(merged.values())
        return outcome
