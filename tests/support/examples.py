"""The Python examples in the README and the manual."""

import re

from support import process, sim

ALL = {
    f"{page.stem}-{number}": code
    for page in sorted([sim.ROOT / "README.md", *sim.ROOT.glob("docs/*.md")])
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}
_GPU_LIBRARY = re.compile(r"^(import|from) .*\b(cupy|torch|numba|jax|rmm)\b", re.M)
WITH_LIBRARIES = [name for name, code in ALL.items() if _GPU_LIBRARY.search(code)]
WITHOUT_LIBRARIES = [name for name in ALL if name not in WITH_LIBRARIES]
_ON_A_GPU = re.compile(r"cupy|numba|rmm|cuda|Resource|install|pin_memory")
ON_THE_CPU = [name for name in WITH_LIBRARIES if not _ON_A_GPU.search(ALL[name])]


def require_success(name, folder):
    (folder / "example.py").write_text(ALL[name])
    result = process.python(folder / "example.py")
    assert result.returncode == 0 and "CleanupWarning" not in result.stderr, result.stderr
