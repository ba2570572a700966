"""Has torch and CuPy tell us of their graph captures, so that no cleanup can meet one."""

import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from interop import _native
from interop._runtime.imports import when_imported

_NOTICE = "_interop_capture_notice"


def _announce(cls: type, begin_name: str, end_name: str, handle_of: Callable[[Any], int]) -> None:
    """The notice stays on the object that captures, so it also ends if that is dropped."""
    begin, end = getattr(cls, begin_name), getattr(cls, end_name)

    @functools.wraps(begin)
    def announced_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        notice = _native.CaptureNotice()
        try:
            result = begin(self, *args, **kwargs)
            notice.begun(handle_of(self))
        except BaseException:
            notice.end()
            raise
        setattr(self, _NOTICE, notice)
        return result

    @functools.wraps(end)
    def announced_end(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(self, *args, **kwargs)
        finally:
            if notice := vars(self).pop(_NOTICE, None):
                notice.end()

    setattr(cls, begin_name, announced_begin)
    setattr(cls, end_name, announced_end)


def _torchs_stream(_graph: object) -> int:
    return sys.modules["torch"].cuda.current_stream().cuda_stream


def _meet_torch(graphs: ModuleType) -> None:
    if hasattr(graphs, "CUDAGraph"):
        _announce(graphs.CUDAGraph, "capture_begin", "capture_end", _torchs_stream)


def _meet_cupy(streams: ModuleType) -> None:
    for name in ("Stream", "ExternalStream"):
        if hasattr(streams, name):
            cls = getattr(streams, name)
            _announce(cls, "begin_capture", "end_capture", attrgetter("ptr"))
            if not hasattr(cls, "__cuda_stream__"):  # before CuPy 14
                cls.__cuda_stream__ = lambda self: (0, self.ptr)


def hear_of_captures() -> None:
    when_imported("torch.cuda.graphs", _meet_torch)
    when_imported("cupy.cuda.stream", _meet_cupy)
