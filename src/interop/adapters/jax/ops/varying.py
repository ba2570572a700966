"""Inside shard_map, an array's type says along which axes of the mesh it differs.

A callback's results would be taken to be the same on every device, and their gradients summed.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import jax


def _axes_in(kind: Any) -> frozenset[Any]:
    """Reads the axes along which a type varies.

    Newer versions of JAX keep them in another place.
    """
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def axes_of(arrays: Iterable[Any]) -> frozenset[Any]:
    """Gives the axes along which any of the arrays varies."""
    return frozenset().union(*(_axes_in(jax.typeof(array)) for array in arrays))


def along(axes: frozenset[Any], array: Any) -> Any:
    if not (missing := tuple(sorted(axes - axes_of([array]), key=str))):
        return array
    if hasattr(jax.lax, "pcast"):  # which replaces pvary
        return jax.lax.pcast(array, missing, to="varying")
    return jax.lax.pvary(array, missing)


def alike(arrays: Sequence[Any]) -> tuple[Any, ...]:
    """Each varying along all the axes along which any does."""
    axes = axes_of(arrays)
    return tuple(along(axes, each) for each in arrays)


def like(kind: Any, plain: Any) -> Any:
    """Gives the type `plain`, varying as `kind` does."""
    if not _axes_in(kind):
        return plain
    sharding = kind.sharding.update(spec=jax.sharding.PartitionSpec(*[None] * plain.ndim))
    return kind.update(shape=plain.shape, dtype=plain.dtype, weak_type=False, sharding=sharding)
