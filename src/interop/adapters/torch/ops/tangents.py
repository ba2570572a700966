"""Forward mode. An op's rule is linear in the upstream gradients, so its own gradient with respect
to those is the op's derivative."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from interop._ops.definition import Definition, Keywords
from interop.adapters.torch import private
from interop.adapters.torch.ops.gradients import is_inexact, pulled_back, shapes_of


def may_exist() -> bool:
    return not private.forward_level or getattr(forward_ad, private.forward_level) >= 0


def unpacked(inputs: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
    """The inputs without their tangents, and those by their places."""
    primals, tangents = list(inputs), {}
    for place, array in enumerate(inputs):
        with contextlib.suppress(RuntimeError):  # vmap's tensors do not show theirs
            if is_inexact(array) and (dual := forward_ad.unpack_dual(array)).tangent is not None:
                primals[place], tangents[place] = dual
    return primals, tangents


def _like(tensor: Any, gradient: Any) -> Any:
    if gradient is None:
        return torch.zeros_like(tensor)
    return (gradient if tensor.is_complex() else gradient.real).to(tensor.dtype)


def pushed(
    op: Definition,
    inputs: Sequence[Any],
    keywords: Keywords,
    results: Sequence[Any],
    tangents: dict[int, Any],
) -> tuple[Any, ...]:
    """The results, with their tangents."""
    zeros = {at: torch.zeros_like(each) for at, each in enumerate(results) if is_inexact(each)}

    def pull_back(given: dict[int, Any]) -> dict[int, Any]:
        upstream = [given.get(at, each) for at, each in enumerate(results)]
        gradients = pulled_back(op, upstream, [*results, *inputs], shapes_of(inputs), keywords)
        return {at: _like(inputs[at], gradients[at]) for at in tangents}

    moved = torch.func.vjp(pull_back, zeros)[1](tangents)[0] if zeros else {}
    return tuple(
        forward_ad.make_dual(each, moved[at]) if at in moved else each
        for at, each in enumerate(results)
    )
