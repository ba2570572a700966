"""What prefetch() needs of torch's DataLoader."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data

from interop import _native
from interop._convert.hooks import HOST, Loaders, Reading
from interop._native import Stream
from interop.adapters.torch import private
from interop.adapters.torch.convert import workers
from interop.adapters.torch.ops import describe


class _Collate:
    """A `collate_fn` that also converts its batch, on the host.

    A framework that builds a loader of its own from ours keeps little but this. It then moves the
    batches itself, so only the rest of their conversion is left to do.
    """

    def __init__(self, collate: Callable[[Any], Any], convert: Callable[[Any], Any]) -> None:
        self.collate, self._convert = collate, convert

    def __call__(self, samples: Any) -> Any:
        return self._convert(self.collate(samples))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "collate"), name)


def _dressed(
    loader: Any,
    prefetcher_of: Callable[[Any], Any],
    convert_on_host: Callable[[Any], Any],
    make_again: Any,
) -> Any:
    """Makes a prefetching loader that shares the attributes of another.

    The settings are in the class, from which Lightning makes another loader when it changes the
    sampler.
    """
    base: Any = type(loader)

    def batches_of(self: Any) -> Any:
        try:
            return object.__getattribute__(self, "_interop_batches")
        except AttributeError:
            object.__setattr__(plain := object.__new__(base), "__dict__", vars(self))
            object.__setattr__(self, "_interop_batches", prefetcher_of(plain))
            return batches_of(self)

    def set_collate(self: Any, collate: Any) -> None:
        vars(self)["collate_fn"] = collate.collate if type(collate) is _Collate else collate

    members = {
        "__slots__": ("_interop_batches",),
        "__module__": "interop",
        "__iter__": lambda self: iter(batches_of(self)),
        "__next__": lambda self: next(batches_of(self)),
        "__reduce_ex__": lambda self, _: (make_again, (batches_of(self).__wrapped__,)),
        "collate_fn": property(
            lambda self: _Collate(batches_of(self).collate_fn, convert_on_host), set_collate
        ),
    }
    if not hasattr(base, "close"):
        members["close"] = lambda self: batches_of(self).close()
    if hasattr(base, "__del__"):
        members["__del__"] = lambda _: None  # the plain one's runs
    dressed: Any = object.__new__(type(base)(f"Prefetching{base.__name__}", (base,), members))
    object.__setattr__(dressed, "__dict__", vars(loader))
    object.__setattr__(dressed, "_interop_batches", prefetcher_of(loader))
    return dressed


def _as_written(array: Any, stream: Stream) -> Any:
    """Wraps an array of a batch that the host has finished writing.

    wrap() would order a pinned tensor after the current stream, and so after the last step.
    """
    if not isinstance(array, torch.Tensor) or not array.is_pinned():
        return array
    bare: Any = describe(array, HOST)
    return _native.import_pointer(
        *bare[1:],
        readonly=True,
        owner=array,
        on_host=True,
        producer=None,
        stream=stream,
    )


def _as_sent(reader: workers.Reader, array: Any, stream: Stream) -> Any:
    buffer = reader.as_written(array, stream)
    return _as_written(array, stream) if buffer is None else buffer


def _read_without_a_trace(iterator: Any, take: Callable[[], Any]) -> tuple[Any, Callable[[], None]]:
    """Reads a batch, but gives the workers their next indices only when the program takes it.

    So after a `break`, they and the sampler have done just what they would have without us.
    """
    put_index, wanted = getattr(iterator, private.next_index), []
    setattr(iterator, private.next_index, lambda: wanted.append(put_index))

    def catch_up() -> None:
        while wanted:
            wanted.pop()()

    try:
        return take(), catch_up
    except BaseException:
        catch_up()
        raise
    finally:
        delattr(iterator, private.next_index)


def _starts_afresh(sampler: Any) -> bool:
    """Whether its next pass is the same however far this one gets."""
    if sampler is None or isinstance(sampler, Sequence):
        return True
    is_stock = type(sampler).__iter__.__module__.startswith("torch.utils.data")
    inner = getattr(sampler, "sampler", None)
    return is_stock and not getattr(sampler, "generator", None) and _starts_afresh(inner)


def _only_holds(dataset: Any) -> bool:
    if type(dataset) is data.Subset:
        return _only_holds(dataset.dataset)
    return type(dataset) in (data.TensorDataset, list, tuple, range, torch.Tensor, np.ndarray)


def _iterates_as_usual(loader: Any) -> bool:
    return all(
        name and getattr(type(loader), name) is getattr(data.DataLoader, name)
        for name in ("__iter__", private.make_iterator)
    )


def _start(loader: Any) -> Iterator[Any]:
    has_workers = _iterates_as_usual(loader) and loader.num_workers
    return workers.start(loader) if has_workers else iter(loader)


def _reading(loader: Any, iterator: Iterator[Any]) -> Reading:
    take: Callable[[], Any] = iterator.__next__

    def read() -> tuple[Any, None]:
        return take(), None

    if not _iterates_as_usual(loader):
        return Reading(read)
    is_fresh = loader.num_workers or loader.collate_fn is data.default_collate
    as_written = _as_written if is_fresh else None
    if hasattr(iterator, "ring"):
        take = workers.Reader(loader, iterator)
        as_written = functools.partial(_as_sent, take)
    if isinstance(loader.dataset, data.IterableDataset):  # only new workers start it afresh
        may_read_ahead = loader.num_workers and not loader.persistent_workers
    elif loader.num_workers and private.next_index:
        asked_for = loader.prefetch_factor * loader.num_workers
        read_ahead = functools.partial(_read_without_a_trace, iterator, take)
        return Reading(read_ahead, asked_for, as_written)
    else:
        samplers = loader.sampler, loader.batch_sampler
        # The program's own dataset or collate_fn may have a state, such as a generator.
        is_stock = loader.collate_fn in (data.default_collate, data.default_convert)
        may_read_ahead = is_stock and not loader.num_workers and _only_holds(loader.dataset)
        may_read_ahead = may_read_ahead and all(map(_starts_afresh, samplers))
    return Reading(read, sys.maxsize if may_read_ahead else 0, as_written)


def _is_watched() -> bool:
    """Whether a framework is following a loader's position.

    accelerate's loader tells its gradient accumulation and its metrics of the last batch.
    """
    state = sys.modules.get("accelerate.state")
    return bool(state and state.GradientState().in_dataloader)


def _random_state() -> bytes:
    generators = [torch.default_generator]
    generators += torch.cuda.default_generators if torch.cuda.is_initialized() else []
    return b"".join(each.get_state().numpy().tobytes() for each in generators)


LOADERS = Loaders(
    is_loader=lambda source: isinstance(source, data.DataLoader),
    dressed=_dressed,
    start=_start,
    reading=_reading,
    is_watched=_is_watched,
    random_state=_random_state,
)
