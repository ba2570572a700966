"""What protect() needs of CuPy."""

import functools
from typing import Any

import cupy

from interop import _native
from interop._intercept import exports
from interop._protect import guards, kept
from interop._protect.hooks import ProtectHooks
from interop.adapters.cupy import private


def _keep_twin(array: Any) -> kept.Kept:
    twin = cupy.ndarray(array.shape, array.dtype, array.data, array.strides)
    return kept.Kept(_native.wrap(twin))


def _replace_importer() -> None:
    """A view of another library's array holds that array, which may be given other memory."""
    home, original = private.importer.get()

    def array(obj: Any, *args: Any, **kwargs: Any) -> Any:
        view = original(obj, *args, **kwargs)
        bare = view.data.mem
        if type(bare) is not cupy.cuda.UnownedMemory or not (held := guards.memory_of(obj)):
            return view
        owner = guards.Holder(bare, held)
        memory = cupy.cuda.UnownedMemory(bare.ptr, bare.size, owner, bare.device_id)
        pointer = cupy.cuda.MemoryPointer(memory, view.data.ptr - bare.ptr)
        return cupy.ndarray(view.shape, view.dtype, pointer, view.strides)

    exports.forwarders.add(array.__code__)
    home.array = functools.wraps(original)(array)


HOOKS = ProtectHooks(
    keep=lambda export, span: kept.until_its_end(export.array, span, _keep_twin),
    native_path="/cupy/",
    patch=_replace_importer,
)
