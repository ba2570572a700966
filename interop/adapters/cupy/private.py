"""Every private name of CuPy's that we use, with what happens when it is gone."""

from types import SimpleNamespace

import cupy

from interop._registry.private import PrivateNames, attribute_name

TABLE = _table = PrivateNames("CuPy", cupy.__version__)
has_from_external = hasattr(cupy.cuda.Stream, "from_external")
"""From CuPy 14 on, a Stream may be on someone else's handle."""


def _on_a_borrowed_stream(path: str) -> str:
    name = path.rpartition(".")[2]
    probe = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, 1)))
    if getattr(probe, name) is None:
        raise AttributeError(name)
    return name


# Without it, no stream of CuPy's is trusted to last, and the fence stands in for each.
lender = _table.or_slower(
    "cupy.cuda:Stream._foreign_stream_ref",
    None,
    find=_on_a_borrowed_stream,
    applies=has_from_external,
)

# The native module reads these four. Without them it reads strides, and holds the array itself.
is_contiguous = _table.or_slower("cupy:ndarray._c_contiguous", None, find=attribute_name)
owner = _table.or_slower("cupy.cuda:UnownedMemory._owner", None, find=attribute_name)
pooled_memory = _table.or_slower("cupy.cuda.memory:PooledMemory", None)
allocated_memory = _table.or_slower("cupy.cuda.memory:CFunctionAllocatorMemory", None)

# Public, but patched at every import.
capture_methods = _table.or_off(
    "cupy.cuda:Stream.begin_capture",
    "cupy.cuda:Stream.end_capture",
    loss="its graph captures are not seen. Put interop.defer_cleanup() around each",
)

# The checker, which lists these as unseen.
_NO_EFFECTS = "the checker cannot tell its kernels' reads from their writes"
compile_module = _table.or_error(
    "cupy.cuda.compiler:", "cupy.cuda.compiler:_compile_module_with_cache", loss=_NO_EFFECTS
)
nvrtc = _table.or_error("cupy_backends.cuda.libs.nvrtc:", loss=_NO_EFFECTS)
