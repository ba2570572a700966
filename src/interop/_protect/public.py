"""interop.protect(): the libraries' own hand-overs, with our waits and our release."""

import functools
import sys
from operator import attrgetter

from interop._intercept import exports, listening
from interop._protect import guards
from interop._protect.hooks import PROTECT
from interop._registry import lookup
from interop._registry.libraries import LIBRARIES, Library
from interop._registry.record import Adapter
from interop._util.imports import insisting, when_imported


def _prepare(adapter: Adapter) -> None:
    with insisting(f"protect the hand-overs of {adapter.name}"):
        if failure := listening.failures.get(adapter.name):
            raise failure
        if patch := PROTECT.of(adapter.name).patch:
            patch()


def _require_adapter(library: Library, _module: object) -> None:
    if library.home not in sys.modules:  # or it may be what is importing the library
        with insisting(f"protect the hand-overs of {library.name}"):
            lookup.record(library.name)


@functools.cache
def _protect() -> None:
    if guards.guard not in exports.listeners:
        listening.listen(guards.guard)
    lookup.for_each("protect the hand-overs", _prepare)
    for library in filter(attrgetter("is_on_gpu"), LIBRARIES.values()):
        for package in library.packages:
            when_imported(package, functools.partial(_require_adapter, library))


def protect() -> None:
    """Make hand-overs among CuPy, torch, Numba and JAX go through interop, for good.

    It covers `from_dlpack`, `torch.as_tensor`, `cupy.asarray`, `jnp.asarray`, `as_cuda_array`, and
    arrays passed straight to another library's kernel or function, whenever those libraries are
    imported. So it does for a library from `register_adapter`. A tensor from torch's queue goes
    back to its sender only after the work of every stream. No allocator changes. A hand-over that
    cannot be protected raises `BufferError`.

    Raises:
        RuntimeError: If a library cannot be protected. One that is imported later raises then.

    Examples:
        >>> import cupy, torch
        >>> interop.protect()
        >>> torch.from_dlpack(cupy.ones(4)).sum().item()
        4.0
    """
    _protect()
