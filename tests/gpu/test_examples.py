"""The Python examples in the README and the manual."""

import re

import pytest
from support import process, sim

for library in ("cupy", "numba_cuda", "torch"):
    pytest.importorskip(library)

EXAMPLES = {
    f"{page.name}-{number}": code
    for page in sorted([sim.ROOT / "README.md", *sim.ROOT.glob("docs/*.md")])
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example):
    code = EXAMPLES[example]
    given = "import cupy; cupy_array = cupy.ones(4)\n" if "cupy_array" in code else ""
    assert process.run(f"import interop\n{given}{code}") == ""
