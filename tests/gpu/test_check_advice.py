"""Each racy program, changed as its findings say, is right and checks clean."""

import json

import pytest
from support.checking import LATCHES, PROGRAMS, check
from support.mending import Mender

pytestmark = pytest.mark.children


@pytest.mark.parametrize("name", ["races", "hidden_races", "indirect_races", "reported"])
def test_the_advice_works(name, tmp_path):
    path = PROGRAMS / f"{name}.py"
    racy = check(path, "racy", "held", "streams", **LATCHES)
    assert not racy.status and racy.findings, racy.stderr
    mender = Mender(path.read_text(), json.loads(racy.stdout)[1])
    for finding in racy.findings:
        print(mender.program_of(finding), finding["fix"])
        mender.apply(finding)
    (tmp_path / "mended.py").write_text(mender.source())

    mended = check(tmp_path / "mended.py", "racy", "held", **LATCHES)
    assert not mended.status and not mended.findings, mended.stderr
    assert [
        program for program, is_right in json.loads(mended.stdout).items() if not is_right
    ] == []
