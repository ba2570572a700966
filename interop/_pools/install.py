"""One pool under several libraries."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

from interop import _native, adapters
from interop.resources import default
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource
from interop.resources.limit import LimitResource
from interop.resources.tracking import TrackingResource

# In the order of installing. Only CuPy's can be undone; the others check first, and cannot fail.
LIBRARIES = {"cupy": "cupy", "numba": "numba_cuda", "torch": "torch"}
_DEFAULT = ("cupy", "numba")


def as_resource(obj: Any) -> MemoryResource:
    """A resource, on the current GPU, for an RMM or cuda.core resource, a CuPy pool or "torch"."""
    if isinstance(obj, MemoryResource):
        return obj
    if isinstance(obj, str) and obj == "torch":
        return adapters.allocator("torch").resource(_native.current_device())
    for base in type(obj).__mro__:
        package = str(base.__module__).split(".")[:2]
        if package[0] == "rmm" and base.__name__ == "DeviceMemoryResource":
            return adapters.adapter("rmm").RmmResource(obj)
        if package == ["cuda", "core"] and base.__name__ == "MemoryResource":
            return adapters.adapter("cuda_core").CoreResource(obj)
        if package[0] == "cupy" and base.__name__ in ("MemoryPool", "MemoryAsyncPool"):
            return adapters.allocator("cupy").PoolResource(obj)
    given = repr(obj) if isinstance(obj, str | type) else f"a {type(obj).__name__}"
    raise TypeError(
        "expected an interop.MemoryResource, an RMM or cuda.core memory resource, "
        f"a CuPy memory pool or 'torch', not {given}"
    )


def plain_provider(libraries: Iterable[str]) -> default.Provider:
    """torch's own allocator while torch is in use and keeps it, and otherwise our pool."""
    if "torch" not in libraries and adapters.in_use("torch"):
        torch = adapters.allocator("torch")
        if torch.can_serve():
            return torch.resource
    return default.pool


def adapted(mr: MemoryResource, limit: int | None, track: bool) -> MemoryResource:
    """The resource, under a limit and then a tracker if those are wanted."""
    if limit is not None:
        mr = LimitResource(mr, limit)
    return TrackingResource(mr) if track else mr


def _by_device(mr: Any) -> dict[int, MemoryResource]:
    chosen = {}
    for key, given in mr.items() if isinstance(mr, Mapping) else [(None, mr)]:
        resource = as_resource(given)
        if resource.is_host_accessible and not resource.is_device_accessible:
            raise ValueError(f"cannot install a {type(resource).__name__}: it serves no GPU")
        device = _native.current_device(resource.device_id if key is None else key)
        if resource.device_id not in (None, device):
            raise ValueError(f"the resource for GPU {device} serves GPU {resource.device_id}")
        chosen[device] = resource
    return chosen


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(LIBRARIES[library]) is not None


def chosen_libraries(libraries: Iterable[str] = _DEFAULT) -> list[str]:
    if libraries is _DEFAULT:
        return [name for name in _DEFAULT if is_installed(name)]
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    for name in names:
        if name not in LIBRARIES:
            why = " JAX has no allocator hook." if name == "jax" else ""
            raise ValueError(
                f"libraries takes a list of 'cupy', 'numba' and 'torch', not {name!r}.{why}"
            )
    return [name for name in LIBRARIES if name in names]


def install(mr: Any = None, *, libraries: Iterable[str] = _DEFAULT) -> None:
    """Make `libraries` allocate from one resource, which also becomes the default resource.

    `mr` is a resource, anything that as_resource() takes, or {device_id: resource}. GPUs that it
    does not name use interop's pool. With no `mr`, that is torch's own allocator if torch has been
    imported and is not among `libraries`, and otherwise interop's pool. By default, a library that
    is not installed is passed over. If this raises, nothing has changed.
    """
    names = chosen_libraries(libraries)
    _native.require_gpu()
    if mr is None:
        provider = plain_provider(names)
    else:
        chosen = _by_device(mr)
        provider = functools.partial(_chosen_or_pool, chosen)
        if "torch" in names:
            for resource in chosen.values():
                adapters.allocator("torch").refuse_own_allocator(layers(resource))
    install_provider(provider, names)


def install_provider(provider: default.Provider, names: Iterable[str]) -> None:
    allocators = [adapters.allocator(name) for name in names]
    for allocator in allocators:
        allocator.check_not_too_late()
    with contextlib.ExitStack() as undo:
        undo.callback(default.set_provider, default.set_provider(provider))
        for allocator in allocators:
            allocator.install(provider, undo)
        undo.pop_all()


def _chosen_or_pool(chosen: dict[int, MemoryResource], device: int) -> MemoryResource:
    return chosen[device] if device in chosen else default.pool(device)


def uninstall() -> None:
    """Give CuPy its own allocators back, and make interop's pool the default resource again.

    Numba and torch cannot change allocator twice: Numba goes on with the default resource, and
    torch with the one that it had. Live arrays stay valid.
    """
    if adapters.in_use("cupy"):
        adapters.allocator("cupy").uninstall()
    default.set_provider(default.pool)
