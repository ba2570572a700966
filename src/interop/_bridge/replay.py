"""What a second forward pass needs to repeat the first: the generators, and the function's state.

It travels through JAX as one array of bytes, the record, so it lasts as long as a backward pass may
come. The record has a pickle of what is on the host, and then the values of the state's tensors.
"""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from interop._bridge.side_effects import SideEffects, generator_of
from interop._bridge.state import changes_in
from interop._util import generators

_HOST = torch.device("cpu")
_FOR_GENERATORS, _FOR_A_COUNTER = 16 << 10, 64


class Layout:
    """The layout of the records of one trace.

    JAX has room for this, though a later trial may find more.
    """

    def __init__(self, side_effects: SideEffects) -> None:
        self.side_effects = side_effects
        self._types = [(x.shape, x.dtype) for x in (each.get() for each in side_effects.assigned)]
        self.head = _FOR_GENERATORS + _FOR_A_COUNTER * len(side_effects.counters)
        tensors = [*side_effects.written, *(each.get() for each in side_effects.assigned)]
        self.size = self.head + sum(each.nbytes for each in tensors)

    def assigned(self) -> list[Any]:
        """Zeros for one that is no longer such a tensor. The check of the results catches that."""
        tensors = [each.get() for each in self.side_effects.assigned]
        return [
            each.detach()
            if isinstance(each, torch.Tensor) and (each.shape, each.dtype) == kind
            else torch.zeros(kind[0], dtype=kind[1])
            for each, kind in zip(tensors, self._types, strict=True)
        ]


def _widest_first(tensors: Sequence[Any]) -> list[Any]:
    """Sorts tensors by the width of their elements, so that each is aligned among the bytes."""
    return sorted(tensors, key=lambda each: -each.element_size())


def _packed(tensors: Sequence[Any], device: Any) -> Any:
    parts = [x.to(device).contiguous().view(-1).view(torch.uint8) for x in _widest_first(tensors)]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device=device)


def _unpack(packed: Any, tensors: Sequence[Any]) -> None:
    tensors = _widest_first(tensors)
    for each, part in zip(tensors, packed.split([each.nbytes for each in tensors]), strict=False):
        each.copy_(part.view(each.dtype).view(each.shape))


@contextlib.contextmanager
def restoring(side_effects: SideEffects, device: Any) -> Iterator[None]:
    values = _packed(side_effects.written, device)
    entries = [each.entries() for each in side_effects.holders]
    try:
        yield
    finally:
        _unpack(values, side_effects.written)
        for holder, before in zip(side_effects.holders, entries, strict=True):
            for key, old, _ in changes_in(holder, before):
                holder.put(key, old)


def _generators_of(device: Any) -> list[Any]:
    return [generator_of(each) for each in dict.fromkeys([_HOST, device])]


class Start:
    """The state of things just before a forward pass."""

    def __init__(self, layout: Layout, side_effects: SideEffects, device: Any) -> None:
        self._generators = _generators_of(device)
        self._before = [each.get_state() for each in self._generators]
        counters = [each.get() for each in layout.side_effects.counters]
        head = pickle.dumps(
            (
                [each.numpy().tobytes() for each in self._before],
                generators.state() if side_effects.draws_in_python else None,
                [each if type(each) in (bool, int, float) else None for each in counters],
            )
        )
        is_pinned = device.type == "cuda"  # so that the upload waits for nothing
        room = torch.zeros(layout.head, dtype=torch.uint8, device=_HOST, pin_memory=is_pinned)
        room.numpy()[: len(head)] = np.frombuffer(head, "uint8")
        state = _packed([*layout.side_effects.written, *layout.assigned()], device)
        self.record = torch.cat([room.to(device, non_blocking=True), state])

    def has_drawn_unseen(self, side_effects: SideEffects) -> bool:
        """Whether random numbers were drawn unseen, on the pass's own device.

        It may also have been another thread.
        """
        generator = self._generators[-1]
        return generator not in side_effects.generators and not generator.get_state().equal(
            self._before[-1]
        )


@contextlib.contextmanager
def replaying(record: Any, layout: Layout, side_effects: SideEffects, name: str) -> Iterator[None]:
    """Opens a with-block in which a pass sees what the first one did.

    It puts the generators back, but not the state, which a backward pass may still read.
    """
    if side_effects.has_own_generator:
        raise NotImplementedError(
            f"{name} draws from a generator of its own, so its backward pass cannot get the same "
            "numbers. Use torch's global one, or pass the numbers as an argument"
        )
    traced, assigned = layout.side_effects, [*map(torch.empty_like, layout.assigned())]
    _unpack(record[layout.head :], [*traced.written, *assigned])
    for (holder, key), tensor in zip(traced.assigned, assigned, strict=True):
        holder.put(key, tensor)
    with contextlib.ExitStack() as undo:
        if side_effects.generators or side_effects.draws_in_python or traced.counters:
            states, in_python, counters = pickle.loads(record[: layout.head].cpu().numpy())
            for generator, state in zip(_generators_of(record.device), states, strict=True):
                if generator in side_effects.generators:
                    undo.callback(generator.set_state, generator.get_state())
                    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            if in_python:
                undo.callback(generators.set_state, generators.state())
                generators.set_state(in_python)
            for (holder, key), count in zip(traced.counters, counters, strict=True):
                holder.put(key, count)
        yield
