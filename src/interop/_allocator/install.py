"""One pool under several libraries."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from interop import _native
from interop._allocator.hooks import ALLOCATOR, OwnAllocator
from interop._registry import lookup
from interop._registry.libraries import LIBRARIES
from interop.resources import default
from interop.resources.adaptor import layers
from interop.resources.base import MemoryResource
from interop.resources.limit import LimitResource
from interop.resources.tracking import TrackingResource

DEFAULT_LIBRARIES = ("cupy", "numba")
REPLACEABLE = [name for name, library in LIBRARIES.items() if library.has_allocator]


def _torchs_allocator() -> OwnAllocator:
    own = ALLOCATOR.of("torch").own_allocator
    assert own
    return own


def as_resource(obj: Any) -> MemoryResource:
    """Make a resource of another library's allocator, for the current GPU.

    A release blocks if that allocator's own free does, as `cudaFree` does.

    Args:
        obj: An RMM or cuda.core memory resource, a CuPy `MemoryPool` or `MemoryAsyncPool`, or
            "torch" for torch's caching allocator.

    Returns:
        A resource that draws on it, or `obj` if that is a resource already.

    Examples:
        >>> import cupy
        >>> pool = cupy.cuda.MemoryPool()
        >>> buffer = interop.empty(1024, "uint8", mr=interop.as_resource(pool))
        >>> pool.used_bytes()
        1024
    """
    if isinstance(obj, MemoryResource):
        return obj
    if isinstance(obj, str) and obj == "torch":
        return _torchs_allocator().resource(_native.current_device())
    modules = [f"{base.__module__}." for base in type(obj).__mro__]
    for name, library in LIBRARIES.items():
        is_its = any(module.startswith(f"{library.packages[0]}.") for module in modules)
        if is_its and (resource := ALLOCATOR.of(name).as_resource(obj)) is not None:
            return resource
    given = repr(obj) if isinstance(obj, str | type) else f"a {type(obj).__name__}"
    raise TypeError(
        "expected an interop.MemoryResource, an RMM or cuda.core memory resource, "
        f"a CuPy memory pool or 'torch', not {given}"
    )


def plain_provider(libraries: Iterable[str]) -> default.Provider:
    """Chooses torch's own allocator while torch is in use and keeps it, and otherwise our pool."""
    if "torch" not in libraries and lookup.is_in_use("torch"):
        torch = _torchs_allocator()
        if torch.can_serve():
            return torch.resource
    return default.pool


def adapted(mr: MemoryResource, limit: int | None, track: bool) -> MemoryResource:
    """Puts the resource under a limit and then a tracker, if those are wanted."""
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


def chosen_libraries(libraries: Iterable[str] = DEFAULT_LIBRARIES) -> list[str]:
    """Checks the names, and imports none of the libraries."""
    if libraries is DEFAULT_LIBRARIES:
        return [name for name in DEFAULT_LIBRARIES if lookup.is_installed(name)]
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    for name in names:
        is_ours = isinstance(name, str) and name in LIBRARIES
        if not (
            name in REPLACEABLE if is_ours else isinstance(name, str) and lookup.is_known(name)
        ):
            raise ValueError(
                f"libraries takes a list of {', '.join(map(repr, REPLACEABLE))} and the names of "
                f"adapters, not {name!r}"
            )
    return sorted(set(names))


def installer_of(library: str) -> Callable[[default.Provider, contextlib.ExitStack], None]:
    if not (installer := ALLOCATOR.of(library).install):
        raise ValueError(f"the adapter for {library} cannot replace its allocator")
    return installer


def install(mr: Any = None, *, libraries: Iterable[str] = DEFAULT_LIBRARIES) -> None:
    """Make libraries allocate from one resource, which also becomes the default resource.

    If this raises, nothing has changed.

    Args:
        mr: A resource, anything that `as_resource` takes, or {device_id: resource}. GPUs that it
            does not name use interop's pool. By default, torch's own allocator if torch has been
            imported and is not among `libraries`, and otherwise interop's pool.
        libraries: Any of "cupy", "numba", "torch", "jax", "rmm" and the names of adapters. By
            default, those of CuPy and Numba that are installed. JAX cannot use `mr`: it goes to the
            driver's default pool, and interop's pool joins it there.

    Examples:
        >>> import cupy
        >>> mr = interop.TrackingResource(interop.DeviceMemoryResource())
        >>> interop.install(mr, libraries=["cupy"])
        >>> array = cupy.empty(1024, "uint8")
        >>> mr.live_bytes
        1024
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
                _torchs_allocator().refuse_among(layers(resource))
    install_provider(provider, names)
    if mr is not None and any(isinstance(each, TrackingResource) for each in chosen.values()):
        track_torchs_own(names)


def track_torchs_own(libraries: Iterable[str]) -> None:
    """Has torch record stacks, so that report() has lines for the tensors of its own allocator."""
    if "torch" not in libraries and lookup.is_in_use("torch"):
        _torchs_allocator().record_stacks()


def install_provider(provider: default.Provider, names: Iterable[str]) -> None:
    names = sorted(names, key=lambda name: ALLOCATOR.of(name).is_permanent)
    installers = [installer_of(name) for name in names]
    for name in names:
        ALLOCATOR.of(name).check_not_too_late()
    with contextlib.ExitStack() as undo:
        undo.callback(default.set_provider, default.set_provider(provider))
        for installer in installers:
            installer(provider, undo)
        undo.pop_all()


def _chosen_or_pool(chosen: dict[int, MemoryResource], device: int) -> MemoryResource:
    return chosen[device] if device in chosen else default.pool(device)


def uninstall() -> None:
    """Give CuPy and RMM their own allocators back, and make interop's pool the default again.

    Numba, torch and JAX cannot change allocator twice: Numba goes on with the default resource,
    and the others with what they had. Live arrays stay valid.

    Examples:
        >>> interop.install(interop.ManagedMemoryResource(), libraries=[])
        >>> interop.uninstall()
        >>> type(interop.default_resource()).__name__
        'DeviceMemoryResource'
    """
    for hooks in ALLOCATOR.in_use():
        hooks.uninstall()
    default.set_provider(default.pool)
