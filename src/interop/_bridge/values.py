"""The real values under JAX's tracers. Outside jit, grad and vmap have them."""

from typing import Any, NamedTuple

import jax
import numpy as np

_ZERO = np.float32(0)


class Value(NamedTuple):
    array: Any
    axes: list[int]
    """Those of each vmap around it, from the innermost."""
    derivatives: list[Any]
    """Something that stands for each derivative that is being taken."""


def under(array: Any) -> Value | None:
    axes, derivatives = [], []
    while isinstance(array, jax.core.Tracer):
        if hasattr(array, "batch_dim"):
            if type(array.batch_dim) is int:
                axes.append(array.batch_dim)
            array = array.val
        elif hasattr(array, "primal"):
            derivatives.append(getattr(array, "_trace", object()))
            array = array.primal
        else:
            return None
    return Value(array, axes, derivatives)


def is_staging() -> bool:
    """Whether JAX is recording a program to run later, as in jit, scan or checkpoint."""
    return isinstance(jax.lax.neg(_ZERO), jax.core.Tracer)
