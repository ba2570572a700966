"""Where in the program memory was asked for."""

import contextlib
import functools
import importlib.util
import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

from interop import _native
from interop._util.tables import Table, top

Stack = tuple[str, ...]
_LINES_SHOWN = 3

library_packages = {"interop"}
"""Their frames are left out of a stack. The registry adds the array libraries."""


def library_paths() -> tuple[str, ...]:
    paths = [contextlib.__file__, "<frozen "]
    for package in library_packages:
        with contextlib.suppress(ValueError):  # the program has blocked its import
            spec = importlib.util.find_spec(package)
            folders = (spec and spec.submodule_search_locations) or ()
            paths += [os.path.join(folder, "") for folder in folders]
    return tuple(paths)


class Line(str):
    """A text of the form file:line, which also knows the lines that called it."""

    stack: Stack

    def __new__(cls, stack: Stack) -> Self:
        line = super().__new__(cls, stack[0] if stack else "(unknown)")
        line.stack = stack
        return line

    def __getnewargs__(self) -> tuple[Stack]:  # type: ignore[override]
        return (self.stack,)


@functools.lru_cache(4096)
def line_of(number: int) -> Line:
    return Line(_native.stack_of(number))


def signed_bytes(size: int) -> str:
    return ("-" if size < 0 else "") + _native.format_bytes(abs(size))


class Source(NamedTuple):
    source: str
    """file:line. Its callers tell two rows of one line apart."""
    library: str
    blocks: int
    live: int

    @property
    def stack(self) -> Stack:
        """That line and its callers, up to 12, without the libraries' own."""
        return getattr(self.source, "stack", (self.source,))


class Sources(list[Source]):
    """Bytes by stack and library, largest first. It prints as a table."""

    @classmethod
    def summed(cls, parts: Iterable[tuple[Stack, str, int, int]]) -> Self:
        counts: Counter[tuple[Stack, str]] = Counter()
        sizes: Counter[tuple[Stack, str]] = Counter()
        for stack, library, blocks, size in parts:
            counts[stack, library] += blocks
            sizes[stack, library] += size
        rows = (
            Source(Line(key[0]), key[1], counts[key], size) for key, size in sizes.most_common()
        )
        return cls(row for row in rows if row.blocks or row.live)

    def _label(self, source: Source) -> str:
        """A few callers, or as many as tell it from the other rows."""
        others = [each.stack for each in self if each.stack != source.stack]
        depth = _LINES_SHOWN
        while any(other[:depth] == source.stack[:depth] for other in others):
            depth += 1
        here = os.path.join(os.getcwd(), "")
        return " < ".join(line.removeprefix(here) for line in source.stack[:depth]) or source.source

    def table(self, title: str = "Tracked memory by source line") -> Table:
        rows = ([self._label(s), s.library, str(s.blocks), signed_bytes(s.live)] for s in self)
        return top(title, ["source", "library", "blocks", "live"], rows, len(self))

    def __repr__(self) -> str:
        return self.table().as_text()

    def _repr_html_(self) -> str:
        return self.table().as_html()
