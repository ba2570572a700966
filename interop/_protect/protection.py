"""interop.protect(): the libraries' own hand-overs, with our waits and our release."""

import functools

from interop import _native
from interop._protect import guards, listening
from interop._registry import lookup
from interop._registry.record import Adapter


def _prepare(adapter: Adapter) -> None:
    if adapter.refusal:
        raise RuntimeError(adapter.refusal)
    if adapter.hand_overs and adapter.hand_overs.protect:
        adapter.hand_overs.protect()


@functools.cache
def _protect() -> None:
    _native.list_live_tensors()
    listening.listen(guards.guard)
    lookup.for_each("protect the hand-overs", _prepare)


def protect() -> None:
    """Make hand-overs among CuPy, torch, Numba and JAX go through interop, for good.

    It covers `from_dlpack`, `torch.as_tensor`, `cupy.asarray`, `jnp.asarray`, `as_cuda_array`, and
    arrays passed straight to another library's kernel or function, whenever those libraries are
    imported. So it does for a library from `register_adapter`. `Tensor.record_stream` then protects
    imported memory too. No allocator changes.
    """
    _protect()
