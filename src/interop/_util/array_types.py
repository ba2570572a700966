"""The libraries' array types, for type checkers alone. A missing library's is Any to them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cupy import ndarray as CuPyArray
    from jax import Array as JaxArray
    from numpy.typing import NDArray
    from torch import Tensor

    __all__ = ["CuPyArray", "JaxArray", "NDArray", "Tensor"]
