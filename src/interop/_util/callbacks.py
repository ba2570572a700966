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
    "interop._util.sizes": ("parse_size",),
    "interop.pickling": ("reduce", "duplicate"),
    "interop.sharing.exporter": ("share",),
    "interop.resources.default": ("default_resource", "resource_for_kind", "resource_like"),
    "interop._registry.lookup": ("adapter_module", "route_for"),
    "interop._registry.exporting": ("export_named", "export_like"),
    "interop._registry.streams": (
        "cai_reader_streams",
        "library_hides_captures",
        "library_is_capturing",
        "stream_keeper",
    ),
    "interop._allocator.hooks": ("empty_caches",),
    "interop.adapters.numba": ("numba_type",),
    "interop.adapters.torch": ("note_write",),
    "interop.adapters.torch.allocator": ("resource_for_torch",),
    "interop.adapters.torch.allocator.pool": (
        "torch_allocator_facts",
        "torch_bytes_waiting",
        "torch_current_gpu",
        "torch_graph_keeps",
    ),
    "interop._ops.public": ("empty_like",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = callback = getattr(import_module(home), name)
            return callback
    raise AttributeError(name)


# Before anything imports a function from it, since this also replaces two of them.
_native.connect(sys.modules[__name__])
