"""One pool under several libraries."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from interop import _native, adapters
from interop._registry import lookup, questions
from interop.resources import default
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource
from interop.resources.limit import LimitResource
from interop.resources.tracking import TrackingResource

# These cannot be undone. They check first and then cannot fail, and so come last.
_FOR_GOOD = ("jax", "torch")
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
            return lookup.adapter_module("rmm").RmmResource(obj)
        if package == ["cuda", "core"] and base.__name__ == "MemoryResource":
            from interop.adapters.cuda_core.allocator import CoreResource

            return CoreResource(obj)
        if package[0] == "cupy" and base.__name__ in ("MemoryPool", "MemoryAsyncPool"):
            return adapters.allocator("cupy").PoolResource(obj)
    given = repr(obj) if isinstance(obj, str | type) else f"a {type(obj).__name__}"
    raise TypeError(
        "expected an interop.MemoryResource, an RMM or cuda.core memory resource, "
        f"a CuPy memory pool or 'torch', not {given}"
    )


def plain_provider(libraries: Iterable[str]) -> default.Provider:
    """torch's own allocator while torch is in use and keeps it, and otherwise our pool."""
    if "torch" not in libraries and lookup.is_in_use("torch"):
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


def chosen_libraries(libraries: Iterable[str] = _DEFAULT) -> list[str]:
    """In the order of installing. It imports none of them."""
    if libraries is _DEFAULT:
        return [name for name in _DEFAULT if lookup.is_installed(name)]
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    for name in names:
        if name == "numpy" or not isinstance(name, str) or not lookup.is_known(name):
            raise ValueError(
                "libraries takes a list of 'cupy', 'numba', 'torch', 'jax', 'rmm' and the names "
                f"of adapters, not {name!r}"
            )
    return sorted(set(names), key=lambda name: (name in _FOR_GOOD, name))


def allocator_of(library: str) -> Any:
    get = lookup.record(library).allocator
    if not get or not getattr(allocator := get(), "install", None):
        raise ValueError(f"the adapter for {library} cannot replace its allocator")
    return allocator


def install(mr: Any = None, *, libraries: Iterable[str] = _DEFAULT) -> None:
    """Make `libraries` allocate from one resource, which also becomes the default resource.

    `mr` is a resource, anything that as_resource() takes, or {device_id: resource}. GPUs that it
    does not name use interop's pool. With no `mr`, that is torch's own allocator if torch has been
    imported and is not among `libraries`, and otherwise interop's pool. By default, a library that
    is not installed is passed over. JAX cannot use `mr`: it goes to the driver's default pool, and
    interop's pool joins it there. If this raises, nothing has changed.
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
    if mr is not None and any(isinstance(each, TrackingResource) for each in chosen.values()):
        track_torchs_own(names)


def track_torchs_own(libraries: Iterable[str]) -> None:
    """So that report() has lines for the tensors that do not come through us."""
    if "torch" not in libraries and lookup.is_in_use("torch"):
        adapters.allocator("torch").record_stacks()


def install_provider(provider: default.Provider, names: Iterable[str]) -> None:
    allocators = [allocator_of(name) for name in names]
    for allocator in allocators:
        getattr(allocator, "check_not_too_late", lambda: None)()
    with contextlib.ExitStack() as undo:
        undo.callback(default.set_provider, default.set_provider(provider))
        for allocator in allocators:
            allocator.install(provider, undo)
        undo.pop_all()


def _chosen_or_pool(chosen: dict[int, MemoryResource], device: int) -> MemoryResource:
    return chosen[device] if device in chosen else default.pool(device)


def uninstall() -> None:
    """Give CuPy and RMM their own allocators back, and make interop's pool the default again.

    Numba, torch and JAX cannot change allocator twice: Numba goes on with the default resource,
    and the others with what they had. Live arrays stay valid.
    """
    for _, undo in questions.allocator_hooks("uninstall"):
        undo()
    default.set_provider(default.pool)
