"""A DataLoader's ring feeds each library, while the GPU lags behind the workers."""

import numpy
import pytest
from support import loading
from support.cuda import Latch
from support.libraries import torch

import interop

pytestmark = pytest.mark.filterwarnings(
    "ignore:This process .* is multi-threaded", "ignore:.*os.fork"
)


@pytest.mark.parametrize("size", [64, 1 << 20], ids=["small", "large"])
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("library", ["torch", "cupy", "jax"])
def test_each_batch_arrives_whole(library, pin_memory, size):
    dataset = loading.Numbered(60, size, seed=2)
    loader = torch.utils.data.DataLoader(dataset, None, num_workers=2, pin_memory=pin_memory)
    batches = []
    for batch in interop.prefetch(loader, library):
        if len(batches) % 20 == 15:
            Latch(1, patience=0.1)
        batches.append(batch)
    for index, batch in enumerate(batches):
        assert numpy.array_equal(interop.convert(batch, "numpy"), dataset[index])
    assert len(batches) == 60
