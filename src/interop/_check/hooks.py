"""What the checker needs of a library, beyond the driver's calls and its hand-overs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from interop._registry.features import Feature


class CheckHooks(NamedTuple):
    watch: Callable[[ExitStack], None] | None = None
    """Until the stack closes, tells the checker of its blocks and what its operations touch."""
    unseen: str | None = None
    """What the checker cannot see of it."""
    leases_blocks: bool = False
    """Whether its pool is hidden, so that an array's end must count as the free of its block."""
    is_being_written: Callable[[Any], bool] | None = None
    """For arrays that are written once: whether the work that makes this one is not over."""
    kineto: str | None = None
    """The shared library that has its copy of that profiler, which keeps CUPTI from us."""


CHECK = Feature("check", CheckHooks())
