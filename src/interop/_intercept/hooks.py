"""What it takes to follow a library's own hand-overs and captures."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

from interop._arrays.geometry import Span
from interop._registry.features import Feature


class Export(NamedTuple):
    """One hand-over that a library makes by itself."""

    producer: str
    array: Any
    plain: Any
    """`array`, or another on its memory that wrap() takes."""
    protocol: str
    options: Mapping[str, Any]
    """The keywords of __dlpack__, with `stream` always among them."""
    result: Any
    """The producer's capsule or dictionary."""
    consumer: str | None
    """Known only where the library asks from Python code of its own."""


class InterceptHooks(NamedTuple):
    intercept_exports: Callable[[ExitStack], None]
    """Patches its exports, so that they go through exports.py until the stack closes."""
    is_on_gpu: Callable[[Export], bool]
    """False for an empty array too."""
    span: Callable[[Export], Span]
    plain: Callable[[Any], Any] | None = None
    """Gives an array on the same memory that wrap() takes."""
    writer: Callable[[Any, int], Any] | None = None
    """For (an array, its GPU): the stream that has its latest work, if that can change."""
    hides_stream: bool = False
    """Whether its arrays can be ordered only through their capsules."""
    announce_captures: Callable[[], None] | None = None
    """Patches the calls that begin and end its graph captures."""


INTERCEPT: Feature[InterceptHooks | None] = Feature("intercept", None)
