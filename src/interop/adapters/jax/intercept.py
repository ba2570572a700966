"""What we replace in JAX to hear of its hand-overs."""

from contextlib import ExitStack

from interop._intercept import exports
from interop._intercept.hooks import InterceptHooks
from interop.adapters.jax import private


def _intercept(undo: ExitStack) -> None:
    if cls := private.array_class.get():
        exports.intercept_capsules(undo, "jax", cls, "__dlpack__", None)
        exports.intercept_interface(undo, "jax", cls)


HOOKS = InterceptHooks(
    intercept_exports=_intercept,
    is_on_gpu=lambda export: export.array.platform() == "gpu" and 0 not in export.array.shape,
    span=lambda export: (export.array.unsafe_buffer_pointer(), export.array.nbytes),
    hides_stream=True,
)
