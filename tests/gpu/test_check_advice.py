"""Each racy program, changed as its findings say, is right and checks clean."""

import json

import pytest
from support.checking import LATCHES, PROGRAMS, check
from support.mending import Mender

pytestmark = pytest.mark.children
ROUNDS = 3  # to end one race may show the next


@pytest.mark.parametrize("name", ["races", "hidden_races", "indirect_races", "reported"])
def test_the_advice_works(name, tmp_path):
    path = tmp_path / "mended.py"
    path.write_text((PROGRAMS / f"{name}.py").read_text())
    for turn in range(ROUNDS):
        result = check(path, "racy", "held", "streams", **LATCHES)
        assert not result.status, result.stderr
        is_right, streams = json.loads(result.stdout)
        if not result.findings:
            break
        mender = Mender(path.read_text(), streams)
        for finding in result.findings:
            print(turn, mender.program_of(finding), finding["fix"])
            mender.apply(finding)
        path.write_text(mender.source())
    assert turn and not result.findings, result.stderr
    assert [program for program, right in is_right.items() if not right] == []
