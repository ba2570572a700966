"""The manual's examples that need no GPU library."""

import pytest
from support import examples

pytestmark = pytest.mark.children


@pytest.mark.parametrize("name", examples.WITHOUT_LIBRARIES)
def test_example(name, tmp_path):
    examples.require_success(name, tmp_path)
