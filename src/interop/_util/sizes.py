"""Sizes as people type them."""

import operator
import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def parse_size(size: int | str, what: str) -> int:
    """Reads a size as a number of bytes.

    GB and G count in thousands and GiB in 1024s, in upper or lower case.
    """
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(f"{what}: {size!r} is not a size. Write it like 20GiB, 1.5 GB or 4096")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        whole, _, fraction = number.partition(".")
        size = int(whole + fraction) * (1024 if binary else 1000) ** power // 10 ** len(fraction)
    elif isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"{what}: expected bytes or a string like '20GiB', not {size!r}")
    if not 0 <= size < 2**63:
        raise ValueError(f"{what} must be between 0 and 2**63 bytes, but is {size}")
    return operator.index(size)
