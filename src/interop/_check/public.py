"""The checker's public names. Importing this loads none of the checker."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from interop._util.shell import running_shell

if TYPE_CHECKING:
    from interop._check.block import Result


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


@contextlib.contextmanager
def check(
    strict: bool = False, ignore: str | Iterable[str] = (), *, stacks: bool = False
) -> Iterator["Result"]:
    """Look for races in the GPU work of a with-block, on any thread of this process.

    It raises `RaceError` at its end if there was a certain race. With `strict`, it also does for
    a possible one, or if a failure kept something from the checker. `ignore` adds patterns to the
    project's, and `stacks` puts whole stacks in the report.

    The block's value has `findings`, `ignored` and `unseen` once it has ended, and prints as the
    report. If the block itself raises, its exception goes on, with the races as a note.
    """
    require_engine()
    from interop._check import block

    result = block.Result(strict, stacks)
    try:
        with block.checking(result, ignore):
            yield result
    except BaseException as error:
        if result.findings:
            error.add_note(repr(result))
        raise
    outcome = result._outcome
    if outcome.failing(strict) or (strict and outcome.faults):
        raise RaceError(repr(result), outcome.failing(strict))


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext interop` adds the cell magic `%%interop_check`, as `import interop` does."""

    def interop_check(line: str, cell: str) -> object:
        """Run the cell, and show its races on the GPU: [--strict] [--stacks] [--ignore PATTERN]"""
        require_engine()
        from interop._check import magic

        return magic.run(shell, line, cell)

    shell.register_magic_function(interop_check, "cell")


def register_ipython() -> None:
    if shell := running_shell():
        load_ipython_extension(shell)
