"""The name of an op's torch.library operator, which exported models keep.

It is the op's own part, two underscores, and a signature from which the operator can be made again:
`shapes_shrink_0b1c2d3e__i1o1w0_2byF` has one input and one output, writes to no input, and takes
`by` as a float.
"""

import re
import zlib
from typing import NamedTuple

from interop._ops.definition import Definition

_CODES = {"bool": "B", "SymInt": "I", "float": "F", "str": "S", "ScalarType": "D", "int?": "N"}
_TYPES = {code: kind for kind, code in _CODES.items()}
_NAME = re.compile(r"(\w+?_[0-9a-f]{8})(?:_(\d+))?__i(\d+)o(\d+)w(\d+)(\w*)")


class Keyword(NamedTuple):
    name: str
    type: str
    """As a schema writes it."""
    is_tuple: bool


class Signature(NamedTuple):
    inputs: int
    outputs: int
    written: tuple[int, ...]
    keywords: tuple[Keyword, ...]


def _as_identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def stem(op: Definition) -> str:
    """The checksum keeps apart names that differ only in their punctuation."""
    words = re.sub("_+", "_", _as_identifier(op.full_name)).strip("_")
    start = "" if words[:1].isalpha() else "op_"
    return f"{start}{words}_{zlib.crc32(op.full_name.encode()):08x}"


def old_stem(op: Definition) -> str:
    """Gives the name with no module, which stored models may have, perhaps with a number after."""
    return _as_identifier(f"op_{op.name}")


def name_of(op: Definition, signature: Signature) -> str:
    inputs, outputs, written, keywords = signature
    name = f"{stem(op)}_{op.number}" if op.number > 1 else stem(op)
    name += f"__i{inputs}o{outputs}w{sum(1 << place for place in written)}"
    for key, kind, is_tuple in keywords:
        sequence = "t" if is_tuple else "l" if kind.endswith("[]") else ""
        name += f"_{len(key)}{key}{_CODES[kind.removesuffix('[]')]}{sequence}"
    return name


def parse(name: str) -> tuple[str, int, Signature] | None:
    """The stem, the op's number and the signature. None for a name of the old form."""
    if not (whole := _NAME.fullmatch(name)):
        return None
    inputs, outputs, mask = map(int, whole.group(3, 4, 5))
    keywords, rest = [], whole[6]
    while start := re.match(r"_(\d+)", rest):
        end = start.end() + int(start[1])
        code, _, following = rest[end:].partition("_")
        kind = _TYPES[code[0]] + ("[]" if len(code) > 1 else "")
        keywords.append(Keyword(rest[start.end() : end], kind, code[1:] == "t"))
        rest = f"_{following}"
    written = tuple(place for place in range(inputs) if mask >> place & 1)
    return whole[1], int(whole[2] or 1), Signature(inputs, outputs, written, tuple(keywords))
