"""The Python examples in the README, the manual and the docstrings, each as a program."""

import doctest
import re

import interop
from support import process, sim

PUBLIC = re.findall(r"^::: (.*)$", (sim.ROOT / "docs/api.md").read_text(), re.M)
_DOCTEST = """import doctest, numpy, interop
text = \'\'\'
{}\'\'\'
names = dict(numpy=numpy, interop=interop, __name__="__main__")
test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
failed, tried = doctest.DocTestRunner().run(test)
assert tried and not failed
"""


def docstring(dotted):
    """Reads the docstring of a name in the API, with no import of an adapter's library."""
    if dotted.count(".") == 1:
        return getattr(interop, dotted.removeprefix("interop.")).__doc__
    module, _, name = dotted.rpartition(".")
    path = sim.ROOT / "src" / module.replace(".", "/")
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    return re.search(rf'(?:def|class) {name}\b.*?"""(.*?)"""', source, re.S)[1]


def _docstrings():
    """Yields a name and a text. A class's methods are joined, unless they import a library."""
    for dotted in PUBLIC:
        texts = [docstring(dotted)]
        if isinstance(cls := getattr(interop, dotted.removeprefix("interop."), None), type):
            inherited = vars(cls.__base__) if cls is interop.MemoryResource else {}
            for name in sorted({*vars(cls), *inherited}):
                text = "" if name.startswith("_") else getattr(cls, name).__doc__ or ""
                if _GPU_LIBRARY.search(_examples_in(text)):
                    yield f"{dotted}.{name}", text
                else:
                    texts.append(text)
        yield dotted, "\n\n".join(texts)


def _examples_in(text):
    return "".join(
        ">>> " + each.source.rstrip().replace("\n", "\n... ") + "\n" + each.want
        for each in doctest.DocTestParser().get_examples(text)
    )


_GPU_LIBRARY = re.compile(r"^(>>> )?(import|from) .*\b(cupy|torch|numba|jax|rmm)\b", re.M)
ALL = {
    f"{page.stem}-{number}": code
    for page in sorted([sim.ROOT / "README.md", *sim.ROOT.glob("docs/*.md")])
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
} | {name: _DOCTEST.format(_examples_in(text)) for name, text in _docstrings() if ">>>" in text}
WITH_LIBRARIES = [name for name, code in ALL.items() if _GPU_LIBRARY.search(code)]
WITHOUT_LIBRARIES = [name for name in ALL if name not in WITH_LIBRARIES]
_ON_A_GPU = re.compile(r"cupy|numba|rmm|cuda|Resource|install|pin_memory")
ON_THE_CPU = [name for name in WITH_LIBRARIES if not _ON_A_GPU.search(ALL[name])]


def require_success(name, folder):
    (folder / "example.py").write_text(ALL[name])
    result = process.python(folder / "example.py")
    output = result.stdout + result.stderr
    assert result.returncode == 0 and "CleanupWarning" not in result.stderr, output
