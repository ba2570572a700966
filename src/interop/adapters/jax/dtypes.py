"""JAX narrows 64-bit types, unless its x64 mode is on."""

from typing import Any

import jax
import jax.experimental

from interop._arrays.dtypes import describe_dtype

# JAX 0.8 made it public.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def narrowed(dtype: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(dtype) if dtype.kind in "iufc" else dtype


def require_unnarrowed(dtype: Any) -> None:
    if (narrow := narrowed(dtype)) != dtype:
        raise BufferError(
            f"JAX would copy {dtype} down to {narrow}. "
            "Call jax.config.update('jax_enable_x64', True) first"
        )


def require_whole_bytes(dtype: Any) -> None:
    """Refuses a type of under a byte.

    XLA packs narrower values together, where NumPy and a Buffer give each a byte.
    """
    if describe_dtype(dtype).padded:
        raise BufferError(f"JAX packs {dtype}, so an op cannot take or give it. Cast it first")
