"""The manual's examples that need a GPU library, and the notebooks."""

import pytest
from support import examples, notebooks

pytestmark = pytest.mark.children

for library in ("cupy", "numba_cuda", "torch", "rmm"):
    pytest.importorskip(library)


@pytest.mark.parametrize("name", examples.WITH_LIBRARIES)
def test_example(name, tmp_path):
    examples.require_success(name, tmp_path)


@pytest.mark.parametrize("name", notebooks.NAMES)
def test_notebook(name):
    assert notebooks.SKIPPED not in notebooks.printed(notebooks.execute(name))
