"""The manual's examples of torch and JAX that need no GPU."""

import pytest
from support import examples

for library in ("torch", "jax"):
    pytest.importorskip(library)


@pytest.mark.parametrize("name", examples.ON_THE_CPU)
def test_example(name, tmp_path):
    examples.check(name, tmp_path)
