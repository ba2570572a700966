"""What an op needs of torch. The rest of this folder is imported on first use."""

import functools
from importlib import import_module
from typing import Any

import torch

from interop import _native
from interop._ops.hooks import Bare, OpHooks
from interop.adapters.torch import ADAPTER, note_write, objection_to
from interop.adapters.torch.dtypes import own_dtype


def is_ordered_on(tensor: Any, _stream: Any) -> bool:
    """Whether the tensor needs no ordering on its stream. The host may write a pinned one."""
    return tensor.is_cuda


def describe(tensor: Any, device: int) -> Bare | None:
    if tensor.get_device() != device or objection_to(tensor):
        return None
    size = tensor.element_size()
    strides = None if tensor.is_contiguous() else tuple(step * size for step in tensor.stride())
    dtype = _native.as_dtype(tensor.dtype)
    return Bare(tensor, tensor.data_ptr(), tuple(tensor.shape), strides, dtype)


def address(tensor: Any) -> int:
    return tensor.data_ptr()


def empty_like(tensor: Any, shape: Any, dtype: Any) -> Any:
    return tensor.new_empty(shape, dtype=own_dtype(dtype))


def empty_in_order(tensor: Any, shape: Any, dtype: Any, order: Any) -> Any:
    return torch.empty_permuted(shape, order, dtype=own_dtype(dtype), device=tensor.device)


def number_like(tensor: Any, value: Any, dtype: Any) -> Any:
    """The compiler keeps a float variable only where it meets a tensor in arithmetic."""
    options = {"dtype": own_dtype(dtype), "device": tensor.device}
    if isinstance(value, torch.SymFloat):
        return torch.ones((), **options) * value
    return torch.full((), value, **options)


@functools.cache
def _module(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


HOOKS = OpHooks(
    ADAPTER,
    empty_like=empty_like,
    empty_in_order=empty_in_order,
    number_like=number_like,
    address=address,
    is_ordered_on=is_ordered_on,
    describe=describe,
    note_write=note_write,
    call_op=lambda *call: _module("calling").call(*call),
    register_function=lambda function: _module("compiler").keep_whole(function),
    operator_for=lambda *call: _module("operators").operator_for(*call),
)
