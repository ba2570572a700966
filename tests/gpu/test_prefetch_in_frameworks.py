"""prefetch() under Lightning, accelerate and transformers' Trainer, on one GPU."""

import pytest
from support import process, sim

pytestmark = pytest.mark.children

PROGRAM = sim.ROOT / "tests/programs/frameworks.py"


@pytest.mark.parametrize("framework", ["plain", "lightning", "accelerate", "trainer"])
def test_the_same_batches_weights_and_metrics(framework, tmp_path):
    result = process.python(PROGRAM, framework, tmp_path)
    assert "the same" in result.stdout, result.stderr[-4000:]
