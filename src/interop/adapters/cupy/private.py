"""Every private name of CuPy's that we use, with what happens when it is gone."""

import ctypes
from types import SimpleNamespace

import cupy

from interop._registry.private import PrivateNames, attribute_name, resolve

_table = PrivateNames("CuPy", cupy.__version__)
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


def _chunk_offset(path: str) -> int:
    """Finds where a PooledMemory has its chunk, which it does not show to Python."""
    attribute_name(path)
    try:
        chunk = resolve(path.rpartition(".")[0])(cupy.cuda.UnownedMemory(0, 0, None, 0), 0, 0, None)
        sample = pooled_memory(chunk, None)
        words = (ctypes.c_size_t * (pooled_memory.__basicsize__ // 8)).from_address(id(sample))
        return 8 * list(words).index(id(chunk))
    except (TypeError, ValueError):
        raise AttributeError(path) from None


# Without these, as in older versions, a block's stream is unknown and we hold its memory.
_HAS_ARENAS = tuple(map(int, cupy.__version__.split(".")[:2])) >= (14, 2)
chunk_offset = _table.or_slower(
    "cupy.cuda.memory:_Chunk.arena", 0, find=_chunk_offset, applies=_HAS_ARENAS
)
arena_of = _table.or_slower(
    "cupy.cuda.memory:SingleDeviceMemoryPool._arena", None, find=attribute_name, applies=_HAS_ARENAS
)

importer = _table.or_error(
    "cupy._core:", "cupy._core:array", loss="protect() cannot keep the memory that asarray() views"
)

# Public, but patched at every import.
capture_methods = _table.or_off(
    "cupy.cuda:Stream.begin_capture",
    "cupy.cuda:Stream.end_capture",
    loss="only the driver tells of its graph captures",
)

# The checker, which lists these as unseen.
_NO_EFFECTS = "the checker cannot tell its kernels' reads from their writes"
compile_module = _table.or_error(
    "cupy.cuda.compiler:", "cupy.cuda.compiler:_compile_module_with_cache", loss=_NO_EFFECTS
)
nvrtc = _table.or_error("cupy_backends.cuda.libs.nvrtc:", loss=_NO_EFFECTS)


def tables() -> list[PrivateNames]:
    return [_table]
