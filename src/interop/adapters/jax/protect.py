"""What protect() needs of JAX, as a producer and as a consumer."""

import functools
from typing import Any

import jax

from interop import _native
from interop._intercept.hooks import Export
from interop._native import Buffer
from interop._protect import guards, kept
from interop._protect.hooks import ProtectHooks
from interop.adapters.jax import dtypes, private


class _Interface(dict[str, Any]):
    """A CUDA Array Interface on its way to JAX, which drops the array that it came from."""

    export: Export


def _keep_twin(array: Any) -> kept.Kept:
    """Keeps another array on the same memory.

    A capsule would hold `array` itself, and keep it from being donated.
    """
    twin = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
    buffer = _native.import_pointer(
        twin.block_until_ready().unsafe_buffer_pointer(),
        twin.shape,
        None,
        twin.dtype,
        readonly=True,
        owner=twin,
        on_host=False,
        producer=1,
        stream=None,
    )
    return kept.Kept(buffer)


def _guard_interface(export: Export) -> Any:
    tagged = _Interface(export.result)
    tagged.export = export
    return tagged


def _guard_capsule(export: Export, stream: int) -> Any:
    """Guards a capsule for JAX, which computes on a stream that it does not show us."""
    reader = guards.wrap(export).view(readonly=True)
    share = _native.lend(reader, stream, roaming=True, reads_there=True)
    _native.attach_share(export.result, share)
    return export.result


def _view_of(buffer: Buffer) -> Any:
    """Makes a JAX array on a Buffer, in its own dtype, and at once even while JAX is tracing."""
    with dtypes.enable_x64(), jax.ensure_compile_time_eval():
        return buffer.to_jax()


def _replace_importer() -> None:
    private.array_class.require()
    home, original = private.importer.get()

    @functools.wraps(original)
    def from_interface(cai: Any, *args: Any, **kwargs: Any) -> Any:
        array = original(cai, *args, **kwargs)
        if not isinstance(cai, _Interface):
            return array
        return guards.or_refuse(lambda: _view_of(guards.wrap(cai.export)))

    setattr(home, private.IMPORTER, from_interface)


HOOKS = ProtectHooks(
    keep=lambda export, span: kept.until_its_end(export.array, span, _keep_twin),
    guard_interface=_guard_interface,
    guard_capsule=_guard_capsule,
    patch=_replace_importer,
)
