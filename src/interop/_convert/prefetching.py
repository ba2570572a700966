"""The loops of prefetch(). The source runs on the caller's thread, and only copying elsewhere."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

from interop import _native
from interop._convert import batches, sources, targets
from interop._convert.hooks import HOST
from interop._convert.targets import CURRENT_GPU, Target
from interop._convert.uploads import Route, Upload


class _Outcome:
    """What a read gave, and the program has yet to see: a batch, or else an error."""

    is_large = False

    def __init__(self, batch: Any, error: Exception | None = None) -> None:
        self._batch, self._error = batch, error

    def finish_reading(self) -> None:
        pass

    def take(self) -> Any:
        if self._error:
            try:
                raise self._error
            finally:
                self._error = None  # or the error and this frame would hold each other
        return self._batch


class _Loop:
    """One loop over a source.

    Nothing runs for it between two calls but one upload, so it can be dropped at any time.
    """

    def __init__(self, source: sources.Pass, target: Target) -> None:
        self.source, self.has_ended = source, False
        if target.place is None:
            has_gpu = target.library.hooks.has_gpu() and _native.device_count()
            placer = target.library.hooks.placer
            target = target if placer or not has_gpu else target.but(place=CURRENT_GPU)
        place = target.destination(HOST)
        self._target = target = target if target.place is None else target.but(place=place)
        self._route = None if place == HOST else Route(target, place, source.as_written)
        self._read: collections.deque[tuple[Upload | _Outcome, Callable[[], None] | None]]
        self._read = collections.deque()

    def __iter__(self) -> "_Loop":
        return self

    def _upload_next(self, is_ahead: bool) -> tuple[Upload | _Outcome, Callable[[], None] | None]:
        when_taken = None
        try:
            batch, when_taken = self.source.read()
            if not self._route:
                return _Outcome(batches.convert(batch, self._target, "batch")), when_taken
            return Upload(batch, self._route, is_ahead), when_taken
        except Exception as error:  # StopIteration too
            return _Outcome(None, error), when_taken

    def _read_ahead(self) -> None:
        while len(self._read) < self.source.most_ahead():
            if self._read:
                if type(last := self._read[-1][0]) is _Outcome:
                    return
                last.finish_reading()
            self._read.append(self._upload_next(True))

    def __next__(self) -> Any:
        if self._read:
            self._read[-1][0].finish_reading()
        else:
            self._read.append(self._upload_next(False))
        upload, when_taken = self._read.popleft()
        if when_taken:
            when_taken()
        try:
            batch = upload.take()
        except StopIteration:
            self.has_ended = True
            raise
        if upload.is_large:
            try:
                self._read_ahead()
            except BaseException:  # Ctrl-C
                self._read.appendleft((_Outcome(batch), None))
                raise
        return batch


class Prefetcher:
    """What prefetch() gives for a source that is no library's loader.

    Each loop over it goes through the source afresh, unless next() has begun one. Over an iterator,
    each goes on where the last was left.
    """

    def __init__(self, source: Any, target: Target, depth: int) -> None:
        self._holder, self._target, self._depth = [source], target, depth
        self._begun: _Loop | None = None
        # Lightning looks for these in a way that passes __getattr__ by.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(source, name):
                setattr(self, name, getattr(source, name))

    @property
    def __wrapped__(self) -> Any:
        return self._holder[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_holder":
            raise AttributeError(name)
        return getattr(self._holder[0], name)

    def __reduce__(self) -> Any:
        return _maker(self._target, self._depth), (self._holder[0],)

    def __iter__(self) -> Iterator[Any]:
        loop, self._begun = self._begun, None
        if not loop or loop.has_ended:
            loop = _Loop(sources.Pass(self._holder, self._depth), self._target)
        if loop.source.is_one_shot:
            self._begun = loop
        return loop

    def __next__(self) -> Any:
        self._begun = self._begun or _Loop(sources.Pass(self._holder, self._depth), self._target)
        return next(self._begun)

    def close(self) -> None:
        """Ends what next() has begun. Batches read ahead of an iterator wait for the next loop."""
        if self._begun and not self._begun.source.is_one_shot:
            self._begun = None

    def __len__(self) -> int:
        return len(self._holder[0])

    def __bool__(self) -> bool:
        return True


def _made_again(library: str, device: Any, dtype: Any, depth: int, source: Any) -> Any:
    return around(source, targets.made_from(library, dtype, device, True, None), depth)


def _maker(target: Target, depth: int) -> Callable[[Any], Any]:
    """Gives a function that prefetches a loader, and can be pickled."""
    names = {None: None, HOST: "cpu", CURRENT_GPU: "cuda"}
    device = (
        names.get(target.place, target.place) if target.own_device is None else target.own_device
    )
    return functools.partial(_made_again, target.library.name, device, target.dtype, depth)


def _convert_on_host(library: str, dtype: Any, batch: Any) -> Any:
    if library not in ("torch", "numpy"):
        raise TypeError(
            f"a framework has built a loader of its own from prefetch(loader, {library!r}), and "
            "cannot carry such arrays. Put prefetch() around the loader that it gives back"
        )
    return batches.convert(batch, targets.made_from(library, dtype, None, None, None))


def around(source: Any, target: Target, depth: int) -> Any:
    prefetcher_of = functools.partial(Prefetcher, target=target, depth=depth)
    for home in sources.loaders():
        if home.is_loader(source):
            on_host = functools.partial(_convert_on_host, target.library.name, target.dtype)
            return home.dressed(source, prefetcher_of, on_host, _maker(target, depth))
    return prefetcher_of(source)
