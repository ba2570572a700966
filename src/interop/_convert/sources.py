"""One pass through a source of batches, and how far it can be read ahead unseen."""

import collections
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from interop._convert import libraries
from interop._convert.hooks import Loaders, Reading
from interop._util import generators

# A sampler draws its seed at the first read. A source that draws at this many goes on drawing.
_MOST_DRAWS = 3


def loaders() -> list[Loaders]:
    return [each.hooks.loaders() for each in libraries.in_use() if each.hooks.loaders]


def _is_ours_alone(holder: Any) -> bool:
    """Whether nothing else leads to the iterators that it holds, or to those that they draw on."""
    parts = [each for each in gc.get_referents(holder) if isinstance(each, Iterator)]
    # As many references come from this list as from the holder. A new object shows how many more
    # come from the counting itself.
    ours = collections.Counter(map(id, parts + parts))
    parts.append(iter(()))
    *others, base = [sys.getrefcount(each) - ours[id(each)] for each in parts]
    parts.pop()
    if any(count >= base for count in others):
        return False
    return all(map(_is_ours_alone, parts))


class Pass:
    """One pass over a source.

    `holder` has the source. For an iterator, it must be our only reference to that.
    """

    def __init__(self, holder: list[Any], depth: int) -> None:
        self._holder, self._depth, self._loaders = holder, depth, loaders()
        self._draws: int | None = 0
        """How many reads have used a global generator. None once one has not."""
        source = holder[0]
        home = next((each for each in self._loaders if each.is_loader(source)), None)
        iterator = home.start(source) if home else iter(source)
        self.is_one_shot = iterator is source
        self._is_settled = not self.is_one_shot
        if home and not self.is_one_shot:
            reading = home.reading(source, iterator)
        elif self.is_one_shot:
            reading = Reading(lambda: (next(holder[0]), None), depth)
        else:
            # Any other iterable may go on from where it was left.
            starts_afresh = isinstance(source, Sequence) or libraries.is_array(source)
            reading = Reading(lambda: (next(iterator), None), depth if starts_afresh else 0)
        self._read, self.as_written = reading.read, reading.as_written
        self._ahead = 0 if hasattr(source, "state_dict") else min(depth, reading.most_ahead)

    def _random_state(self) -> list[bytes]:
        return [generators.state(), *(each.random_state() for each in self._loaders)]

    def read(self) -> tuple[Any, Callable[[], None] | None]:
        if self._draws is None or not self._ahead:
            return self._read()
        before, result = self._random_state(), self._read()
        self._draws = None if self._random_state() == before else self._draws + 1
        if self._draws == _MOST_DRAWS:
            self._ahead = 0
        return result

    def most_ahead(self) -> int:
        """Says how many batches may be read ahead.

        Reading ahead would change the order in which the source and the step draw numbers, and
        would move an iterator on under anyone else who has it.
        """
        if self._draws is not None:
            return 0
        if not self._is_settled:
            if any(each.is_watched() for each in self._loaders):
                return 0
            self._is_settled = _is_ours_alone(self._holder)
        return self._ahead if self._is_settled else 0
