"""`interop check`: runs a program, and reports what its processes' journals say."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from interop._check import findings, journals, process, wording
from interop._check.errors import CannotCheckError
from interop._check.ignores import Ignores
from interop._cli import launch


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(1) != b"{":  # it may be a huge checkpoint
            return False
    try:
        return {"version", "findings"} <= json.loads(path.read_bytes()).keys()
    except ValueError:
        return False


def require_room_for_report(path: Path) -> None:
    """Raises OSError if a report cannot be written there, or would replace something else."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder")
    if path.is_file() and path.stat().st_size and not _is_report(path):
        raise FileExistsError(f"{path} exists and is no report. Name a file before the script")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written")


def _write_report(path: Path, outcome: findings.Outcome) -> bool:
    try:
        require_room_for_report(path)  # the program may have made it
        path.write_text(json.dumps({"version": 1} | dataclasses.asdict(outcome), indent=1) + "\n")
    except OSError as error:
        print(f"interop check: --json: {error}", file=sys.stderr)
        return False
    return True


def _run(command: Sequence[str], env: dict[str, str]) -> int:
    """Outlives the program, so that there is a report however it ends."""
    with subprocess.Popen(command, env=env, close_fds=False) as program:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to both
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: program.send_signal(received))
        status = program.wait()
    return 128 - status if status < 0 else status


def run(
    command: Sequence[str], strict: bool, stacks: bool, patterns: list[str], report: Path | None
) -> int:
    try:
        process.require_cupti()
    except CannotCheckError as error:
        print(f"interop check: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="interop-check-", ignore_cleanup_errors=True) as folder:
        status = _run(command, launch.environment(**process.variables_for_children(folder)))
        outcome = journals.Journals(folder).read(Ignores(patterns), is_complete=True)
    outcome.status = status
    print(wording.report(outcome, strict, stacks), file=sys.stderr)
    is_saved = not report or _write_report(report, outcome)
    if outcome.failing(strict):
        return 1
    if not is_saved:
        return 2
    return status or (findings.INCOMPLETE if strict and outcome.faults else 0)
