"""`interop check`: runs a program, and reports what its processes' journals say."""

import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import TextIO

from interop._check import findings, journals, process, wording
from interop._check.ignores import Ignores
from interop._cli import launch


def _run(command: Sequence[str], env: dict[str, str]) -> int:
    """Outlives the program, so that there is a report however it ends."""
    with subprocess.Popen(command, env=env, close_fds=False) as program:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to both
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: program.send_signal(received))
        status = program.wait()
    return 128 - status if status < 0 else status


def run(
    command: Sequence[str],
    strict: bool,
    stacks: bool,
    patterns: list[str],
    json_file: TextIO | None,
) -> int:
    try:
        process.require_cupti()
    except process.CannotCheckError as error:
        print(f"interop check: {error}", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="interop-check-", ignore_cleanup_errors=True) as folder:
        status = _run(command, launch.environment(**{process.FOLDER: folder}))
        outcome = journals.Journals(folder).read(Ignores(patterns), is_complete=True)
    if json_file:
        whole = {"version": 1, "status": status} | dataclasses.asdict(outcome)
        print(json.dumps(whole, indent=1), file=json_file, flush=True)
    print(wording.report(outcome, strict, stacks), file=sys.stderr)
    if outcome.failing(strict):
        return 1
    return status or findings.INCOMPLETE * bool(strict and outcome.faults)
