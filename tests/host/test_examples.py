"""The manual's examples of torch and JAX that need no GPU."""

import pytest
from support import examples

pytestmark = pytest.mark.children

for library in ("torch", "jax"):
    pytest.importorskip(library)


@pytest.mark.parametrize("name", examples.ON_THE_CPU)
def test_example(name, tmp_path):
    examples.require_success(name, tmp_path)
