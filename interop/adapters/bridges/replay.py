"""What a second forward pass needs to repeat the first: the generators, and a module's state.

It travels through JAX as one array of bytes, so it lasts as long as a backward pass may come.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from interop.adapters.bridges.habits import Habits, generator_of

_HOST = torch.device("cpu")
_ROOM = -(-torch.default_generator.get_state().numel() // 64) * 64 + 64
"""For the state of the host's generator, and then that of a GPU's."""


def _widest_first(tensors: Sequence[Any]) -> list[Any]:
    """So that each is aligned among the bytes."""
    return sorted(tensors, key=lambda each: -each.element_size())


def _packed(tensors: Sequence[Any], device: Any) -> Any:
    parts = [each.to(device).contiguous().view(-1).view(torch.uint8) for each in tensors]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device=device)


def _unpack(packed: Any, tensors: Sequence[Any]) -> None:
    for each, part in zip(tensors, packed.split([each.nbytes for each in tensors]), strict=False):
        each.copy_(part.view(each.dtype).view(each.shape))


@contextlib.contextmanager
def restoring(habits: Habits, device: Any) -> Iterator[None]:
    tensors = _widest_first(habits.state)
    before, buffers = _packed(tensors, device), [getattr(*each) for each in habits.assigned]
    try:
        yield
    finally:
        _unpack(before, tensors)
        for place, each in zip(habits.assigned, buffers, strict=True):
            setattr(*place, each)


class Start:
    """Made just before a forward pass."""

    def __init__(self, state: Sequence[Any], device: Any) -> None:
        self._generators = [generator_of(each) for each in dict.fromkeys([_HOST, device])]
        self._before = [each.get_state() for each in self._generators]
        self._state = _packed(_widest_first(state), device)

    def has_drawn_unseen(self, habits: Habits) -> bool:
        """On the pass's own device. It may also have been another thread."""
        generator = self._generators[-1]
        return generator not in habits.generators and not generator.get_state().equal(
            self._before[-1]
        )

    def record(self) -> Any:
        """The generators before the pass and after it, and then the state before it."""
        is_pinned = self._state.is_cuda  # so that the upload waits for nothing
        both = torch.zeros(2, _ROOM, dtype=torch.uint8, device=_HOST, pin_memory=is_pinned)
        for row, states in enumerate([self._before, [x.get_state() for x in self._generators]]):
            both[row, : sum(map(len, states))] = torch.cat(states)
        return torch.cat([both.view(-1).to(self._state.device, non_blocking=True), self._state])


def size_of_record(state: Sequence[Any]) -> int:
    return 2 * _ROOM + sum(each.nbytes for each in state)


@contextlib.contextmanager
def replaying(record: Any, state: Sequence[Any], habits: Habits, name: str) -> Iterator[None]:
    """It puts the generators back, but not the state, which a backward pass may still read."""
    if habits.has_own_generator:
        raise NotImplementedError(
            f"{name} draws from a generator of its own, so its backward pass cannot get the same "
            "numbers. Use torch's global one, or pass the numbers as an argument"
        )
    _unpack(record[2 * _ROOM :], _widest_first(state))
    ends, start = [], 0
    with contextlib.ExitStack() as undo:
        for device in dict.fromkeys([_HOST, record.device]) if habits.generators else ():
            now = (generator := generator_of(device)).get_state()
            if generator in habits.generators:
                before, after = record[: 2 * _ROOM].view(2, -1)[:, start : start + len(now)].cpu()
                undo.callback(generator.set_state, now)
                generator.set_state(before.clone())
                ends.append((generator, after))
            start += len(now)
        yield
        if not all(generator.get_state().equal(after) for generator, after in ends):
            raise RuntimeError(
                f"the backward pass of {name} drew other random numbers than its forward pass. "
                "Give any other thread that draws a generator of its own"
            )
