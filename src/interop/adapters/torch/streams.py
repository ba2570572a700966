"""torch's streams."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from interop import _native
from interop._native import Stream
from interop.adapters.torch import private

_STREAMS_PER_PRIORITY = 32
_pools: dict[int, frozenset[int]] = {}


def current_stream(device: int) -> int:
    return private.current_raw_stream(device) if torch.cuda.is_initialized() else 0


def _is_pooled(source: object, handle: int, device: int) -> bool:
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


def convert_stream(stream: Stream) -> Any:
    if stream.handle == 1:
        return torch.cuda.default_stream(stream.device_id)
    # torch's allocator and its current stream remember the bare handle.
    stream._keep_handle_valid()
    external = torch.cuda.ExternalStream(stream.handle, stream.device_id)
    external._interop_stream = stream
    return external


def _is_current(stream: Stream) -> bool:
    """Whether it is torch's current stream, or this torch cannot use a GPU."""
    return (current_stream(stream.device_id) or 1) == stream.handle or not torch.version.cuda


@functools.lru_cache(256)
def torch_stream(handle: int, device: int) -> Any:
    if handle == 1:
        return torch.cuda.default_stream(device)
    torch.cuda.init()
    return torch.cuda.ExternalStream(handle, device)


def _call_on(body: Callable[..., Any], stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
    wanted = torch_stream(stream.handle, stream.device_id)
    before = torch.cuda.current_stream(stream.device_id)
    torch.cuda.set_stream(wanted)
    try:
        return body(stream, *args, **kwargs)
    finally:
        torch.cuda.set_stream(before)


def on_stream(body: Callable[..., Any], stream: Stream) -> Callable[..., Any]:
    return body if _is_current(stream) else functools.partial(_call_on, body)


def keeper(source: object, handle: int, device: int) -> object:
    return torch if _is_pooled(source, handle, device) else None


def is_capturing(device: int) -> bool:
    """Whether torch is capturing unseen. It never is, once the core has been shown its streams."""
    pooled_streams(device)
    return False
