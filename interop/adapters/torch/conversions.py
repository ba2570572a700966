"""What convert() needs of torch."""

from typing import Any

import torch
from torch.utils import data

from interop import _native
from interop._native import Stream
from interop._registry import lookup
from interop._registry.conversions import HOST, Conversions, Reader, Sparse, SparseRules
from interop.adapters.torch import dtypes, streams

_FORMATS = {torch.sparse_csr: "csr", torch.sparse_csc: "csc", torch.sparse_coo: "coo"}


def _place_of(tensor: Any) -> int | None:
    return tensor.get_device() if tensor.is_cuda else HOST if tensor.is_cpu else None


def _leaving(tensor: Any) -> tuple[Any, bool]:
    if hasattr(type(tensor), "as_tensor"):  # PyG's EdgeIndex shows its memory in no other way
        tensor = tensor.as_tensor()
    is_lazy = tensor.is_conj() or tensor.is_neg()
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.resolve_conj().resolve_neg() if is_lazy else tensor, is_lazy


def _host_values(tensor: Any) -> Any:
    if type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return None
    try:
        return None if _native.wrap(tensor).is_device_accessible else tensor.numpy()
    except (BufferError, RuntimeError, TypeError):  # it needs grad, or is not NumPy's kind
        return None


def _convert_own(tensor: Any, place: int | None, dtype: Any, copy: bool | None, stream: Any) -> Any:
    """A tensor keeps its graph, and one of another kind stays of that kind."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if is_plain and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized):
        return None
    device = tensor.device if place is None else "cpu" if place == HOST else f"cuda:{place}"
    wanted = torch.device(device), tensor.dtype if dtype is None else dtypes.own_dtype(dtype)
    if copy is False and wanted != (tensor.device, tensor.dtype):
        raise BufferError(f"it takes a copy to get {wanted[1]} on {device}, and copy=False")
    result = tensor.to(*wanted, copy=bool(copy))
    if stream is not None and result.is_cuda:
        reader = streams.convert_stream(_native.resolve_stream(stream, result.get_device()))
        reader.wait_stream(torch.cuda.current_stream(result.device))
        result.record_stream(reader)
    return result


def _as_written(array: Any, stream: Stream) -> Any:
    """wrap() would order a pinned tensor after the current stream, and so after the last step."""
    describe: Any = lookup.record("torch").describe
    bare = type(array) is torch.Tensor and array.is_cpu and describe(array, HOST)
    if not bare or not array.is_pinned():
        return array
    return _native.import_pointer(
        *bare[1:], readonly=True, owner=array, on_host=True, producer=None, stream=stream
    )


def _reader_for(source: Any) -> Reader | None:
    """What another process sent, or the usual collation stacked, was written by the host."""
    if getattr(type(source), "__iter__", None) is not data.DataLoader.__iter__:
        return None
    return _as_written if source.num_workers or source.collate_fn is data.default_collate else None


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


CONVERSIONS = Conversions(
    has_gpu=torch.cuda.is_available,
    has_dtype=dtypes.has,
    place_of=_place_of,
    leaving=_leaving,
    host_values=_host_values,
    shares_host=True,
    cast=lambda tensor, dtype: tensor.to(dtypes.own_dtype(dtype), copy=True),
    convert_own=_convert_own,
    reader_for=_reader_for,
    is_sparse=lambda tensor: tensor.layout not in (torch.strided, torch.jagged),
    sparse=lambda: SparseRules(_split, _join),
)
