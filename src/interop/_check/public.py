"""The checker's public names. Importing this loads none of the checker."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from interop._check.errors import RaceError, require_engine
from interop._util.shell import running_shell

if TYPE_CHECKING:
    from interop._check.block import Result


@contextlib.contextmanager
def check(
    strict: bool = False, ignore: str | Iterable[str] = (), *, stacks: bool = False
) -> Iterator["Result"]:
    """Look for races in the GPU work of a with-block, on any thread of this process.

    Args:
        strict: Whether to raise for a possible race too, or if a failure kept something from the
            checker.
        ignore: Patterns such as "package:timm", beside the project's.
        stacks: Whether the report has whole stacks.

    Yields:
        A result that prints as the report. Once the block has ended, it has `findings`, `ignored`
            and `unseen`.

    Raises:
        RaceError: At the block's end, if there was a certain race. If the block itself raises, its
            exception goes on, with the races as a note.

    Examples:
        >>> import cupy
        >>> with interop.check() as result:
        ...     total = cupy.ones(8).sum()
        >>> result.findings
        []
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
    """Adds the cell magic `%%interop_check`, for `%load_ext interop` and `import interop`."""

    def interop_check(line: str, cell: str) -> object:
        """Run the cell, and show its races on the GPU: [--strict] [--stacks] [--ignore PATTERN]"""
        require_engine()
        from interop._check import magic

        return magic.run(shell, line, cell)

    shell.register_magic_function(interop_check, "cell")


def register_ipython() -> None:
    if shell := running_shell():
        load_ipython_extension(shell)
