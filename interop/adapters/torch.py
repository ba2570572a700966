"""PyTorch."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from interop import _native
from interop._arrays import dtypes
from interop._native import Buffer, Stream
from interop._ops.eager import Bare
from interop.adapters import allocator, copies, op_support
from interop.adapters.record import Adapter, Route

_STREAMS_PER_PRIORITY = 32
_pools: dict[int, frozenset[int]] = {}


@functools.cache
def _meet() -> object:
    """Shows torch to the native module, which answers with its importer."""
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        raise ImportError(f"interop needs torch 2.10 or newer, not {torch.__version__}. Upgrade it")
    return _native.meet_torch(torch)


def _objection(tensor: Any) -> str | None:
    if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
        return f"a {'meta' if tensor.is_meta else 'fake'} tensor: it has no memory"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"a sparse or nested tensor ({tensor.layout}). Make it dense first"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "a tensor inside torch.vmap or another torch.func transform: it has no memory"
    if tensor._is_zerotensor():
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
    if objection := _objection(tensor):
        raise BufferError(f"cannot wrap {objection}")
    return _native.import_tensor(tensor, stream)


def route_for(cls: type) -> Route | None:
    if not issubclass(cls, torch.Tensor):
        return None
    native = _meet()
    return Route(_import, native if cls is torch.Tensor else None)


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device) if torch.cuda.is_initialized() else 0


def is_pooled(source: object, handle: int, device: int) -> bool:
    """Whether the stream is one of torch's own. `source` gave the handle, if anything did."""
    if handle in pooled_streams(device):
        return True
    # One can be made before torch has started CUDA. An ExternalStream's id is its handle.
    if isinstance(source, torch.cuda.Stream) and source.stream_id != handle:
        _native.tie_forever(handle)
        return True
    return False


def pooled_streams(device: int) -> frozenset[int]:
    """The handles behind every torch.cuda.Stream on the device. torch never destroys them."""
    if device not in _pools:
        if not torch.cuda.is_initialized():
            return frozenset()
        lowest, highest = torch.cuda.Stream.priority_range()
        handles: set[int] = set()
        for priority in range(highest, lowest + 1):
            # Whole turns leave torch's rotation as it was. Another thread can make us miss one.
            wanted = len(handles) + _STREAMS_PER_PRIORITY
            for _turn in range(8):
                for _ in range(_STREAMS_PER_PRIORITY):
                    handles.add(torch.cuda.Stream(device, priority).cuda_stream)
                if len(handles) >= wanted:
                    break
        for handle in handles:
            _native.tie_forever(handle)
        _pools[device] = frozenset(handles)
    return _pools[device]


@functools.cache
def own_dtype(dtype: Any) -> Any:
    name = dtypes.name_of(dtype)
    # torch's int4 and its like are placeholders that it cannot import.
    padded = name in ("int1", "int2", "int4", "uint1", "uint2", "uint4")
    if padded or not isinstance(getattr(torch, name, None), torch.dtype):
        raise BufferError(f"torch has no dtype {dtype}. Pass it buffer.view('uint8') instead")
    return getattr(torch, name)


def _is_cpu_tensor(buffer: Buffer) -> bool:
    """Pinned memory is a CPU tensor to torch, and managed memory a CUDA one."""
    return buffer.is_host_accessible and buffer.__dlpack_device__()[0] != 13


def can_share(buffer: Buffer) -> bool:
    steps = (step for step, n in zip(buffer.strides, buffer.shape, strict=True) if n > 1)
    itemsize = buffer.dtype.itemsize
    forward = not buffer.size or all(step >= 0 and not step % itemsize for step in steps)
    return forward and (_is_cpu_tensor(buffer) or _native.is_aligned(buffer))


def copy_for(buffer: Buffer, stream: Any) -> tuple[Buffer, Any]:
    if stream is None and buffer.device_id is not None and not _is_cpu_tensor(buffer):
        stream = current_stream(buffer.device_id)
    return copies.plain_copy(buffer, stream), stream


def export(buffer: Buffer, stream: Any) -> Any:
    _meet()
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
        stream = torch._C._cuda_getCurrentRawStream(buffer.device_id)
    return _native.export_tensor(_native.lend(buffer, stream), False)


def mem_pool(mr: Any) -> AbstractContextManager[Any]:
    """A with-block in which this thread's new tensors come from a torch.cuda.MemPool over `mr`.

    torch's cache stays on top, so `mr` sees whole segments. They go back when their tensors and
    the pool are gone, at the latest in the next torch.cuda.empty_cache().
    """
    return allocator("torch").scoped_pool(mr)


def convert_stream(stream: Stream) -> Any:
    if stream.handle == 1:
        return torch.cuda.default_stream(stream.device_id)
    # torch's allocator and its current stream remember the bare handle.
    stream._keep_handle_valid()
    external = torch.cuda.ExternalStream(stream.handle, stream.device_id)
    external._interop_stream = stream
    return external


def data_ptr(buffer: Buffer) -> int:
    if not buffer.is_device_accessible:
        return buffer.handle
    assert buffer.device_id is not None
    return _native.lend(buffer, current_stream(buffer.device_id)).handle


def stream_of(tensor: Any) -> Stream | None:
    if not tensor.is_cuda:
        return None
    device = tensor.get_device()
    return _native.resolve_stream(torch._C._cuda_getCurrentRawStream(device), device)


def is_ordered_on(tensor: Any, _stream: Any) -> bool:
    """The host may write a pinned one."""
    return tensor.is_cuda


def describe(tensor: Any, device: int) -> Bare | None:
    if tensor.get_device() != device or _objection(tensor):
        return None
    size = tensor.element_size()
    strides = None if tensor.is_contiguous() else tuple(step * size for step in tensor.stride())
    dtype = _native.as_dtype(tensor.dtype)
    return Bare(tensor, tensor.data_ptr(), tuple(tensor.shape), strides, dtype)


def note_write(tensor: Any) -> None:
    """Lets autograd notice that a saved tensor has changed."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def address(tensor: Any) -> int:
    return tensor.data_ptr()


def empty_like(tensor: Any, shape: Any, dtype: Any) -> Any:
    return tensor.new_empty(shape, dtype=own_dtype(dtype))


def is_current(stream: Stream) -> bool:
    """Also true if this torch cannot use a GPU."""
    return (current_stream(stream.device_id) or 1) == stream.handle or not torch.version.cuda


@functools.lru_cache(256)
def torch_stream(handle: int, device: int) -> Any:
    if handle == 1:
        return torch.cuda.default_stream(device)
    torch.cuda.init()
    return torch.cuda.ExternalStream(handle, device)


def call_on_stream(body: Callable[..., Any], stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
    wanted = torch_stream(stream.handle, stream.device_id)
    before = torch.cuda.current_stream(stream.device_id)
    torch.cuda.set_stream(wanted)
    try:
        return body(stream, *args, **kwargs)
    finally:
        torch.cuda.set_stream(before)


ADAPTER = Adapter(
    "torch",
    route_for=route_for,
    export=export,
    can_share=can_share,
    copy_for=copy_for,
    keep_stream=lambda *stream: torch if is_pooled(*stream) else None,
    allocator=functools.partial(allocator, "torch"),
    stream_of=stream_of,
    empty_like=empty_like,
    address=address,
    is_ordered_on=is_ordered_on,
    describe=describe,
    note_write=note_write,
    call_op=lambda *call: op_support("torch").call(*call),
)
