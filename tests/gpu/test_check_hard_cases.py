"""Races that are hard to see, and correct programs that are hard to tell from races."""

import json

import pytest
from support import process
from support.checking import LATCHES, PROGRAMS, check
from support.marks import Marked

pytestmark = pytest.mark.children
HIDDEN, LOOKALIKES = Marked(PROGRAMS / "hidden_races.py"), PROGRAMS / "lookalikes.py"


def test_each_hidden_race_is_certain_at_its_lines():
    result = check(HIDDEN.path, "racy", **LATCHES)
    assert not result.status and HIDDEN.missed(result.certain) == [], result.stderr


@pytest.mark.control
def test_control_the_races_on_managed_memory_corrupt_under_a_latch():
    result = process.python(HIDDEN.path, "racy", "held", **LATCHES)
    assert not result.returncode, result.stderr
    rights = [right for name, right in json.loads(result.stdout).items() if "managed" in name]
    assert rights == [False, False]


def test_each_twin_is_right_and_silent():
    result = check(HIDDEN.path, "fixed", "held", **LATCHES)
    assert not result.returncode and not result.findings, result.stderr
    assert json.loads(result.stdout) == dict.fromkeys(HIDDEN.programs, True)


def test_a_kernel_for_each_chunk_is_no_certain_race():
    result = check(LOOKALIKES, "a_kernel_for_each_chunk", **LATCHES)
    assert not result.returncode and result.launches >= 8, result.stderr


@pytest.mark.parametrize("name", ["readers_on_many_streams", "the_drivers_other_waits"])
def test_a_lookalike_passes_a_strict_check(name):
    result = check("--strict", LOOKALIKES, name, **LATCHES)
    assert not result.returncode and result.launches and not result.findings, result.stderr


def test_cupys_libraries_on_managed_memory_have_no_certain_race():
    program = f"""
import cupy, runpy
cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
runpy.run_path("{PROGRAMS / "stock.py"}", run_name="__main__")"""
    result = check("--", "-c", program, "cupy_libraries")
    assert not result.returncode and result.stdout.count("ran ") == 6, result.stderr
