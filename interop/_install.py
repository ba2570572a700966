"""interop.install()."""

from collections.abc import Iterable

from interop import _native, adapters
from interop.resources import default
from interop.resources.base import MemoryResource


def install(mr: MemoryResource | None = None, *, libraries: Iterable[str] = ("numba",)) -> None:
    """Make `libraries` allocate from `mr`, which also becomes the default resource of its GPU."""
    names = [libraries] if isinstance(libraries, str) else list(libraries)
    for name in names:
        if name != "numba":
            raise ValueError(f"cannot install for {name!r}: the only choice is 'numba'")
    _native.require_gpu()
    resources = default.by_device(mr)
    for name in names:
        adapters.adapter(name).install()
    default.installed.update(resources)
