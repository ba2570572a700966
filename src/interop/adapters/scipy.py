"""Sparse matrices with SciPy's interface, which CuPy's have too."""

import functools
from importlib import import_module
from typing import Any

from interop._convert.hooks import Sparse, SparseRules


def _split(module: Any, given: Any) -> Sparse:
    matrix = given if given.format in ("csr", "csc", "coo") else given.tocsr()
    if matrix.format == "coo":
        indices = getattr(matrix, "coords", None) or (matrix.row, matrix.col)
    else:
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        indices = matrix.indices, matrix.indptr
    facts = matrix is not given, isinstance(given, module.spmatrix)
    return Sparse(matrix.format, matrix.shape, matrix.data, tuple(indices), *facts)


def _join(module: Any, parts: Sparse) -> Any:
    matrix = getattr(module, f"{parts.format}_matrix")
    make = matrix if parts.is_matrix else getattr(module, f"{parts.format}_array", matrix)
    indices = (parts.indices,) if parts.format == "coo" else parts.indices
    return make((parts.values, *indices), shape=parts.shape)


def rules(name: str) -> SparseRules:
    """Gives the sparse rules for the module of that name."""
    module = import_module(name)
    return SparseRules(functools.partial(_split, module), functools.partial(_join, module))
