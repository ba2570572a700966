"""What a DataLoader's worker does to send a batch through a ring, and how it is unpickled."""

import contextlib
import functools
import io
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils import data

from interop._convert import libraries
from interop._convert.nesting import Nest
from interop.adapters.torch import private
from interop.sharing.ring import Bytes
from interop.sharing.worker_ring import Room, WorkerRing

_DTYPES = {
    *(torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64),
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
}


def _is_plain_tensor(value: Any) -> bool:
    """Whether its dtype, layout and values are all that there is to it."""
    if type(value) is not torch.Tensor or value.dtype not in _DTYPES or not value.is_cpu:
        return False
    if value.layout is not torch.strided or value.is_nested or value.requires_grad or vars(value):
        return False
    return not (value.is_conj() or value.is_neg() or any(getattr(value, "names", ())))


def _is_plain_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative


def _stack(room: Room, thread: int, usual: Any, samples: Sequence[Any], **options: Any) -> Any:
    """Stacks tensors as `default_collate` does, but into the room."""
    first = samples[0]
    if threading.get_ident() == thread and _is_plain_tensor(first) and first.numel():
        are_alike = all(isinstance(x, torch.Tensor) and x.shape == first.shape for x in samples)
        if are_alike and (memory := room.take(len(samples) * first.nbytes)) is not None:
            out = torch.frombuffer(memory, dtype=first.dtype).view(len(samples), *first.shape)
            return torch.stack(samples, 0, out=out)
    return usual(samples, **options)


@contextlib.contextmanager
def _stacking_into(room: Room) -> Iterator[None]:
    rules, usual = private.collate_rules or {}, private.collate_tensors
    ours = functools.partial(_stack, room, threading.get_ident(), usual)
    # The program may have a rule of its own, or set one meanwhile.
    if usual and rules.get(torch.Tensor) is usual:
        rules[torch.Tensor] = ours
    try:
        yield
    finally:
        if rules.get(torch.Tensor) is ours:
            rules[torch.Tensor] = usual


def _tensor_in(received: tuple[Bytes, bool], is_seen: bool, at: int, *form: Any) -> Any:
    (memory, can_stay), (dtype, shape, strides) = received, form
    tensor = torch.frombuffer(memory, dtype=dtype, offset=at).as_strided(shape, strides)
    return tensor if is_seen and can_stay else tensor.clone()


def _array_in(received: tuple[Bytes, bool], is_seen: bool, at: int, *form: Any) -> Any:
    (memory, can_stay), (dtype, shape, strides) = received, form
    array: Any = np.ndarray(shape, dtype, memory, at, strides)
    return array if is_seen and can_stay else array.copy("K")


class _Packer(ForkingPickler):
    """Pickles a batch, but leaves its plain arrays in a room.

    Only those that prefetch() will see and copy stay there when they are unpickled. Any other would
    reach the program, which would not tell us when its uploads end.
    """

    def __init__(self, file: io.BytesIO, room: Room, batch: Any) -> None:
        super().__init__(file)
        self._room, self.has_used_room = room, False
        arrays = Nest(batch, "batch", libraries.moves_itself).arrays
        is_open = all(map(libraries.is_array, arrays))
        self._seen = {id(each): each for each in arrays if is_open}

    def _place_tensor(self, tensor: Any) -> tuple[Any, ...] | None:
        at, strides = tensor.data_ptr(), tensor.stride()
        if not self._room.has(at):
            if (memory := self._room.take(tensor.nbytes)) is None:
                return None
            if not tensor.is_contiguous():
                strides = torch.empty_like(tensor, device="meta").stride()
            flat, at = torch.frombuffer(memory, dtype=tensor.dtype), memory.ctypes.data
            flat.as_strided(tensor.shape, strides).copy_(tensor)
        return _tensor_in, at, tensor.dtype, tuple(tensor.shape), strides

    def _place_array(self, array: Any) -> tuple[Any, ...] | None:
        if (memory := self._room.take(array.nbytes)) is None:
            return None
        order: Any = "F" if array.flags.fnc else "C"  # as a pickle has it
        copy: Any = np.ndarray(array.shape, array.dtype, memory, order=order)
        copy[...] = array
        return _array_in, memory.ctypes.data, array.dtype, array.shape, copy.strides

    def reducer_override(self, value: Any) -> Any:
        placed = None
        if _is_plain_tensor(value) and value.numel():
            placed = self._place_tensor(value)
        elif _is_plain_array(value) and value.size:
            placed = self._place_array(value)
        if not placed:
            return NotImplemented
        (load, address, *form), room = placed, self._room
        self.has_used_room = True
        return load, (room, id(value) in self._seen, address - room.address, *form)


class _Pickled:
    """Unpickles as the batch whose pickle it has."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


class CollateIntoRing:
    """A worker's `collate_fn`. A batch that finds no room goes torch's own way."""

    def __init__(self, collate: Callable[[Any], Any], ring: WorkerRing) -> None:
        self._collate, self._ring, self._has_started = collate, ring, False

    def __call__(self, samples: Any) -> Any:
        if not self._has_started:
            self._has_started = True
            self._ring.start_writing()
        worker: Any = data.get_worker_info()
        if not (room := self._ring.room_for(worker.id)):
            return self._collate(samples)
        with _stacking_into(room):
            batch = self._collate(samples)
        try:
            (packer := _Packer(file := io.BytesIO(), room, batch)).dump(batch)
        except Exception:  # torch or prefetch() meets the same, and reports it as usual
            return batch
        if packer.has_used_room:
            room.send()
        return _Pickled(file.getvalue())
