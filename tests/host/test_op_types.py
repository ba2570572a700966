"""What mypy sees of an op."""

import re

import pytest
from support import process, sim

pytestmark = pytest.mark.children

PROGRAM = """
from typing import Any, assert_type
import numpy, interop
from interop import Buffer, Stream

Array = numpy.ndarray[Any, Any]

@interop.op(out=lambda x, *_: (x.shape, x.dtype), order="K")
def shrink(
    s: Stream | None, out: Buffer, x: Buffer, w: Buffer | None = None, *, by: float = 1
) -> None: ...

@interop.op(out=lambda x: [(x.shape, x.dtype)] * 2)
def split(s: Stream | None, low: Buffer, high: Buffer, x: Buffer, *, at: int) -> None: ...

@interop.op(out=None)
def show(s: Stream | None, x: Buffer) -> None: ...

@shrink.gradient(needs="out")
def rule(upstream: Array, out: Array) -> Array:
    return upstream

def use(x: Array, buffer: Buffer) -> None:
    assert_type(shrink(x), Array)
    assert_type(shrink(buffer, x, by=2), Buffer)
    assert_type(shrink([x, x], None), Array)
    assert_type(show(x), None)
    assert_type(rule(x, x), Array)
    assert_type(split(x, at=1), tuple[Any, ...])
    interop.op(out=None, batch=True)  # wrong
"""


def test_results(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    options = "--cache-dir", tmp_path, "--follow-imports=silent"
    result = process.python("-m", "mypy", *options, tmp_path / "program.py", cwd=sim.ROOT)
    found = {int(line) for line in re.findall(r"program.py:(\d+): error", result.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, result.stdout
