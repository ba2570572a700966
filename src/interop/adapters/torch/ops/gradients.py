"""Saves what an op's rule needs, and calls the rule."""

from collections.abc import Sequence
from typing import Any

import torch

from interop._ops.definition import Definition, Keywords


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple else () if result is None else (result,)


def is_inexact(array: Any) -> bool:
    return isinstance(array, torch.Tensor) and (array.is_floating_point() or array.is_complex())


def shapes_of(inputs: Sequence[Any]) -> list[Any]:
    """Gives the inputs' shapes.

    Only a tensor gets a gradient, but what the rule gives for the others is checked too.
    """
    return [getattr(each, "shape", ()) for each in inputs]


def pulled_back(
    op: Definition, upstream: Any, arrays: Any, shapes: Any, keywords: Keywords
) -> list[Any]:
    upstream = [each if is_inexact(each) else None for each in upstream]
    return op.rule.gradients(upstream, arrays, shapes, keywords)


def save(ctx: Any, op: Definition, inputs: Any, keywords: Keywords, result: Any) -> list[Any]:
    """Gives the tensors that it saved."""
    outputs = as_tuple(result)
    arrays = *outputs, *inputs
    tensors: list[Any] = [None] * len(arrays)
    for place in op.needed(len(outputs), len(inputs), keywords):
        if isinstance(arrays[place], torch.Tensor):
            tensors[place] = arrays[place]
    foreign = {at: each for at, each in enumerate(inputs) if not isinstance(each, torch.Tensor)}
    ctx.call = op, keywords, shapes_of(inputs), foreign
    ctx.save_for_backward(*tensors)
    return tensors


def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
    op, keywords, shapes, foreign = ctx.call
    arrays = list(ctx.saved_tensors)
    for place, array in foreign.items():
        arrays[len(upstream) + place] = array
    if op.autocast:  # the compiler traces this under the forward pass's autocast
        with torch.autocast(upstream[0].device.type, enabled=False):
            gradients = pulled_back(op, upstream, arrays, shapes, keywords)
    else:
        gradients = pulled_back(op, upstream, arrays, shapes, keywords)
    for place in foreign:
        gradients[place] = None
    return tuple(gradients)
