"""Races that are hard to see, and correct programs that are hard to tell from races."""

import json

import pytest
from support import cuda, process
from support.checking import LATCHES, PROGRAMS, check
from support.marks import Marked

pytestmark = pytest.mark.children
HIDDEN, LOOKALIKES = Marked(PROGRAMS / "hidden_races.py"), PROGRAMS / "lookalikes.py"
INDIRECT = Marked(PROGRAMS / "indirect_races.py")


def test_each_hidden_race_is_certain_at_its_lines():
    result = check(HIDDEN.path, "racy", **LATCHES)
    assert not result.status and HIDDEN.missed(result.certain) == [], result.stderr


@pytest.mark.control
def test_control_the_races_on_managed_memory_corrupt_under_a_latch():
    result = process.python(HIDDEN.path, "racy", "held", **LATCHES)
    assert not result.returncode, result.stderr
    rights = [right for name, right in json.loads(result.stdout).items() if "managed" in name]
    assert rights == [False, False]


@pytest.mark.parametrize("marked", [HIDDEN, INDIRECT], ids=["hidden", "indirect"])
def test_each_twin_is_right_and_silent(marked):
    result = check(marked.path, "fixed", "held", **LATCHES)
    assert not result.returncode and not result.findings, result.stderr
    assert json.loads(result.stdout) == dict.fromkeys(marked.programs, True)


def test_each_indirect_race_is_certain_and_blamed_on_the_programs_own_lines():
    result = check(INDIRECT.path, "racy", "held", **LATCHES)
    print(result.stdout, result.stderr)
    assert not result.status and INDIRECT.missed(result.certain) == []
    for name, (_, marks) in INDIRECT.programs.items():
        found = INDIRECT.findings_in(name, result.certain)
        lines = [[each[use]["site"]["line"] for use in ("earlier", "later")] for each in found]
        assert [marks["first"], marks["then"]] in lines, name
    # A latch cannot make two FFTs overlap, and JAX's block may hold the right values already.
    right = {name for name, is_right in json.loads(result.stdout).items() if is_right}
    assert right <= {"two_ffts_share_a_plan", "torch_reads_a_jax_capsule_on_another_stream"}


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


@pytest.mark.parametrize(
    ("name", "ends", "waits"),
    [
        ("cuMemsetD8", "managed one", True),
        ("cuMemsetD8", "device one", False),
        ("cuMemsetD8Async", "managed one", False),
        ("cuMemcpy", "managed device", True),
        ("cuMemcpy", "device managed", True),
        ("cuMemcpyAsync", "managed device", False),
        ("cuMemcpyDtoHAsync", "managed device", True),
        ("cuMemcpyHtoDAsync", "device managed", True),
    ],
)
def test_the_driver_waits_over_managed_memory_where_the_checker_takes_it_to(name, ends, waits):
    cuda.prepare()
    managed = int(cuda.call("cuMemAllocManaged", cuda.SIZE, 1))
    device = int(cuda.call("cuMemAlloc", cuda.SIZE))
    known = {"managed": managed, "device": device, "one": 1}
    arguments = [*map(known.get, ends.split()), cuda.SIZE] + [1] * name.endswith("Async")
    cuda.call(name, *arguments), cuda.sync()
    latch = cuda.Latch(1, patience=0.2 if waits else cuda.PATIENCE)
    cuda.call(name, *arguments)
    has_finished = cuda.is_idle(1)
    latch.open(), cuda.sync()
    cuda.call("cuMemFree", managed), cuda.call("cuMemFree", device)
    assert has_finished == waits
