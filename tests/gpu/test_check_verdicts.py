"""The checker's verdicts on other people's races, and on other people's correct code."""

import json

import pytest
from support import process
from support.checking import LATCHES, PROGRAMS, check
from support.marks import Marked

pytestmark = pytest.mark.children
REPORTED = Marked(PROGRAMS / "reported.py")
WORKLOADS = {
    "torchvision_models": 12,
    "timm_models": 8,
    "transformers_models": 11,
    "torch_compiled": 2,
    "torch_distributed": 3,
    "torch_libraries": 8,
    "cupy_libraries": 6,
    "flax_models": 3,
}


def test_nine_in_ten_reported_races_are_certain_at_their_lines():
    result = check(REPORTED.path, "racy")
    missed = REPORTED.missed(result.certain)
    print(result.stderr, "missed:", missed)
    assert not result.status and len(missed) <= len(REPORTED.programs) // 10


@pytest.mark.control
def test_control_each_reported_race_corrupts_under_a_latch():
    result = process.python(REPORTED.path, "racy", "held", **LATCHES)
    assert not result.returncode, result.stderr
    assert [name for name, right in json.loads(result.stdout).items() if right] == []


def test_each_twin_is_right_and_has_no_certain_race():
    result = check(REPORTED.path, "fixed", "held", **LATCHES)
    assert not result.returncode, result.stderr
    assert json.loads(result.stdout) == dict.fromkeys(REPORTED.programs, True)


@pytest.mark.parametrize("group", WORKLOADS)
def test_a_stock_workload_has_no_certain_race(group):
    result = check(PROGRAMS / "stock.py", group, TORCHINDUCTOR_COMPILE_THREADS="1")
    print(result.stdout, result.stderr)
    assert not result.returncode and result.launches
    assert sum(line.startswith("ran ") for line in result.stdout.splitlines()) == WORKLOADS[group]
