"""Keeps a Buffer beside a tensor, in a way that torch does not notice.

swap_tensors() refuses a tensor that has a weak reference, so the Buffer lives in a slot of the
tensor's `__dict__`. And a tensor can be given other memory, as by `module.cpu()`, so the Buffer
holds the storage only during a hand-over and once the tensor has ended.
"""

import functools
import weakref
from typing import Any

import torch

from interop import _native
from interop._arrays.geometry import Span
from interop._intercept.hooks import Export
from interop._protect.hooks import ProtectHooks
from interop._protect.kept import Kept
from interop._util.cleanup import at_the_end_of
from interop.adapters.torch import REFUSAL, private


class _Attributes(dict[str, Any]):
    """A shared tensor's `__dict__`. Its copies and pickles are plain dictionaries."""

    __slots__ = ("kept",)
    kept: "_KeptTensor"

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


# The collector would clear a weak reference that only a tensor in a cycle leads to.
_storages: dict[int, "weakref.ref[Any]"] = {}


def _wait_for_consumers(buffers: list[_native.Buffer], _reference: object) -> None:
    """Waits for the consumers, just before torch frees the storage of a tensor that lives on."""
    _native.wait_for_users(buffers.pop(), True)


class _KeptTensor(Kept):
    def __init__(self, tensor: Any, storage: Any, span: Span) -> None:
        self._buffers, self.span = [_native.wrap(tensor)], span
        when_freed = functools.partial(_wait_for_consumers, self._buffers)
        _storages[id(self)] = weakref.ref(storage, when_freed)

    def storage(self) -> Any:
        return _storages[id(self)]()

    def __enter__(self) -> _native.Buffer:
        _native.hold_storage(self._buffers[0], self.storage())
        return self._buffers[0]

    def __exit__(self, *_: object) -> None:
        _native.drop_owner(self._buffers[0])

    # Globals may be gone while the interpreter ends.
    def __del__(self, forget: Any = _storages.pop, hold: Any = _native.hold_storage) -> None:
        if (storage := forget(id(self), lambda: None)()) is not None:
            hold(self._buffers[0], storage)


def keep(export: Export, span: Span) -> Kept:
    tensor, plain = export.array, export.plain
    attributes, storage = vars(tensor), plain.untyped_storage()
    if type(attributes) is _Attributes:
        if attributes.kept.storage() is storage and attributes.kept.span == span:
            return attributes.kept
    else:
        attributes = _Attributes(attributes)
    attributes.kept = _KeptTensor(plain, storage, span)
    object.__setattr__(tensor, "__dict__", attributes)
    return attributes.kept


def _hold(tensor: Any) -> object:
    with private.without_overrides.get()():
        if not isinstance(tensor, torch.Tensor) or not tensor.is_cuda:
            return None
        return _native.keep_storage(tensor.untyped_storage())


def _keep_received_storages() -> None:
    """Has memory from another process go back to it only after the work of every stream.

    torch waits for the current stream alone, and ignores record_stream() on such a tensor. Our wait
    blocks the host as that one does: a release that came later would be lost if the process ended,
    and the sender would keep the memory for good.
    """
    open_shared = private.open_shared.get()

    def open_and_keep(*arguments: Any) -> Any:
        storage = open_shared(*arguments)
        stream = torch.cuda.current_stream(storage.device)
        buffer = _native.Buffer.from_handle(storage.data_ptr(), storage.nbytes(), stream=stream)
        at_the_end_of(storage, _native.wait_for_users, _native.roam(buffer), True)
        return storage

    setattr(torch.UntypedStorage, open_shared.__name__, staticmethod(open_and_keep))


HOOKS = ProtectHooks(
    keep=keep,
    hold=_hold,
    refusal=REFUSAL,
    native_path="libtorch_python",
    patch=_keep_received_storages,
)
