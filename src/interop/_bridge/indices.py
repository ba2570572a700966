"""JAX's integers have 32 bits, and some of torch's functions want 64 for labels and indices."""

import re
from typing import Any

import torch

from interop.adapters.torch import private

_as_plain_tensors = private.without_subclasses.get()
_NEVER_MARKED = torch.overrides.get_default_nowrap_functions()  # such as a view's base
_WANTS_64_BITS = re.compile(r"Long|int64|for 'Int'")


def _widened(value: Any) -> Any:
    return value.long() if isinstance(value, Int32) and value.dtype == torch.int32 else value


class Int32(torch.Tensor):
    """A tensor that computes as an int32 one does.

    A function that refuses one gets its values as int64.
    """

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _as_plain_tensors():
            if torch.compiler.is_compiling():  # it cannot follow the rest
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                if not _WANTS_64_BITS.search(str(error)) or "out" in kwargs:
                    raise
                written = 1 if function.__name__.endswith("_") else 0
                args = *args[:written], *map(_widened, args[written:])
                return function(*args, **{key: _widened(each) for key, each in kwargs.items()})
            return result if function in _NEVER_MARKED else marked(result)


def marked(value: Any) -> Any:
    if type(value) is tuple and value and type(value[0]) is torch.Tensor:
        return tuple(map(marked, value))
    is_int32 = type(value) is torch.Tensor and value.dtype == torch.int32
    return value.as_subclass(Int32) if is_int32 and value.layout == torch.strided else value


def plain(tensor: Any) -> Any:
    return tensor.as_subclass(torch.Tensor) if type(tensor) is Int32 else tensor
