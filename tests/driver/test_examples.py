"""The manual's examples that need no GPU library."""

import pytest
from support import examples


@pytest.mark.parametrize("name", examples.WITHOUT_LIBRARIES)
def test_example(name, tmp_path):
    examples.check(name, tmp_path)
