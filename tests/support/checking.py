"""Runs programs under `interop check`."""

import json
import os
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace

from support import cupti, process, sim

PROGRAMS = sim.ROOT / "tests" / "programs"
LATCHES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}  # for a program that needs independent streams


def check(*arguments, **options):
    """What --json wrote, with the command's own status and output."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "findings.json")
        result = process.python("-m", "interop", "check", "--json", path, *arguments, **options)
        assert path.exists() and path.read_text(), result.stderr
        written = json.loads(path.read_text())
    certain = [finding for finding in written["findings"] if finding["certain"]]
    return SimpleNamespace(**written, **vars(result), certain=certain)


START = "import ctypes, os, sys\nimport interop\nfrom support.checked import *\nx = device()\n"
FIRST = START.count("\n") + 1


def install(folder, files):
    """As packages in folder/site-packages."""
    for name, text in files.items():
        path = folder / "site-packages" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def variables():
    """What a checked program needs on the simulated driver."""
    return cupti.build() if sim.library else {}


def simulated(folder, body, *words, name="script.py", **options):
    """Checks START and `body`, on the simulated driver unless there is a GPU."""
    (folder / name).write_text(START + textwrap.dedent(body))
    if not sim.library:  # our helpers count as an installed package there too
        (packages := folder / "site-packages").mkdir()
        (packages / "support").symlink_to(Path(__file__).parent)
        options["PYTHONPATH"] = os.pathsep.join([str(packages), os.environ.get("PYTHONPATH", "")])
    return check(*(words or [name]), cwd=folder, **variables() | options)


def verdicts(*parts, **options):
    """The findings as (kind, first line, second line, is it certain), and the whole result.

    Lines go by the comments that end them. The program itself must succeed.
    """
    body = "".join(map(textwrap.dedent, parts))
    with tempfile.TemporaryDirectory() as folder:
        result = simulated(Path(folder), body, **options)
    assert not result.status, result.stderr
    lines = (START + body).splitlines()
    result.mark = lambda site: lines[site["line"] - 1].rpartition("  # ")[2].strip()
    races = [
        (
            f["kind"],
            result.mark(f["earlier"]["site"]),
            result.mark(f["later"]["site"]),
            f["certain"],
        )
        for f in result.findings
    ]
    return races, result
