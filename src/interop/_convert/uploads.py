"""One batch on its way to the GPU.

Its host arrays go up into memory of ours, on a stream of their own. When the program takes the
batch, they are copied on into the library's own arrays, on the stream that is current then. That
copy is within the GPU and so is quick, and it makes the results ordinary arrays of that stream.
"""

import threading
from collections.abc import Callable
from typing import Any

from interop import _native
from interop._convert import batches, casts, dense, libraries
from interop._convert.copies import new_buffer
from interop._convert.hooks import HOST
from interop._convert.nesting import Nest
from interop._convert.targets import Target
from interop._native import Buffer, Stream

# A smaller batch is uploaded in less time than it takes to overlap that.
_LARGE = 2 << 20


class Route:
    """What the batches of one loop share."""

    def __init__(self, target: Target, gpu: int, as_written: Callable[..., Any] | None) -> None:
        self.target, self.gpu, self.as_written = target, gpu, as_written
        self.stream = Stream(gpu)
        self.from_fresh = target.but(may_refill=False)
        # A Buffer needs no second copy.
        is_final = target.library.name == "interop"
        self.from_staged = self.from_fresh.but(copy=None if is_final else True)

    def consumer(self) -> Stream:
        return _native.resolve_stream(self.target.stream_on(self.gpu), self.gpu)


def _on_host(array: Any, target: Target) -> Any:
    """Gives what wrap() takes, if these are plain numbers in the host's memory. Otherwise None."""
    source = libraries.KNOWN.get(type(array))
    if not source and (libraries.of_sparse(array) or libraries.moves_itself(array)):
        return None
    if not source:
        array, source = dense.with_library(array, target)
    if not source or not source.hooks.is_plain(array) or source.hooks.place_of(array) != HOST:
        return None
    if source.name == "numpy" and array.dtype.kind in libraries.NOT_NUMBERS:
        return None
    return source.hooks.leaving(array, False)[0] if source.hooks.leaving else array


def _are_pinned(sources: dict[int, Buffer]) -> bool:
    return all(each.is_device_accessible for each in sources.values())


class Upload:
    def __init__(self, batch: Any, route: Route, is_ahead: bool) -> None:
        self._route, self._nest = route, Nest(batch, "batch", libraries.moves_itself)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._staged: dict[int, Buffer] = {}
        self._is_unawaited = False
        self._is_cast: set[int] = set()
        self._consumer: Stream | None = None
        self._results = self._nest.take_arrays()
        sources = self._host_buffers()
        self.is_large = sum(each.nbytes for each in sources.values()) >= _LARGE
        # The upload of any other pinned array must be waited for, and so goes past the steps.
        is_plain = route.as_written or not any(x.is_device_accessible for x in sources.values())
        if is_plain and not (self.is_large or is_ahead):
            self._results = self._converted(
                self._results_with(sources),
                route.from_fresh
                if route.as_written and len(sources) == len(self._results)
                else route.target,
            )
            return
        self._prepare(sources)
        others = {at: each for at, each in enumerate(self._results) if at not in sources}
        self._results = self._placed([None] * len(self._results), others, route.target)
        self._consumer = route.consumer() if others and is_ahead else None
        if is_ahead and sources and route.as_written and _are_pinned(sources):
            self._stage(sources, must_wait=False)
        elif is_ahead and sources:
            self._thread = threading.Thread(
                target=self._stage, args=[sources], name="interop.prefetch"
            )
            self._thread.start()
        elif sources:
            self._stage(sources)

    def _results_with(self, sources: dict[int, Buffer]) -> list[Any]:
        return [sources.get(at, each) for at, each in enumerate(self._results)]

    def _converted(self, arrays: list[Any], target: Target) -> list[Any]:
        return batches.converted(arrays, target, self._nest.is_nested, self._nest.name_of)

    def _placed(self, results: list[Any], arrays: dict[int, Any], target: Target) -> list[Any]:
        places, nest = list(arrays), self._nest
        made = batches.converted(
            [*arrays.values()], target, nest.is_nested, lambda at: nest.name_of(places[at])
        )
        for at, each in zip(places, made, strict=True):
            results[at] = each
        return results

    def _host_buffers(self) -> dict[int, Buffer]:
        found, route, at = {}, self._route, 0
        try:
            for at, array in enumerate(self._results):
                if (ready := _on_host(array, route.target)) is not None:
                    fresh = route.as_written(ready, route.stream) if route.as_written else ready
                    found[at] = _native.wrap(fresh)
        except Exception as error:
            batches.raise_about(self._nest.name_of(at), error)
        return found

    def _prepare(self, sources: dict[int, Buffer]) -> None:
        """Gets a batch's arrays ready to upload.

        A cast is left to the GPU, unless the host would have to wait for it or it cannot.
        """
        route, numpy, target = self._route, libraries.named("numpy"), self._route.target
        for at, source in sources.items():
            try:
                dtype, must_fit = casts.dtype_for(source.dtype, target, self._nest.is_nested)
                dtypes = source.dtype, dtype
                if dtype != source.dtype and (
                    must_fit or not casts.caster([target.library], route.gpu, dtypes)
                ):
                    if must_fit:
                        casts.require_fit(source.to_numpy(), numpy, dtype, target)
                    sources[at] = _native.wrap(source.to_numpy().astype(dtype))
                    self._is_cast.add(at)
            except Exception as error:
                batches.raise_about(self._nest.name_of(at), error)
            if sources[at].is_device_accessible:
                source.mark_ready()  # or its upload would wait for the steps queued meanwhile

    def _stage(self, sources: dict[int, Buffer], must_wait: bool = True) -> None:
        """Without `must_wait`, the upload follows the last with no gap, and take() waits for it."""
        gpu, stream = self._route.gpu, self._route.stream
        try:
            if must_wait:
                stream.sync()  # until the GPU has got to the last batch that was taken
            staged = [new_buffer(_native.compact_form(x), gpu, stream) for x in sources.values()]
            _native.copy_into([*zip(staged, sources.values(), strict=True)], gpu, stream, must_wait)
            self._staged = dict(zip(sources, staged, strict=True))
            self._is_unawaited = not must_wait
        except BaseException as error:
            self._failure = error
        finally:
            sources.clear()

    def finish_reading(self) -> None:
        """Waits until the source may write its arrays again."""
        if self._thread:
            self._thread.join()

    def _follow_consumer(self, old: Stream, new: Stream) -> None:
        """What was converted as it was read belongs to the stream of that time."""
        made = {at: each for at, each in enumerate(self._results) if at not in self._staged}
        new.wait(old)
        self._placed(self._results, made, self._route.target.but(dtype=None))
        old.wait(new)

    def take(self) -> Any:
        self.finish_reading()
        route, staged = self._route, self._staged
        if self._failure:
            try:
                raise self._failure
            finally:
                self._failure = None  # or the error and this frame would hold each other
        if self._consumer and self._consumer != (consumer := route.consumer()):
            self._follow_consumer(self._consumer, consumer)
        if self._is_unawaited:  # or the host would run ahead, and use up the loader's slots
            max(staged.values(), key=lambda each: each.nbytes).sync()
        if staged:
            if cast := {at: staged.pop(at) for at in self._is_cast}:
                self._placed(self._results, cast, route.from_staged.but(dtype=None))
            self._placed(self._results, staged, route.from_staged)
            staged.clear()
            cast.clear()
            consumer = route.consumer()
            if route.from_staged.copy and not _native.is_capturing(consumer, route.gpu):
                route.stream.wait(consumer)
        return self._nest.rebuilt(self._results)
