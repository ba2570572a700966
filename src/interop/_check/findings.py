"""What a check found."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

Entry = dict[str, Any]
INCOMPLETE = 3
"""The exit status of a strict check that had faults."""


@dataclass
class Outcome:
    status: int = 0
    """The program's, as a shell gives it."""
    findings: list[Entry] = field(default_factory=list)
    """The certain ones first."""
    unseen: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Those of `unseen` that a failure kept from the checker, and not one of its limits."""
    launches: int = 0
    """Kernels, copies, fills and graphs. A process that is killed may have had up to twice that."""
    processes: int = 0
    ignored: list[Entry] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    """The patterns to ignore that have matched nothing."""

    def failing(self, strict: bool) -> list[Entry]:
        return [finding for finding in self.findings if strict or finding["certain"]]

    def note(self, what: str, is_fault: bool) -> None:
        if what not in self.unseen:
            self.unseen.append(what)
            if is_fault:
                self.faults.append(what)


def line_of(site: Entry | None) -> tuple[str, int] | None:
    return (site["file"], site["line"]) if site else None


def is_between_processes(finding: Entry) -> bool:
    return bool(finding["earlier"].get("process") != finding["later"].get("process"))


def _identity(finding: Entry) -> tuple[Any, ...]:
    sites = [finding[use]["site"] for use in ("earlier", "later")]
    sites += [site and site["inner"] for site in sites]
    return finding["kind"], *map(line_of, sites)


def merged(races: Iterable[Entry]) -> list[Entry]:
    """Merges the races between the same lines."""
    found: dict[tuple[Any, ...], Entry] = {}
    for race in sorted(races, key=lambda race: not race["certain"]):
        first = found.setdefault(_identity(race), race)
        if first is not race and first["certain"] == race["certain"]:
            first["count"] += race["count"]
    # A comparison of bytes gives no second line. A trap may have shown that since.
    known = {_identity(race)[:2] for race in found.values() if race["later"]["site"]}
    return [r for r in found.values() if r["later"]["site"] or _identity(r)[:2] not in known]
