"""Follows a kernel's parameters through its PTX, to the loads and stores that use them.

Branches are ignored: a register holds whatever is ever put in it. A pointer that goes anywhere
that we cannot follow, or that orders threads, has an unknown effect.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from interop._check._engine import Effect
from interop._check.roles import OTHER, Kind, Role

_NAME = re.compile(r"(?<![\w.$%])[%$A-Za-z_][\w$]*")
_NOT_CODE = re.compile(r'//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\s[^\n]*|"[^"\n]*"', re.S | re.M)
_STATEMENT = re.compile(r"(?:[\s{}]|[\w$]+:(?!:))*(?:@!?[%\w]+\s+)?([a-z][\w.:]*)(.*)", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
# For each: the operands from which the result takes a pointer.
_CARRIES = {"mov": [1], "cvta": [1], "add": [1, 2], "sub": [1], "mad": [3], "selp": [1, 2]}
_LOOKS_ONLY = {"setp", "isspacep", "prefetch", "prefetchu"}
_ORDERING = {"volatile", "relaxed", "acquire", "release", "mmio"}


class _Instruction(NamedTuple):
    name: str
    modifiers: set[str]
    operands: list[list[str]]
    """The names in each."""


class _Access(NamedTuple):
    address: list[str]
    effect: Effect


def _instructions(body: str) -> Iterator[_Instruction]:
    for text in body.split(";"):
        if found := _STATEMENT.fullmatch(text):
            name, *modifiers = re.split(r"\.|::", found[1])
            operands = [_NAME.findall(each) for each in _OPERAND.findall(found[2])]
            yield _Instruction(name, set(modifiers), operands)


def _reached(starts: Iterable[str], edges: dict[str, list[str]]) -> set[str]:
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        new = set(edges.get(waiting.pop(), ())) - seen
        seen |= new
        waiting += new
    return seen


class _Flow:
    def __init__(self, body: str, parameters: list[str]) -> None:
        self._parameters = set(parameters)
        self._pointer_goes: dict[str, list[str]] = defaultdict(list)
        self._value_goes: dict[str, list[str]] = defaultdict(list)
        self._loaded: list[str] = []
        self._accesses: list[_Access] = []
        for instruction in _instructions(body):
            self._follow(*instruction)
        self._from_memory = _reached(self._loaded, self._value_goes)

    def _lose(self, operands: list[list[str]]) -> None:
        self._accesses += [_Access(names, Effect.unknown) for names in operands]

    def _follow(self, name: str, modifiers: set[str], operands: list[list[str]]) -> None:
        if not operands:
            return
        if name == "ld" and self._parameters.intersection(operands[1]):
            name = "mov"
        if name in ("ld", "ldu", "atom", "call"):
            self._loaded += operands[0]
        is_plain = not modifiers & _ORDERING
        if name in ("ld", "ldu") and is_plain:
            self._accesses.append(_Access(operands[1], Effect.reads))
        elif name == "st" and is_plain:
            self._accesses.append(_Access(operands[0], Effect.writes))
            self._lose(operands[1:])
        elif name == "cp" and modifiers & {"ca", "cg"}:
            self._accesses.append(_Access(operands[1], Effect.reads))
        elif name in ("ld", "st", "red", "cp", "call", "multimem", "wmma", "tensormap"):
            self._lose(operands)
        else:
            self._compute(name, operands)

    def _compute(self, name: str, operands: list[list[str]]) -> None:
        results = operands[0]
        for index, names in enumerate(operands[1:], 1):
            is_carried = index in _CARRIES.get(name, ()) and len(names) == len(results) == 1
            for each in names:
                self._value_goes[each] += results
                if is_carried:
                    self._pointer_goes[each] += results
            if not is_carried and name not in _LOOKS_ONLY:
                self._lose([names])

    def role_of(self, parameter: str) -> Role:
        holders = _reached([parameter], self._pointer_goes)
        accesses = [each for each in self._accesses if not holders.isdisjoint(each.address)]
        if not accesses:
            return Role(Kind.NUMBER)
        effects = {each.effect for each in accesses}
        effect = next((e for e in (Effect.writes, Effect.unknown) if e in effects), Effect.reads)
        addresses = [each.address for each in accesses if each.effect == effect]
        is_indirect = all(not self._from_memory.isdisjoint(names) for names in addresses)
        return Role(Kind.OPAQUE, effect, is_indirect)


def roles(ptx: str, symbol: str) -> list[Role]:
    """Works out what a kernel does with each parameter.

    PTX does not say which 64-bit parameters are pointers, so each has its effect if it is.
    """
    entry = re.search(
        rf"\.entry\s+{re.escape(symbol)}\s*\(([^)]*)\)[^{{]*\{{(.*?)(?=\.entry\s|\.func\s|\Z)",
        _NOT_CODE.sub("", ptx),
        re.S,
    )
    if not entry:
        raise ValueError(f"the PTX has no kernel {symbol}")
    declared = [each for each in entry[1].split(",") if each.strip()]
    names = [_NAME.findall(each)[-1] for each in declared]
    flow = _Flow(entry[2], names)
    found = []
    for name, text in zip(names, declared, strict=True):
        if re.search(r"\.f\d\d\s", text):
            found.append(OTHER)
        else:
            found.append(flow.role_of(name) if re.search(r"\.[usb]64\s", text) else Role())
    return found


def entries(ptx: str) -> list[str]:
    return re.findall(r"\.entry\s+([\w$]+)", ptx)
