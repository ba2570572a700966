"""Prints how many of the reported races `interop check` and torch's sanitizer find, by kind."""

import collections
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import process
from support.checking import PROGRAMS, check
from support.marks import Marked

reported = Marked(PROGRAMS / "reported.py")
racy, twins = (check(reported.path, form).certain for form in ("racy", "fixed"))
flagged = json.loads(
    process.python(reported.path, "racy", "sanitized", TORCH_CUDA_SANITIZER="1").stdout
)
rows = collections.defaultdict(list)
for name, (_, marks) in reported.programs.items():
    ours, twin = reported.is_named(name, racy), bool(reported.findings_in(name, twins))
    rows[marks["kind"].capitalize()].append((1, ours, flagged[name], twin))
print("| Kind | Programs | `interop check` | torch's sanitizer | Twins that we flag |")
print("|---|--:|--:|--:|--:|")
for kind, verdicts in rows.items():
    print("|", " | ".join([kind, *(str(sum(each)) for each in zip(*verdicts, strict=True))]), "|")
print("Missed:", *reported.missed(racy))
