"""Models of transformers, timm, Flax and diffrax train through bridge() as they do without it."""

import pytest
from support import process, sim

pytestmark = pytest.mark.children

IN_TORCH = "wav2vec2", "bert", "gpt2", "llama", "t5", "resnet18", "efficientnet", "vit"
IN_JAX = "nnx-mlp", "nnx-attention", "nnx-lstm", "diffrax"


@pytest.mark.parametrize("model", [*IN_TORCH, *IN_JAX])
def test_three_steps_agree(model):
    result = process.python(sim.ROOT / "tests/programs/stock_models.py", model)
    print(result.stdout)
    assert result.stdout.count(": agrees") == (2 if model in IN_TORCH else 4), result.stderr[-3000:]
