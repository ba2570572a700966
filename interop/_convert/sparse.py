"""Converts one sparse matrix, part by part."""

from typing import Any

from interop import _native
from interop._convert import dense, libraries
from interop._convert.libraries import Library
from interop._convert.wish import Wish
from interop._registry.conversions import Sparse, SparseRules


def rules_of(library: Library) -> SparseRules:
    if not library.rules.sparse:
        raise BufferError(
            f"{library.name} has no sparse matrices. Pass its toarray() or to_dense()"
        )
    return library.rules.sparse()


def with_parts_converted(parts: Sparse, wish: Wish) -> Sparse:
    if parts.is_copy:
        if wish.copy is False:
            dense.refuse_copy("putting its entries in order")
        wish = wish._replace(copy=None)
    values = dense.convert(parts.values, wish)
    # Two matrices that shared only their indices would spoil each other by dropping an entry.
    is_cast = _native.as_dtype(values.dtype) != _native.as_dtype(parts.values.dtype)
    wish = wish._replace(dtype=None, copy=True if is_cast else wish.copy)
    return parts._replace(
        values=values, indices=tuple(dense.convert(each, wish) for each in parts.indices)
    )


def _addresses(parts: Sparse) -> list[int]:
    return [_native.address_of(_native.wrap(each)) for each in (parts.values, *parts.indices)]


def joined(parts: Sparse, wish: Wish) -> Any:
    rules, adapter = rules_of(wish.library), wish.library.adapter
    parts = with_parts_converted(parts, wish)
    if wish.stream is not None and adapter and adapter.on_stream:
        stream = _native.resolve_stream(wish.stream, None)
        result = adapter.on_stream(lambda _: rules.join(parts), stream)(stream)
    else:
        result = rules.join(parts)
    if wish.copy is False and _addresses(rules.split(result)) != _addresses(parts):
        dense.refuse_copy(f"giving its indices the form that {wish.library.name} has")
    return result


def convert(matrix: Any, source: Library, wish: Wish) -> Any:
    if source.name == wish.library.name:
        if source.rules.convert_own:
            return source.rules.convert_own(matrix, wish.place, wish.dtype, wish.copy, wish.stream)
        is_there = wish.place is None or wish.place == libraries.place_of(source, matrix)
        if is_there and wish.dtype is None and wish.stream is None and not wish.copy:
            return matrix
    return joined(rules_of(source).split(matrix), wish)
