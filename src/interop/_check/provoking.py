"""`interop run --provoke`: makes the races in a report go wrong."""

import atexit
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from interop._check import _engine, process, sources, wording
from interop._check.errors import CannotCheckError
from interop._check.findings import Entry
from interop._util.tables import printable

SETTINGS = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "CUDA_MODULE_LOADING": "EAGER"}
"""Without these a held stream stops those that share its queue, and the loading of any kernel."""

Line = tuple[str, int]
Lines = tuple[Line, Line | None]


class Race(NamedTuple):
    earlier: Lines
    later: Lines

    def __str__(self) -> str:
        lines = (inner or own for own, inner in (self.earlier, self.later))
        return " and ".join(sources.where({"file": file, "line": line}) for file, line in lines)


def _line(site: Entry) -> Line:
    match site:
        case {"file": str(file), "line": int(line)} if 0 <= line < 1 << 31:
            return file, line
    raise ValueError(f"{site} is no line")


def _lines(site: Entry) -> Lines:
    return _line(site), _line(site["inner"]) if "inner" in site else None


def read(path: str) -> list[Race]:
    """Reads the races to provoke from a report.

    A stale graph needs no help to go wrong, so those are left out.
    """
    try:
        report = json.loads(Path(path).read_bytes())
        if report["version"] != 1:
            raise ValueError(f"its version is {report['version']!r}")
        pairs = [
            (finding["earlier"]["site"], finding["later"]["site"])
            for finding in report["findings"]
            if finding["kind"] != "stale graph"
        ]
        races = [Race(_lines(first), _lines(then)) for first, then in pairs if first and then]
    except (ValueError, LookupError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not from `interop check --json`: {cause}") from None
    if not races:
        raise ValueError(f"{path} lists no race that holding a stream could provoke")
    return list(dict.fromkeys(races))


def _outcome(held: int, provoked: int, timed_out: int) -> str:
    if provoked:
        return f"provoked {wording.count(provoked, 'time', 'times')}"
    if timed_out:
        return "timed out, since the second line did not run while the first was held"
    if held:
        return "not provoked, since the program waited for the first line, or ended"
    return "not reached. If the lines have moved, check again"


def _report(races: list[Race], pid: int, always: bool) -> None:
    """A child that has met none of them stays silent."""
    if pid != os.getpid():
        return
    counts = _engine.finish_provoking()
    for race, each in zip(races, counts, strict=True):
        if always or any(each):
            print(printable(f"interop run: {race}: {_outcome(*each)}"), file=sys.stderr)


def start(path: str, is_first_process: bool) -> None:
    try:
        races = read(path)
        if not process.folder:
            process.start_in_own_folder()
    except (OSError, ValueError, CannotCheckError) as error:
        print(f"interop run: process {os.getpid()} provokes nothing: {error}", file=sys.stderr)
        return
    _engine.start_provoking(races)
    atexit.register(_report, races, os.getpid(), is_first_process)
