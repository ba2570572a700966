"""The checker's errors. Importing this loads none of the checker."""

import sys
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any


class CannotCheckError(RuntimeError):
    """The checker cannot run in this process."""


def require_engine() -> None:
    """Raises if interop was built without the checker's native module."""
    if not find_spec("interop._check._engine"):
        raise CannotCheckError(
            f"this build of interop has no checker, since it cannot read the frames of Python "
            f"{sys.version.split()[0]}. Use an older Python, or a newer interop"
        )


class RaceError(RuntimeError):
    """A check found races. Its text is the report, and `findings` has them as `--json` does."""

    __module__ = "interop"

    def __init__(self, report: str, findings: Iterable[dict[str, Any]] = ()) -> None:
        super().__init__(report)
        self.findings = list(findings)
