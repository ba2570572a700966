"""An op under torch.autocast. Its inputs are cast before autograd or a compiler sees the call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from interop import _native
from interop._ops import eager
from interop._ops.definition import Definition, Keywords, Spec

REGISTERED = "autocast"
"""The key in per_library of the dtypes that register_autocast() has given, by type of device."""


def intercept_policies(op: Definition, operator: Any) -> None:
    """Makes register_autocast() work on an op's operator.

    torch's own kernel for register_autocast() takes no keywords, so we cast in its place.
    """
    register = operator.register_autocast

    def register_autocast(device_type: str, cast_inputs: Any) -> Any:
        kernel = register(device_type, cast_inputs)
        op.per_library.setdefault(REGISTERED, {})[device_type] = cast_inputs
        return kernel

    operator.register_autocast = register_autocast


def _dtype_for(op: Definition, device: str) -> Any:
    if op.autocast:
        return torch.float32 if op.autocast == "float32" else torch.get_autocast_dtype(device)
    return op.per_library[REGISTERED].get(device)


def _written(op: Definition, inputs: Sequence[Any], keywords: Keywords) -> Sequence[int]:
    arrays = [
        each if isinstance(each, torch.Tensor) else eager.wrap_input(op, place, each)
        for place, each in enumerate(inputs)
    ]
    specs = [Spec(tuple(each.shape), _native.as_dtype(each.dtype)) for each in arrays]
    outputs = op.outputs(specs, keywords, symbolic=True)[0]
    return op.written(len(outputs), len(inputs), keywords, lambda _: True)


def call(inner: Callable[..., Any], op: Definition, inputs: Any, keywords: Keywords) -> Any:
    device = inputs[0].device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not is_on or not (dtype := _dtype_for(op, device)):
        return inner(op, inputs, keywords)

    def cast(each: Any) -> Any:
        is_eligible = isinstance(each, torch.Tensor) and each.is_floating_point()
        return each.to(dtype) if is_eligible and each.dtype != torch.float64 else each

    # A write to a cast copy would be lost.
    casts = [*map(cast, inputs)]
    for place in _written(op, casts, keywords):
        casts[place] = inputs[place]
    with torch.autocast(device, enabled=False):
        return inner(op, casts, keywords)
