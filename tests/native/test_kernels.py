"""The PTX that ships is what the kernels' source compiles to, and old GPUs can load it."""

import pytest
from support import ptx

pytestmark = pytest.mark.sim  # a GPU machine has its own, newer NVRTC


def test_the_stored_ptx_agrees_with_its_source():
    agrees = ptx.STORED.read_text() == ptx.compile_kernels()[0]
    assert agrees, "run python tests/support/ptx.py"


def test_it_asks_for_no_more_than_the_oldest_driver_and_gpu():
    assert ".version 8.2\n.target sm_50\n" in ptx.STORED.read_text()


@pytest.mark.parametrize("architecture", ["sm_50", "sm_90"])
def test_it_assembles_with_no_spills(architecture):
    log = ptx.compile_kernels(architecture, "--ptxas-options=-v")[1]
    assert log.count("Compiling entry") == log.count(" 0 bytes spill stores") > 0
