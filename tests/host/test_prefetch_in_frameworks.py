"""prefetch() under Lightning, accelerate and transformers' Trainer, on the CPU."""

import importlib.util

import pytest
from support import process, sim

pytestmark = pytest.mark.children

PROGRAM = sim.ROOT / "tests/programs/frameworks.py"
NEEDS = {
    "plain": "torch",
    "lightning": "lightning",
    "accelerate": "accelerate",
    "trainer": "transformers",
}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("framework", NEEDS)
def test_the_same_batches_weights_and_metrics(framework, ranks, tmp_path):
    if not importlib.util.find_spec(NEEDS[framework]):
        pytest.skip(f"it needs {NEEDS[framework]}")
    launcher = (
        [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        if ranks > 1
        else []
    )
    result = process.python(
        *launcher, PROGRAM, framework, tmp_path, gpu=False, GLOO_SOCKET_IFNAME="lo"
    )
    assert result.stdout.count("the same") == ranks, result.stderr[-4000:]
