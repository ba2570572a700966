"""Listens in on the hand-overs that the libraries make among themselves.

Nearly every one starts with the producer's `__dlpack__` or `__cuda_array_interface__`, so those are
what is replaced. The consumers stay as they are, with their own keywords, copies and errors.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from interop import adapters
from interop._runtime.imports import when_imported

DLPACK, CAI, ARGUMENT = "DLPack", "the CUDA Array Interface", "a kernel's argument"
_CONSUMERS = ("cupy", "torch", "numba", "jax", "interop")
# A tensor's __dlpack__ passes through these when it has a __torch_function__.
_GO_BETWEENS = (__name__, "torch._tensor", "torch.overrides")


class Export(NamedTuple):
    producer: str
    array: Any
    protocol: str
    options: Mapping[str, Any]
    """The keywords of __dlpack__, with `stream` always among them."""
    consumer: str | None
    """Known only where the library asks from Python code of its own."""


Listener = Callable[[Export, Any], Any]
_listeners: list[Listener] = []


def _consumer() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    package = str(frame and frame.f_globals.get("__name__")).partition(".")[0]
    package = package.removesuffix("_cuda_mlir")
    return package if package in _CONSUMERS else None


def _tell(producer: str, array: Any, protocol: str, options: Mapping[str, Any], result: Any) -> Any:
    if (consumer := _consumer()) != "interop":
        export = Export(producer, array, protocol, options, consumer)
        for listener in _listeners:
            result = listener(export, result)
    return result


def _with_capsule_heard(producer: str, original: Any, default_stream: int | None) -> Any:
    @functools.wraps(original)
    def export(array: Any, /, *args: Any, **options: Any) -> Any:
        capsule = original(array, *args, **options)
        return _tell(producer, array, DLPACK, {"stream": default_stream} | options, capsule)

    return export


def _hear_interface(producer: str, cls: Any) -> None:
    original = cls.__cuda_array_interface__

    def interface(array: Any) -> Any:
        return _tell(producer, array, CAI, {}, original.__get__(array, type(array)))

    cls.__cuda_array_interface__ = property(interface, doc=original.__doc__)


def _meet_torch(torch: Any) -> None:
    torch.Tensor.__dlpack__ = _with_capsule_heard("torch", torch.Tensor.__dlpack__, -1)
    bare = _with_capsule_heard("torch", torch.utils.dlpack.to_dlpack, -1)
    torch.to_dlpack = torch.utils.dlpack.to_dlpack = bare
    _hear_interface("torch", torch.Tensor)


def _meet_cupy(cupy: ModuleType) -> None:
    cupy.ndarray.__dlpack__ = _with_capsule_heard("cupy", cupy.ndarray.__dlpack__, None)
    if hasattr(cupy.ndarray, "toDlpack"):
        cupy.ndarray.toDlpack = _with_capsule_heard("cupy", cupy.ndarray.toDlpack, -1)
    _hear_interface("cupy", cupy.ndarray)


def _meet_numbas_arrays(arrays: ModuleType) -> None:
    _hear_interface("numba", arrays.DeviceNDArrayBase)


def _meet_numba(cuda: ModuleType) -> None:
    arrays = cuda.cudadrv.devicearray
    _meet_numbas_arrays(arrays)
    # A launch reads a tensor through torch's C interface, and never calls its __dlpack__.
    if not (original := getattr(arrays, "_to_strided_memory_view", None)):
        message = "interop cannot see the tensors that are passed to this Numba's kernels"
        return warnings.warn(message, RuntimeWarning, stacklevel=2)

    @functools.wraps(original)
    def to_view(obj: Any, stream: Any = 0, *args: Any, **kwargs: Any) -> Any:
        result = original(obj, stream, *args, **kwargs)
        if isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ())):
            _tell("torch", obj, ARGUMENT, {"stream": stream}, None)
        return result

    arrays._to_strided_memory_view = to_view


def _meet_jax(jax: ModuleType) -> None:
    cls = jax._src.array.ArrayImpl
    cls.__dlpack__ = _with_capsule_heard("jax", cls.__dlpack__, None)
    _hear_interface("jax", cls)


def is_on_gpu(export: Export) -> bool:
    if export.producer == "torch":
        return export.array.is_cuda
    return export.producer != "jax" or export.array.platform() == "gpu"


def listen(listener: Listener) -> None:
    """`listener` gets each export with its capsule or dictionary, and returns the one to pass on.

    Those that interop itself asks for are left out.
    """
    if not _listeners:
        when_imported("torch", _meet_torch)
        when_imported("cupy", _meet_cupy)
        when_imported("numba.cuda", _meet_numba)
        when_imported("numba_cuda_mlir.numba_cuda.cudadrv.devicearray", _meet_numbas_arrays)
        when_imported("jax", _meet_jax)
    _listeners.append(listener)


def span(export: Export) -> tuple[int, int]:
    """The array's lowest address, and how many bytes it reaches from there."""
    array = export.array
    if export.producer == "jax":
        return array.unsafe_buffer_pointer(), array.nbytes
    first, itemsize = adapters.adapter(export.producer).address(array), array.dtype.itemsize
    is_tensor = export.producer == "torch"
    strides = [step * itemsize for step in array.stride()] if is_tensor else array.strides
    if 0 in array.shape:
        return first, 0
    steps = [(length - 1) * step for length, step in zip(array.shape, strides, strict=True)]
    return first + sum(step for step in steps if step < 0), sum(map(abs, steps)) + itemsize
