"""What a kernel does with each of its parameters. An adapter tells the engine before its launch."""

import enum
from typing import NamedTuple

from interop._check._engine import Effect


class Kind(enum.IntEnum):
    OPAQUE = 0
    """Any of its words may be a pointer. If it is a single number, that may be an offset."""
    OTHER = 1
    """Neither a pointer nor an offset."""
    POINTER = 2
    """Its first word is one."""
    NUMBER = 3
    """It may be an offset, and nothing is touched through it."""


class Role(NamedTuple):
    kind: Kind = Kind.OPAQUE
    effect: Effect = Effect.unknown
    is_indirect: bool = False
    """Which bytes it touches depends on what the kernel reads from memory."""
    ndim: int = -1
    """Of the array that it points to, or -1 for a bare pointer."""
    axes_at: int = 0
    """How many bytes after the pointer the array's lengths lie. Its strides follow them."""
    itemsize: int = 1
    is_whole: bool = False
    """Every element of the array is touched."""


OTHER = Role(Kind.OTHER)
