"""Share GPU memory between CuPy, Numba, PyTorch and JAX without copies or early reuse."""

import sys as _sys

# First, since it connects the native module to the package.
from interop._util import callbacks as _callbacks  # noqa: F401

# isort: split
from interop import _native as _native
from interop._allocator.install import as_resource, install, uninstall
from interop._allocator.report import report
from interop._bridge.public import bridge
from interop._check.errors import RaceError
from interop._check.public import check, register_ipython
from interop._check.public import load_ipython_extension as load_ipython_extension
from interop._convert.channel import Channel
from interop._convert.hooks import ConvertHooks
from interop._convert.public import convert, prefetch
from interop._intercept.captures import intercept_captures
from interop._native import (
    Buffer,
    CleanupWarning,
    CUDAError,
    OutOfMemoryError,
    Stream,
    configure,
    drain,
    empty,
    wrap,
    zeros,
)
from interop._ops.public import empty_like, get_include, op
from interop._protect.public import protect
from interop._registration import register_adapter
from interop._registry import streams as _streams  # noqa: F401 - a release asks it, and may not import
from interop._util.cleanup import defer_cleanup, stop_freeing_at_exit
from interop._util.quota import heed_cpu_quota
from interop.resources.base import MemoryResource
from interop.resources.default import default_resource
from interop.resources.device import DeviceMemoryResource
from interop.resources.host import HostMemoryResource
from interop.resources.limit import LimitResource
from interop.resources.managed import ManagedMemoryResource
from interop.resources.pinned import PinnedMemoryResource
from interop.resources.tracking import TrackingResource
from interop.resources.virtual import VirtualMemoryResource
from interop.sharing import SharedHandle

__version__ = "0.1.0"
__all__ = [
    "Buffer",
    "CUDAError",
    "Channel",
    "CleanupWarning",
    "ConvertHooks",
    "DeviceMemoryResource",
    "HostMemoryResource",
    "LimitResource",
    "ManagedMemoryResource",
    "MemoryResource",
    "OutOfMemoryError",
    "PinnedMemoryResource",
    "RaceError",
    "SharedHandle",
    "Stream",
    "TrackingResource",
    "VirtualMemoryResource",
    "as_resource",
    "bridge",
    "check",
    "configure",
    "convert",
    "default_resource",
    "defer_cleanup",
    "drain",
    "empty",
    "empty_like",
    "get_include",
    "install",
    "op",
    "prefetch",
    "protect",
    "register_adapter",
    "report",
    "uninstall",
    "wrap",
    "zeros",
]

stop_freeing_at_exit()
heed_cpu_quota()
intercept_captures()
register_ipython()
del stop_freeing_at_exit, heed_cpu_quota, intercept_captures, register_ipython

# A Dask worker may first see interop in a message, which it must be able to read.
if isinstance(getattr(_sys.modules.get("distributed"), "Worker", None), type):
    import interop.adapters.dask  # noqa: F401
