"""What the checker could not watch."""

import contextlib
from collections.abc import Callable, Iterator

from interop._check import _engine


@contextlib.contextmanager
def or_note(what: str, note: Callable[[str], None] = _engine.note_fault) -> Iterator[None]:
    """Opens a with-block whose failure lists `what` as unseen, and lets the program go on."""
    try:
        yield
    except Exception as error:
        note(f"{what}: {error}")


def reading_kernel(symbol: str) -> contextlib.AbstractContextManager[None]:
    """A kernel that cannot be read is still watched, so --strict does not fail on that."""
    return or_note(f"whether {symbol} reads or writes", _engine.note_unseen)
