"""Runs other libraries' own tests plain and under `interop run --safe`, and lists what differs.

python tests/support/library_suites.py [-k EXPRESSION] TESTS...

Each of TESTS is a file, or the name of a module in an installed package. It runs in two processes
of its own. The exit status is 1 if any test differs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

# pytest cannot place Numba's modules from their files, and its wheel lacks their conftest.py.
MODULE = """
import pytest
from {} import *

@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):
    request.cls._dump_failed_filechecks = False
"""


def outcomes(path, expression, safe):
    """For each test: (how it ended, why). A hand-over that goes unprotected is an error."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [sys.executable, *["-m", "interop", "run", "--safe", "--"] * safe, "-m", "pytest"]
        command += ["-q", "-c", os.devnull, "-p", "no:cacheprovider", "-k", expression]
        command += [f"--junitxml={report}"]
        if not path.endswith(".py"):
            Path(folder, "test_all.py").write_text(MODULE.format(path))
        command.append(os.path.abspath(path) if path.endswith(".py") else "test_all.py")
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if not report.exists():
            return {"the whole file": ("crash", (result.stdout + result.stderr)[-2000:])}
        found = {}
        for case in ElementTree.parse(report).iter("testcase"):
            ends = [(each.tag, each.text) for each in case if not each.tag.startswith("system")]
            name = f"{case.get('classname').rpartition('.')[2]}.{case.get('name')}"
            found[name] = (ends or [("passed", "")])[0]
        return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("-k", dest="expression", default="")
    parser.add_argument("--jobs", type=int, default=8)
    arguments = parser.parse_args()
    differences = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = {
            path: [pool.submit(outcomes, path, arguments.expression, safe) for safe in (0, 1)]
            for path in arguments.files
        }
        for path, pair in runs.items():
            plain, safe = (run.result() for run in pair)
            print(Path(path).name, dict(Counter(end for end, _ in plain.values())), flush=True)
            for test in sorted(plain | safe):
                before, after = (run.get(test, ("missing", "")) for run in (plain, safe))
                if before[0] != after[0]:
                    differences += 1
                    print(f"  {test}: {before[0]}, then {after[0]}")
                    print((after[1] or before[1] or "")[-1500:], flush=True)
    print(differences, "differ")
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
