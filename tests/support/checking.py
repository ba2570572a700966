"""Runs programs under `interop check`."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support import process, sim

PROGRAMS = sim.ROOT / "tests" / "programs"


def check(*arguments, **options):
    """What --json wrote, with the command's own status and output."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "findings.json")
        result = process.python("-m", "interop", "check", "--json", path, *arguments, **options)
        assert path.exists() and path.read_text(), result.stderr
        written = json.loads(path.read_text())
    certain = [finding for finding in written["findings"] if finding["certain"]]
    return SimpleNamespace(**written, **vars(result), certain=certain)
