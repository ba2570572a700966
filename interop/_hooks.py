"""The callbacks through which the native module reaches the rest of the package.

They load on first use, so that importing interop imports neither NumPy nor an array library.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "interop._dtypes": ("describe_dtype", "dtype_from_dlpack", "element_bytes", "cai_type"),
    "interop.resources.default": ("default_resource", "allocate_for_copy"),
    "interop.resources.tracking": ("is_library_file",),
    "interop.adapters": (
        "adapter",
        "cai_reader_streams",
        "export_like",
        "library_is_capturing",
        "note_write",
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
