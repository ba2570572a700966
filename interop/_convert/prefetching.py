"""Uploads the next batches on a thread and a stream of their own."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

from interop import _native
from interop._convert import batches, casts, dense, libraries, packing, sparse
from interop._convert.nesting import Nest
from interop._convert.wish import Wish
from interop._native import Stream
from interop._registry import lookup
from interop._registry.conversions import HOST, Conversions, Reader, Sparse

_PATIENCE = 1.0  # seconds, for a source that is in the middle of a batch when the loop is left


class _Uploaded(NamedTuple):
    nest: Nest
    arrays: list[Any]
    """Each is a Buffer, a Sparse, or an array for the library itself to upload."""


def _copy_of_its_kind(array: Any, rules: Conversions) -> Any:
    """Or None. Through a Buffer, torchvision's boxes would become a plain tensor."""
    if not rules.convert_own or getattr(array, "requires_grad", False):
        return None
    is_on_host = rules.place_of(array) == HOST
    return rules.convert_own(array, None, None, True, None) if is_on_host else None


def _upload_one(array: Any, wish: Wish, upload: Wish) -> Any:
    """A cast that is best made on the GPU is left to the consumer."""
    if source := libraries.of_sparse(array):
        sparse.rules_of(wish.library)
        parts = sparse.with_parts_converted(sparse.rules_of(source).split(array), upload)
        upload.stream.sync()
        return parts
    array, source = dense.with_library(array, wish)
    is_own = source is not None and source.name == wish.library.name
    if is_own and (kept := _copy_of_its_kind(array, wish.library.rules)) is not None:
        return kept
    ready = source.rules.leaving(array)[0] if source else array
    buffer = _native.wrap(ready)
    dtype = dense.dtype_for(wish, buffer.dtype)
    dtypes, gpu = (buffer.dtype, dtype), upload.destination(HOST)
    is_early = buffer.is_host_accessible and casts.comes_first([wish.library], dtypes, HOST, gpu)
    uploaded = dense.convert(buffer, upload._replace(dtype=dtype if is_early else None))
    if buffer.is_device_accessible:  # any other has been read already
        upload.stream.sync()
    return uploaded.mark_ready()  # or the consumer would wait for the next batch too


def _upload(batch: Any, wish: Wish, stream: Stream, read: Reader | None = None) -> _Uploaded:
    """When it returns, the source may reuse its arrays."""
    nest = Nest(batch, "batch")
    upload = Wish(libraries.named("interop"), wish.place, None, True, stream)
    given = [read(array, stream) for array in nest.arrays] if read else nest.arrays
    packed = packing.uploaded(given, upload._replace(dtype=wish.dtype))
    arrays = batches.each_of(
        nest, given, lambda index, each: packed.get(index) or _upload_one(each, wish, upload)
    )
    return _Uploaded(nest, arrays)


def _handed_over(uploaded: _Uploaded, wish: Wish) -> Any:
    def work(_index: int, array: Any) -> Any:
        if isinstance(array, Sparse):
            return sparse.joined(array._replace(is_copy=False), wish)
        return dense.convert(array, wish)

    return uploaded.nest.rebuilt(batches.each_of(uploaded.nest, uploaded.arrays, work))


class _Failure(NamedTuple):
    error: BaseException


class _Worker(threading.Thread):
    """It has a permit for each batch that the consumer has not taken yet."""

    def __init__(self, source: Iterable[Any], wish: Wish, depth: int) -> None:
        super().__init__(name="interop.prefetch", daemon=True)
        home = lookup.library_of(type(source))
        self._read = libraries.named(home).rules.reader_for(source) if home else None
        # On the caller's thread, since a DataLoader draws its seed and forks its workers here.
        self._source, self._wish = iter(source), wish
        self._permits = threading.Semaphore(depth)
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._is_stopped = False

    def _prepared(self, batch: Any, stream: Stream | None) -> Any:
        if stream:
            return _upload(batch, self._wish, stream, self._read)
        return batches.converted(Nest(batch, "batch"), self._wish._replace(copy=True))

    def run(self) -> None:
        try:
            stream = None if self._wish.place == HOST else Stream(self._wish.place)
            while self._permits.acquire() and not self._is_stopped:
                self._ready.put(self._prepared(next(self._source), stream))
        except BaseException as error:
            self._ready.put(_Failure(error))
        finally:
            del self._source

    def take(self) -> Any:
        """Raises what the source raised, StopIteration included."""
        item = self._ready.get()
        try:
            if type(item) is _Failure:
                raise item.error
            self._permits.release()
            return _handed_over(item, self._wish) if type(item) is _Uploaded else item
        finally:
            del item  # or the error and this frame would hold each other

    def stop(self) -> None:
        self._is_stopped = True
        self._permits.release()
        if threading.current_thread() is not self:  # a collection can run on any thread
            self.join(_PATIENCE)
        self._ready = queue.SimpleQueue()


def _run(source: Iterable[Any], wish: Wish, depth: int) -> Generator[Any, None, None]:
    worker = _Worker(source, wish, depth)
    worker.start()
    try:
        while True:
            yield worker.take()
    except StopIteration:
        return
    finally:
        worker.stop()


class Prefetcher:
    """Each loop over it goes through the source afresh, unless next() has begun one."""

    def __init__(self, source: Iterable[Any], wish: Wish, depth: int) -> None:
        if wish.place is None:
            has_gpu = _native.device_count() and wish.library.rules.has_gpu()
            wish = wish._replace(place=wish.current_gpu() if has_gpu else wish.destination(HOST))
        self._source, self._wish, self._depth = source, wish, depth
        self._begun: Generator[Any, None, None] | None = None

    def __iter__(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or _run(self._source, self._wish, self._depth)

    def __next__(self) -> Any:
        self._begun = self._begun or _run(self._source, self._wish, self._depth)
        return next(self._begun)

    def close(self) -> None:
        """Ends what next() has begun."""
        if self._begun:
            self._begun.close()

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True
