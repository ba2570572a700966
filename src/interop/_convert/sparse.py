"""Converts one sparse matrix, part by part."""

from typing import Any

from interop import _native
from interop._convert import dense, libraries
from interop._convert.copies import Copies
from interop._convert.hooks import Sparse, SparseRules
from interop._convert.libraries import Endpoint
from interop._convert.targets import Target


def rules_of(library: Endpoint) -> SparseRules:
    if not library.hooks.sparse:
        raise BufferError(
            f"{library.name} has no sparse matrices. Pass its toarray() or to_dense()"
        )
    return library.hooks.sparse()


def _part(array: Any, target: Target, is_nested: bool) -> Any:
    copies = Copies(target)
    result = dense.settled(dense.convert(array, target, is_nested, copies), copies)
    copies.run()
    return result


def _with_parts_converted(parts: Sparse, target: Target, is_nested: bool) -> Sparse:
    if parts.is_copy:
        if target.copy is False:
            dense.refuse_copy("putting its entries in order")
        target = target.but(copy=None)
    values = _part(parts.values, target, is_nested)
    # Two matrices that shared only their indices would spoil each other by dropping an entry.
    is_cast = _native.as_dtype(values.dtype) != _native.as_dtype(parts.values.dtype)
    target = target.but(dtype=None, copy=True if is_cast else target.copy)
    indices = tuple(_part(each, target, False) for each in parts.indices)
    return parts._replace(values=values, indices=indices)


def _addresses(parts: Sparse) -> list[int]:
    return [_native.address_of(_native.wrap(each)) for each in (parts.values, *parts.indices)]


def convert(matrix: Any, source: Endpoint, target: Target, is_nested: bool) -> Any:
    if source.name == target.library.name:
        if source.hooks.convert_own:
            return _part(matrix, target, is_nested)
        is_there = target.named_place() in (None, libraries.place_of(source, matrix))
        if is_there and target.dtype is None and target.stream is None and not target.copy:
            return matrix
    elif source.hooks.is_sparse and source.hooks.leaving:
        matrix = source.hooks.leaving(matrix, target.may_detach)[0]
    rules = rules_of(target.library)
    parts = _with_parts_converted(rules_of(source).split(matrix), target, is_nested)
    result = target.call(rules.join, parts)
    if target.copy is False and _addresses(rules.split(result)) != _addresses(parts):
        dense.refuse_copy(f"giving its indices the form that {target.library.name} has")
    return result
