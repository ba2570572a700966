"""What the native module asks about torch's allocator, in order to hand a wait back to it."""

from collections.abc import Callable
from typing import Any

import torch

from interop.adapters import torch_allocator


def torch_allocator_facts() -> tuple[str, Callable[[int], bool] | None, Callable[[], int] | None]:
    """Whose allocator torch has, whether it owns a storage, and how many dispatch modes are on."""
    owns_storage = getattr(torch._C, "_has_Standard_Deleter", None)
    dispatch_modes = getattr(torch._C, "_len_torch_dispatch_stack", None)
    if torch_allocator.is_ours():
        return "ours", None, None
    # Without those two we hold the memory ourselves, which is as safe.
    if owns_storage and dispatch_modes and torch.cuda.get_allocator_backend() == "native":
        return "caching", owns_storage, dispatch_modes
    return "other", None, None


def torch_current_gpu() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


class _Capture:
    """The allocator's segments during one capture, in which none is freed."""

    latest: "_Capture | None" = None

    def __init__(self, number: int, device: Any) -> None:
        self.number = number
        self._segments: list[dict[str, Any]] = []
        # torch does not say which pool a capture uses, but allocates from it.
        probe = self.segment_at(torch.empty(1, dtype=torch.uint8, device=device).data_ptr())
        self.pool = probe.get("segment_pool_id")

    def segment_at(self, address: int) -> dict[str, Any]:
        for _attempt in range(2):
            for segment in self._segments:
                if 0 <= address - segment["address"] < segment["total_size"]:
                    return segment
            self._segments = torch.cuda.memory_snapshot()
        return {}


def torch_graph_keeps(storage: Any, handle: int, capture_id: int) -> bool:
    """Whether the storage is in the private pool of the graph that this thread is capturing."""
    if torch.cuda.current_stream(storage.device).cuda_stream != handle:
        return False
    if (capture := _Capture.latest) is None or capture.number != capture_id:
        capture = _Capture.latest = _Capture(capture_id, storage.device)
    segment = capture.segment_at(storage.data_ptr())
    in_private_pool = segment.get("segment_pool_id") == capture.pool != (0, 0)
    return in_private_pool and segment.get("stream") == handle
