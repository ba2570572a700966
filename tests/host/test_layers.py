"""Imports point one way, as docs/architecture.md lays out."""

import ast
import graphlib
import re

import pytest
from support import sim

import interop
from interop import _callbacks

PACKAGE = sim.ROOT / "interop"
# From the bottom. A module belongs to the longest name that it starts with.
LAYERS = [
    ["_native"],
    ["_runtime"],
    ["_arrays"],
    ["resources"],
    ["pickling", "sharing"],
    ["_registry"],
    ["_protect", "_calling"],
    ["_check"],
    ["adapters"],
    ["_convert", "_ops", "_pools"],
    ["adapters.dask", "adapters.bridges", "_bridge"],
    ["__init__", "__main__", "_cli"],
]
CORE = ["base", "cuda", "block", "release", "resources", "copy"]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}
LIBRARIES = re.compile(r"(cupyx?|triton|torch|numba|jax|jaxlib|rmm|dask|distributed|cuda\.core)\b")
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def height(module):
    homes = [name for name in HEIGHTS if f"{module}.".startswith(f"{name}.")]
    return HEIGHTS[max(homes, key=len)] if homes else None


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports hide the layer"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offences(module, source):
    may_use_libraries = module.startswith("adapters.") or module == "_cli.stories"
    for name in imports(source):
        package, _, inner = name.partition(".")
        if package == "interop":
            theirs = HEIGHTS["__init__"] if height(inner) is None else height(inner)
            if theirs > height(module):
                yield name
        elif LIBRARIES.match(name) and not may_use_libraries:
            yield name


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_module_imports_only_from_below(module):
    assert height(module) is not None, "give it a layer, here and in docs/architecture.md"
    assert list(offences(module, MODULES[module].read_text())) == []


@pytest.mark.parametrize(
    "source",
    [
        "import interop",
        "from interop import adapters",
        "def f():\n import torch",
        "from cuda import core",
    ],
)
def test_the_check_bites(source):
    assert list(offences("resources.host", source))


def imported_modules(source):
    """A name in a package is its module of that name, or else the package's own."""
    for name in imports(source):
        package, _, inner = name.partition(".")
        parent = inner.rpartition(".")[0]
        found = [inner, f"{inner}.__init__", parent, f"{parent}.__init__".lstrip(".")]
        if package == "interop" and not inner.startswith(("_native", "_check._engine")):
            yield next(each for each in found if each in MODULES)


def test_no_modules_import_each_other():
    """Not even through others, or inside a function."""
    graph = {module: set(imported_modules(path.read_text())) for module, path in MODULES.items()}
    assert "adapters.torch.op" in graph["adapters.torch.__init__"]
    graphlib.TopologicalSorter(graph).prepare()
    graph["adapters.torch.op"].update(imported_modules("from interop.adapters.torch import export"))
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("folder", ["_registry", "_protect"])
def test_the_code_that_records_drive_names_no_library(folder):
    for path in (PACKAGE / folder).glob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                node.value.value = ""  # a docstring may give examples
        assert not re.findall(r"(?i)torch|cupy|numba|jax|rmm", ast.unparse(tree)), path


def test_each_folder_of_the_core_includes_only_those_below():
    assert sorted(path.name for path in (PACKAGE / "_core").iterdir()) == sorted(CORE)
    for path in PACKAGE.glob("core/*/*"):
        used = set(re.findall(r'#include "core/(\w+)/', path.read_text()))
        assert used <= set(CORE[: CORE.index(path.parent.name) + 1]), path


def test_the_core_knows_no_python():
    for path in PACKAGE.glob("core/*/*"):
        includes = re.findall(r'#include [<"](.*)[>"]', path.read_text())
        assert not [
            name for name in includes if re.search(r"(?i)python|nanobind|bindings", name)
        ], path


def test_only_the_bindings_libraries_folder_names_a_library():
    for path in [*PACKAGE.glob("core/*/*"), *PACKAGE.glob("bindings/*/*")]:
        named = re.findall(r"(?i)torch|cupy|numba|jax|rmm", path.read_text())
        assert path.parent.name == "libraries" or not named, path


def test_the_bindings_reach_the_package_through_its_hooks_alone():
    source = "".join(path.read_text() for path in PACKAGE.glob("bindings/*/*"))
    assert not re.search(r'import_\("interop|PyImport_', source)
    called = set(re.findall(r'hook\(\s*NAME\("(\w+)"\)', source))
    assert called == {name for names in _callbacks._HOMES.values() for name in names}
    pytest.importorskip("torch")
    assert all(callable(getattr(_callbacks, name)) for name in called)


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: interop\.(\w+)$", (sim.ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted(interop.__all__)
