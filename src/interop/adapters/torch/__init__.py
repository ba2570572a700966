"""PyTorch's tensors."""

import functools
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any

import torch

from interop import _native
from interop._arrays import dlpack
from interop._native import Buffer, Stream
from interop._registry import exporting, lookup
from interop._registry.record import Adapter, Route
from interop.adapters.torch import intercept, private, received, streams
from interop.adapters.torch.dtypes import own_dtype
from interop.adapters.torch.streams import current_stream

convert_stream = streams.convert_stream
REFUSAL = (
    None
    if hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    else f"interop needs torch 2.10 or newer, not {torch.__version__}. Upgrade it"
)


@functools.cache
def _register() -> object:
    """Shows torch to the native module, which answers with its importer."""
    if REFUSAL:
        raise ImportError(REFUSAL)
    # Now, since a release can ask it from a collection, even from one in the middle of its import.
    import interop.adapters.torch.allocator.pool  # noqa: F401

    received.give_back_at_exit()
    sample = torch.UntypedStorage(8, device="cpu")
    return _native.register_torch(torch, sample, private.storage_address.get())


def objection_to(tensor: Any) -> str | None:
    if tensor.is_meta or isinstance(tensor, private.fake_tensor):
        return f"a {'meta' if tensor.is_meta else 'fake'} tensor: it has no memory"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"a sparse or nested tensor ({tensor.layout}). Make it dense first"
    if private.is_transformed(tensor):
        return "a tensor inside torch.vmap or another torch.func transform: it has no memory"
    if private.is_zero_tensor(tensor):
        return "an efficient zero tensor: it has no memory. Wrap tensor.clone()"
    if tensor.is_quantized:
        return "a quantized tensor. Wrap tensor.int_repr()"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"a {type(tensor).__name__}: only plain tensors show their memory"
    if tensor.is_neg():
        return "a lazily negated tensor. Wrap tensor.resolve_neg()"
    if tensor.is_conj():
        return "a lazily conjugated tensor. Wrap tensor.resolve_conj()"
    if tensor.requires_grad and torch.is_grad_enabled():
        return "a tensor that requires grad while grad mode is on. Wrap tensor.detach()"
    return None


def _import(tensor: Any, stream: Any) -> Buffer:
    if objection := objection_to(tensor):
        raise BufferError(f"cannot wrap {objection}")
    return _native.import_tensor(tensor, stream)


def _import_as_it_exports(tensor: Any, stream: Any) -> Buffer:
    """Wraps a subclass that has an export of its own, such as ReadOnlyTensorWrapper."""
    is_read_only = _native.is_read_only(tensor.__dlpack__(max_version=(1, 0)))
    return _import(intercept.plain(tensor), stream).view(readonly=is_read_only)


def route_for(cls: Any) -> Route | None:
    if not issubclass(cls, torch.Tensor):
        return None
    native = _register()
    if cls.__dlpack_c_exchange_api__ is not torch.Tensor.__dlpack_c_exchange_api__:
        return Route(_import_as_it_exports)
    return Route(_import, native if cls in (torch.Tensor, torch.nn.Parameter) else None)


def _is_cpu_tensor(buffer: Buffer) -> bool:
    """Whether torch takes the memory as a CPU tensor, as it does pinned memory but not managed."""
    return buffer.is_host_accessible and buffer.__dlpack_device__()[0] != dlpack.MANAGED


def can_share(buffer: Buffer) -> bool:
    steps = (step for step, n in zip(buffer.strides, buffer.shape, strict=True) if n > 1)
    itemsize = buffer.dtype.itemsize
    forward = not buffer.size or all(step >= 0 and not step % itemsize for step in steps)
    return forward and (_is_cpu_tensor(buffer) or _native.is_aligned(buffer))


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    if stream is None and buffer.device_id is not None and not _is_cpu_tensor(buffer):
        stream = current_stream(buffer.device_id)
    return exporting.plain_copy(buffer, stream), stream


def _tensor_on(buffer: Buffer, stream: Any) -> Any:
    _register()
    own_dtype(buffer.dtype)
    if _is_cpu_tensor(buffer):
        return _native.export_tensor(_native.lend_to_host(buffer, stream), True)
    if not torch.cuda.is_initialized():
        if not torch.cuda.is_available():
            raise BufferError(
                f"torch {torch.__version__} cannot use the GPU. Install a CUDA build of torch"
            )
        torch.cuda.init()
    if stream is None:
        stream = private.current_raw_stream(buffer.device_id)
    return _native.export_tensor(_native.lend(buffer, stream), False)


def export(buffer: Buffer, stream: Any) -> Any:
    """Makes a tensor on a Buffer.

    torch has no read-only tensors, but it counts the writes to each.
    """
    if (checks := _native.write_checks(buffer)) is None:
        return _tensor_on(buffer, stream)
    if torch.is_inference_mode_enabled():  # in which it would make one that has no count
        with torch.inference_mode(False):
            return export(buffer, stream)
    tensor = _tensor_on(buffer, stream)
    checks.append(functools.partial(getattr, tensor, private.version.get()))
    return tensor


def mem_pool(mr: Any) -> AbstractContextManager[Any]:
    """Have a resource serve this thread's new tensors in a with-block.

    torch's cache stays on top, so the resource sees whole segments. They go back when their tensors
    and the pool are gone, at the latest in the next `torch.cuda.empty_cache()`.

    Args:
        mr: A resource that serves a GPU.

    Returns:
        A context manager, whose value is a `torch.cuda.MemPool`.

    Examples:
        >>> import torch, interop.adapters.torch
        >>> mr = interop.TrackingResource(interop.DeviceMemoryResource())
        >>> with interop.adapters.torch.mem_pool(mr):
        ...     tensor = torch.ones(8, device="cuda")
        >>> mr.live_bytes > 0
        True
    """
    return import_module(f"{__name__}.allocator").scoped_pool(mr)


def data_ptr(buffer: Buffer) -> int:
    if not buffer.is_device_accessible:
        return buffer.handle
    assert buffer.device_id is not None
    return _native.lend(buffer, current_stream(buffer.device_id)).handle


def stream_of(tensor: Any) -> Stream | None:
    if not tensor.is_cuda:
        return None
    device = tensor.get_device()
    return _native.resolve_stream(private.current_raw_stream(device), device)


def note_write(tensor: Any) -> None:
    """Lets autograd notice that a saved tensor has changed."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


ADAPTER = Adapter(
    "torch",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    on_stream=streams.on_stream,
    keep_stream=streams.keeper,
    current_stream=current_stream,
    ignores_named_stream=True,
    is_capturing=streams.is_capturing,
    stream_of=stream_of,
)
lookup.add(ADAPTER)
