"""What convert() needs of torch."""

import functools
from typing import Any

import torch

from interop import _native
from interop._arrays.objects import Opened
from interop._convert.hooks import (
    HOST,
    ConvertHooks,
    Form,
    Loaders,
    Sparse,
    SparseRules,
)
from interop.adapters.torch import dtypes, private, streams

_FORMATS = {torch.sparse_csr: "csr", torch.sparse_csc: "csc", torch.sparse_coo: "coo"}


def _place_of(tensor: Any) -> int | None:
    return tensor.get_device() if tensor.is_cuda else HOST if tensor.is_cpu else None


@functools.cache
def _device_named(place: int) -> Any:
    return torch.device("cpu") if place == HOST else torch.device("cuda", place)


def _refuse_gradient(tensor: Any) -> None:
    if not tensor.is_leaf and torch.is_grad_enabled():
        raise BufferError(
            "it was computed from tensors that require grad, and its gradient would be lost. Pass "
            "tensor.detach(), or use interop.bridge() to carry gradients across"
        )


def _leaving(tensor: Any, may_detach: bool) -> tuple[Any, bool]:
    if tensor.requires_grad:
        if not may_detach:
            _refuse_gradient(tensor)
        tensor = tensor.detach()
    if type(tensor) is not torch.Tensor and hasattr(tensor, "as_tensor"):
        tensor = tensor.as_tensor()  # PyG's EdgeIndex shows its memory in no other way
    if tensor.is_conj() or tensor.is_neg():
        return tensor.resolve_conj().resolve_neg(), True
    return tensor, False


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return is_dense and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)


def _remade(cls: type, requires_grad: bool, attributes: dict[str, Any], plain: Any) -> Any:
    tensor = plain.as_subclass(cls).requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _remaker(tensor: Any) -> Any:
    """A subclass that dispatches for itself has more to it than we can make."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    cls, attributes = (torch.Tensor, {}) if is_wrapper else (type(tensor), vars(tensor))
    return functools.partial(_remade, cls, tensor.requires_grad, attributes)


def _allocate(form: Form, place: int, _stream: Any) -> tuple[Any, int]:
    shape, dtype, strides, _ = form
    own, device = dtypes.own_dtype(dtype), _device_named(place)
    if strides is None:
        tensor = torch.empty(shape, dtype=own, device=device)
    else:
        steps = [stride // dtype.itemsize for stride in strides]
        tensor = torch.empty_strided(shape, steps, dtype=own, device=device)
    return tensor, tensor.data_ptr()


def _extremes(tensor: Any) -> tuple[Any, Any]:
    """Finds the least and the greatest value. torch cannot compare its wider unsigned types."""
    if tensor.dtype == torch.uint64:
        flipped = torch.aminmax(tensor.view(torch.int64) ^ -(1 << 63))
        return flipped.min.item() + (1 << 63), flipped.max.item() + (1 << 63)
    wide = tensor.long() if tensor.dtype in (torch.uint16, torch.uint32) else tensor.detach()
    return tuple(torch.stack(torch.aminmax(wide)).tolist())


def _rebuild(form: Any, parts: list[Any]) -> Any:
    return form.unflatten(parts)


def _open(value: Any) -> Opened | None:
    if not (pytrees := private.pytrees.get()) or pytrees.tree_is_leaf(value):
        return None
    is_root = iter([True])
    parts, form = pytrees.tree_flatten(value, lambda _: not next(is_root, False))
    return range(len(parts)), parts, _rebuild, form


def _loaders() -> Loaders:
    from interop.adapters.torch.convert.loaders import LOADERS

    return LOADERS


def _convert_own(tensor: Any, place: int | None, dtype: Any, copy: bool | None, stream: Any) -> Any:
    """A tensor keeps its graph, and one of another kind stays of that kind."""
    if _is_plain(tensor):
        return None
    device = tensor.device if place is None else _device_named(place)
    wanted = device, tensor.dtype if dtype is None else dtypes.own_dtype(dtype)
    if copy is False and wanted != (tensor.device, tensor.dtype):
        raise BufferError(f"it takes a copy to get {wanted[1]} on {device}, and copy=False")
    result = tensor.to(*wanted, copy=bool(copy))
    if stream is not None and result.is_cuda:
        reader = streams.convert_stream(_native.resolve_stream(stream, result.get_device()))
        reader.wait_stream(torch.cuda.current_stream(result.device))
        result.record_stream(reader)
    return result


def _split(tensor: Any) -> Sparse:
    kind = _FORMATS.get(tensor.layout)
    if not kind or tensor.dense_dim() or tensor.sparse_dim() != tensor.ndim:
        raise BufferError(
            f"only torch has a {tensor.layout} tensor with blocks, batches or dense axes. "
            "Pass tensor.to_dense()"
        )
    tensor, shape = tensor.detach(), tuple(tensor.shape)
    if kind == "coo":
        whole = tensor.coalesce()
        indices = whole.indices().unbind()
        return Sparse(kind, shape, whole.values(), indices, not tensor.is_coalesced())
    if kind == "csr":
        return Sparse(kind, shape, tensor.values(), (tensor.col_indices(), tensor.crow_indices()))
    return Sparse(kind, shape, tensor.values(), (tensor.row_indices(), tensor.ccol_indices()))


def _join(parts: Sparse) -> Any:
    options = {"size": parts.shape, "device": parts.values.device, "check_invariants": False}
    if parts.format == "coo":
        return torch.sparse_coo_tensor(torch.stack(parts.indices), parts.values, **options)
    if len(parts.shape) != 2:
        raise BufferError(f"torch has no {parts.format.upper()} vector. Pass its tocoo()")
    indices, starts = parts.indices
    make = torch.sparse_csr_tensor if parts.format == "csr" else torch.sparse_csc_tensor
    return make(starts, indices.to(starts.dtype), parts.values, **options)


HOOKS = ConvertHooks(
    has_gpu=functools.cache(torch.cuda.is_available),
    has_dtype=dtypes.has,
    place_of=_place_of,
    leaving=_leaving,
    is_plain=_is_plain,
    allocate=_allocate,
    device_named=_device_named,
    extremes=_extremes,
    open=_open,
    cast=lambda tensor, dtype: tensor.to(dtypes.own_dtype(dtype), copy=True),
    convert_own=_convert_own,
    loaders=_loaders,
    remaker=_remaker,
    is_sparse=lambda tensor: tensor.layout not in (torch.strided, torch.jagged),
    sparse=lambda: SparseRules(_split, _join),
)
