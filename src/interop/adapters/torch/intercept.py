"""What we replace in torch to hear of its captures and hand-overs."""

from contextlib import ExitStack
from typing import Any

import torch

from interop._arrays.geometry import Span, span_of
from interop._intercept import captures, exports
from interop._intercept.hooks import Export, InterceptHooks
from interop._util.patching import replace
from interop.adapters.torch import private, streams


def announce_captures() -> None:
    captures.announce(
        torch.cuda.CUDAGraph,
        "capture_begin",
        "capture_end",
        lambda _: torch.cuda.current_stream().cuda_stream,
    )


def plain(tensor: Any) -> Any:
    """Gives a tensor on the same bytes that wrap() takes. torch's own exports show no more."""
    with private.without_overrides.get()():
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return tensor
        if tensor.requires_grad:
            tensor = tensor.detach()
        if tensor.is_conj():
            tensor = tensor.conj()
        if tensor.is_neg():
            tensor = private.negated_view.get()(tensor)
        return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _intercept(undo: ExitStack) -> None:
    private.without_overrides.get()
    method = torch.Tensor.__dlpack__
    reporting = exports.reporting_capsules("torch", method, -1)
    replace(undo, torch.Tensor, "__dlpack__", exports.Replacement(method, reporting))
    bare = exports.reporting_capsules("torch", torch.utils.dlpack.to_dlpack, -1)
    for module in (torch, torch.utils.dlpack):
        replace(undo, module, "to_dlpack", bare)
    exports.intercept_interface(undo, "torch", torch.Tensor)


def _span(export: Export) -> Span:
    tensor = export.plain
    itemsize = tensor.element_size()
    strides = [step * itemsize for step in tensor.stride()]
    return span_of(tensor.data_ptr(), tensor.shape, strides, itemsize)


HOOKS = InterceptHooks(
    intercept_exports=_intercept,
    is_on_gpu=lambda export: export.plain.is_cuda and 0 not in export.plain.shape,
    span=_span,
    plain=plain,
    writer=lambda _tensor, device: streams.current_stream(device),
    announce_captures=announce_captures,
)
