"""Tells the checker what the kernels that CuPy compiles do with their parameters."""

import functools
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from interop._check import _engine, ptx
from interop._check._engine import Effect
from interop._check.notes import reading_kernel
from interop._check.roles import OTHER, Kind, Role
from interop._util.patching import replace
from interop.adapters.cupy import private

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.S)
_KERNEL = re.compile(r"__global__\s+void\s+(\w+)\s*\(([^()]*)\)")
_PARAMETER = re.compile(r"(?:<(?:<[^<>]*>|[^<>])*>|[^,<])+")
_ARRAY = re.compile(r"\s*(const\s+)?CArray<(.+?), (\d+), \d, \d[^>]*>\s*(\w+)\s*")
# The last two are lengths, in the reductions that CuPy builds on CUB.
_NO_OFFSET = re.compile(
    r"\s*(const\s+)?(CIndexer<|((float|double)\s+\w+|int\s+_(segment|array)_size)\s*$)"
)
# Compiling these again would take seconds.
_IS_HEAVY = re.compile(r'#\s*include\s*[<"](cupy|cub|thrust|cuda)/')
_ITEMSIZES = {
    1: "bool|char|signed char|unsigned char",
    2: "short|unsigned short|float16|bfloat16",
    4: "int|unsigned int|float",
    8: "long long|unsigned long long|double|(thrust::)?complex<float>",
    16: "(thrust::)?complex<double>",
}
_AXES_AT = 16  # a CArray starts with its pointer and its size


def _array_role(array: re.Match[str], signature: str) -> Role:
    """Works out what a kernel does with an array.

    In CuPy's own kernels, inputs are const, and `_raw_` marks an array that it walks.
    """
    is_const, element, ndim, name = array.groups()
    is_generated = "CIndexer<" in signature
    itemsize = next((n for n, types in _ITEMSIZES.items() if re.fullmatch(types, element)), 0)
    is_walked = name.startswith("_raw_") and "_raw__where" not in signature
    return Role(
        Kind.POINTER,
        Effect.reads if is_const else Effect.writes if is_generated else Effect.unknown,
        is_indirect=not is_walked,
        ndim=int(ndim),
        axes_at=_AXES_AT,
        itemsize=itemsize or 1,
        is_whole=is_walked,
    )


def _role(parameter: str, signature: str) -> Role:
    if array := _ARRAY.fullmatch(parameter):
        return _array_role(array, signature)
    if parameter.count("*") == 1:
        is_const = re.search(r"\bconst\b.*\*", parameter, re.S) and "volatile" not in parameter
        return Role(Kind.POINTER, Effect.reads if is_const else Effect.unknown)
    return OTHER if _NO_OFFSET.match(parameter) else Role()


def declared_roles(source: str) -> Iterator[tuple[str, list[Role]]]:
    for name, signature in _KERNEL.findall(_COMMENT.sub("", source)):
        yield name, [_role(each, signature) for each in _PARAMETER.findall(signature)]


def _ptx_of(source: str, options: Sequence[str], instances: Sequence[str]) -> str:
    """Compiles a source to PTX, since CuPy keeps only the machine code.

    Empty if it does not compile.
    """
    nvrtc = private.nvrtc.get()
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        for name in instances:
            nvrtc.addNameExpression(program, name)
        nvrtc.compileProgram(program, options)
        return str(nvrtc.getPTX(program), "utf-8", "replace")
    except nvrtc.NVRTCError:
        return ""
    finally:
        nvrtc.destroyProgram(program)


def roles_in(
    source: str, options: Sequence[str], instances: Sequence[str]
) -> dict[str, list[Role]]:
    """Works out the roles of each kernel's parameters, by symbol.

    A signature is all that we have of a kernel that does not compile on its own.
    """
    found = dict(declared_roles(source))
    if _IS_HEAVY.search(source):
        return found
    # NVRTC leaves its thread in the C locale, which would change how the program opens text files.
    with ThreadPoolExecutor(1) as elsewhere:
        text = elsewhere.submit(_ptx_of, source, options, instances).result()
    return found | {symbol: ptx.roles(text, symbol) for symbol in ptx.entries(text)}


def watch(undo: ExitStack) -> None:
    compiler, original = private.compile_module.get()
    private.nvrtc.get()

    @functools.wraps(original)
    def compile_and_describe(
        source: str, options: Sequence[str] = (), *args: Any, **kwargs: Any
    ) -> Any:
        module = original(source, options, *args, **kwargs)
        if kwargs.get("to_ltoir"):
            return module
        with reading_kernel("a kernel of CuPy's"):
            instances = kwargs.get("name_expressions") or ()
            for symbol, roles in roles_in(source, options, instances).items():
                _engine.describe_kernel(module.ptr, symbol, roles)
        return module

    replace(undo, compiler, original.__name__, compile_and_describe)
