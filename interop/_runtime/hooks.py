"""The callbacks through which the native module reaches the rest of the package.

They load on first use, so that importing interop imports neither NumPy nor an array library.
"""

import sys
from importlib import import_module
from typing import Any

from interop import _native

_HOMES = {
    "interop._arrays.dtypes": (
        "copy_dtype",
        "describe_dtype",
        "dtype_from_dlpack",
        "element_bytes",
        "cai_type",
    ),
    "interop._arrays.host_arrays": ("copy_to_swapped",),
    "interop._runtime.sizes": ("parse_size",),
    "interop.pickling": ("reduce", "duplicate"),
    "interop.sharing.exporter": ("share",),
    "interop.resources.default": ("default_resource", "resource_for_kind", "resource_like"),
    "interop.adapters.torch": ("note_write", "torch_stream"),
    "interop.adapters.torch_lender": (
        "torch_allocator_facts",
        "torch_current_gpu",
        "torch_graph_keeps",
    ),
    "interop._ops.public": ("empty_like",),
    "interop.adapters": (
        "adapter",
        "cai_reader_streams",
        "empty_caches",
        "export_named",
        "export_like",
        "library_hides_captures",
        "library_is_capturing",
        "numba_type",
        "resource_for_torch",
        "route_for",
        "stream_keeper",
    ),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = callback = getattr(import_module(home), name)
            return callback
    raise AttributeError(name)


# Before anything imports a function from it, since this also installs its shortcuts.
_native.connect(sys.modules[__name__])
