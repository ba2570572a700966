"""Starts a DataLoader's workers on a ring, and takes their batches from it."""

import functools
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from interop import _native
from interop._convert.nesting import Nest
from interop._native import Buffer, Stream
from interop.adapters.torch.convert.packing import CollateIntoRing
from interop.sharing.worker_ring import WorkerRing

# Beside those that the loader asks for: one that is being uploaded, and one about to be freed.
_SPARE_SLOTS = 2

_kept: dict[tuple[int, int], tuple[WorkerRing, "weakref.ref[Any]"] | None] = {}
"""For each loader: the ring of a whole pass, for the next one, and that pass's iterator."""


def _key(loader: Any) -> tuple[int, int]:
    return os.getpid(), id(loader)  # a forked child must not use its parent's ring


def _address_of(array: Any) -> int:
    if type(array) is torch.Tensor and array.layout is torch.strided and not array.is_nested:
        return array.data_ptr()
    return array.ctypes.data if type(array) is np.ndarray else 0


def _copy(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy("K")
    return torch.empty_like(array, pin_memory=array.is_pinned()).copy_(array)


@functools.cache
def _on_a_ring(base: Any) -> Any:
    class OnARing(base):  # type: ignore[misc]
        """torch's iterator. With persistent workers, the program's own loops get it too."""

        ring: WorkerRing
        has_ended = False

        def next_in_place(self) -> Any:
            return super().__next__()

        def __next__(self) -> Any:
            batch = super().__next__()
            try:
                nest = Nest(batch, "batch")
            except ValueError:  # then its worker could not open it either
                return batch
            is_in_ring = [self.ring.has(_address_of(each)) for each in nest.arrays]
            if not any(is_in_ring):
                return batch
            pairs = zip(nest.arrays, is_in_ring, strict=True)
            return nest.rebuilt([_copy(each) if is_in else each for each, is_in in pairs])

    return OnARing


def _ring_for(loader: Any) -> WorkerRing | None:
    shape = loader.num_workers, loader.prefetch_factor + _SPARE_SLOTS
    if kept := _kept.get(_key(loader)):
        _kept[_key(loader)] = None
        ring, iterator = kept[0], kept[1]()
        if ring.shape == shape and (iterator is None or iterator.has_ended):
            return ring
    try:
        return WorkerRing.create(*shape)
    except OSError:  # such as a limit on address space
        return None


def start(loader: Any) -> Iterator[Any]:
    """Does what iter() does, but new workers send their batches through a ring."""
    if hasattr(loader, "__del__") or not (ring := _ring_for(loader)):
        return iter(loader)
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), collate_fn=CollateIntoRing(loader.collate_fn, ring))
    iterator: Any = iter(twin)
    # A loader keeps the iterator that has its persistent workers.
    if any(each is iterator for each in vars(loader).values()):
        return iterator
    iterator.__class__, iterator.ring = _on_a_ring(iterator.__class__), ring
    vars(loader).update({name: each for name, each in vars(twin).items() if each is iterator})
    return iterator


def _is_stock(sampler: Any) -> bool:
    if sampler is None or isinstance(sampler, list | tuple | range):
        return True
    is_torchs = type(sampler).__module__.startswith("torch.utils.data")
    return is_torchs and _is_stock(getattr(sampler, "sampler", None))


def _length_of(loader: Any) -> int:
    """Gives -1 where that is unknown. The program's own sampler might draw numbers to answer."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    is_known = not isinstance(loader.dataset, data.IterableDataset) and _is_stock(sampler)
    return len(sampler) if is_known else -1


class Reader:
    """Takes the batches of one pass, with their arrays still in the ring."""

    def __init__(self, loader: Any, iterator: Any) -> None:
        self._loader, self._iterator, self._ring = loader, iterator, iterator.ring
        self._batch: Buffer | None = None
        """On the whole of the latest one, so that it is released only once."""
        self._span = range(0)
        self._left = _length_of(loader)

    def _keep_ring(self) -> None:
        if not self._loader.persistent_workers:
            if (key := _key(self._loader)) not in _kept:
                weakref.finalize(self._loader, _kept.pop, key)
            _kept[key] = self._ring, weakref.ref(self._iterator)

    def __call__(self) -> Any:
        self._batch = None
        try:
            batch = self._iterator.next_in_place()
        except StopIteration:
            if not self._iterator.has_ended:
                self._iterator.has_ended = True
                self._keep_ring()
            raise
        self._left -= 1
        if not self._left:  # Lightning goes by the length, and never asks for more
            self._keep_ring()
        return batch

    def _wrap_batch_at(self, address: int, stream: Stream) -> Buffer | None:
        self._ring.pin_for(stream)
        if (memory := self._ring.pinned_batch_at(address)) is None:
            return None
        self._span = range(start := memory.ctypes.data, start + memory.size)
        return _native.import_pointer(
            start,
            memory.shape,
            None,
            memory.dtype,
            readonly=True,
            owner=memory,
            on_host=True,
            producer=None,
            stream=stream,
        )

    def as_written(self, array: Any, stream: Stream) -> Buffer | None:
        """Wraps an array for an upload, if it is in a pinned slot."""
        address = _address_of(array)
        if self._batch is None or address not in self._span:
            self._batch = self._wrap_batch_at(address, stream)
            if self._batch is None:
                return None
        if type(array) is np.ndarray:
            strides = array.strides
        elif array.is_contiguous():
            strides = None
        else:
            strides = tuple(step * array.itemsize for step in array.stride())
        offset = address - self._span.start
        return self._batch.view(array.dtype, array.shape, strides=strides, offset=offset)
