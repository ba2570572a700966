"""A check of one with-block, in a program that is running already."""

import contextlib
import os
import threading
from collections.abc import Iterable, Iterator

from interop._check import ignores, page, process, wording
from interop._check.findings import Entry, Outcome
from interop._check.journals import Journals

_lock = threading.Lock()
_blocks = 0  # that are open
_watch = contextlib.ExitStack()  # empty if the whole process is being checked anyway


@contextlib.contextmanager
def _watching() -> Iterator[str]:
    global _blocks
    with _lock:
        if not process.folder:
            process.start_in_own_folder(is_late=True)
            _watch.callback(process.stop)
        _blocks += 1
    try:
        assert process.folder
        yield process.folder
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _watch.close()


class Result:
    """What a check has found. It is filled in when the block ends, and prints as the report."""

    def __init__(self, strict: bool, stacks: bool) -> None:
        self._strict, self._stacks = strict, stacks
        self._outcome = Outcome()

    @property
    def findings(self) -> list[Entry]:
        """The findings as `interop check --json` has them, the possible ones included."""
        return self._outcome.findings

    @property
    def ignored(self) -> list[Entry]:
        return self._outcome.ignored

    @property
    def unseen(self) -> list[str]:
        return self._outcome.unseen

    def __repr__(self) -> str:
        return wording.report(self._outcome, self._strict, self._stacks)

    def _repr_html_(self) -> str:
        return page.report(self._outcome, self._strict, self._stacks)


@contextlib.contextmanager
def checking(result: Result, ignore: str | Iterable[str]) -> Iterator[None]:
    """Fills `result` in, however the block ends."""
    patterns = ignores.checked(ignore) + ignores.of_project()
    with _watching() as folder:
        journals = Journals(folder, os.getpid())
        process.flush()
        before = journals.read()
        try:
            yield
        finally:
            process.flush()
            outcome = result._outcome = journals.read(ignores.Ignores(patterns))
            for what in before.unseen:  # a journal has each only once
                outcome.note(what, what in before.faults)
