_native._C_API:
    _C_API: object

_native.Buffer.to_cupy:
    \from interop._util.array_types import CuPyArray
    def to_cupy(self, *, stream: object = None, copy: bool | None = False) -> CuPyArray:
        \doc

_native.Buffer.to_torch:
    \from interop._util.array_types import Tensor
    def to_torch(self, *, stream: object = None, copy: bool | None = False) -> Tensor:
        \doc

_native.Buffer.to_jax:
    \from interop._util.array_types import JaxArray
    def to_jax(self, *, stream: object = None, copy: bool | None = False) -> JaxArray:
        \doc

_native.Buffer.to_numpy:
    \from interop._util.array_types import NDArray
    def to_numpy(self, *, stream: object = None, copy: bool | None = False) -> NDArray[Any]:
        \doc

_native.configure:
    \from typing import Literal
    def configure(*, ordering: Literal["auto", "context", "declared"] | None = None, max_held_bytes: int | str | None = None, max_copy_threads: int | Literal["auto"] | None = None) -> None:
        \doc
