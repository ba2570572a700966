"""Imports point one way, as docs/maintaining.md lays out."""

import ast
import graphlib
import re

import pytest
from support import sim

from interop._util import callbacks

PACKAGE, CPP = sim.ROOT / "src/interop", sim.ROOT / "cpp"
FEATURES = ["_convert", "_ops", "_allocator", "_protect", "_check"]
# From the bottom. A module belongs to the longest name that it starts with.
LAYERS = [
    ["_native"],
    ["_util"],
    ["_arrays"],
    ["resources"],
    ["pickling", "sharing"],
    ["_registry"],
    ["_intercept"],
    FEATURES,
    ["adapters"],
    ["adapters.dask", "_bridge", "_registration"],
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
    # Only type checkers import array_types.
    may_use_libraries = height(module) >= HEIGHTS["adapters"] or module == "_util.array_types"
    for name in imports(source):
        package, _, inner = name.partition(".")
        if package == "interop":
            theirs = HEIGHTS["__init__"] if height(inner) is None else height(inner)
            folders = {module.partition(".")[0], inner.partition(".")[0]}
            if theirs > height(module) or len(folders & {*FEATURES}) > 1:
                yield name
        elif LIBRARIES.match(name) and not may_use_libraries:
            yield name


@pytest.mark.parametrize("module", sorted(MODULES))
def test_a_module_imports_only_from_below(module):
    assert height(module) is not None, "give it a layer, here and in docs/maintaining.md"
    assert list(offences(module, MODULES[module].read_text())) == []


@pytest.mark.parametrize(
    "source",
    [
        "import interop",
        "from interop import adapters",
        "from interop._ops.hooks import OPS",
        "def f():\n import torch",
        "from cuda import core",
    ],
)
def test_the_check_bites(source):
    assert list(offences("_convert.dense", source))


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
    assert "adapters.torch.streams" in graph["adapters.torch.__init__"]
    graphlib.TopologicalSorter(graph).prepare()
    back = imported_modules("from interop.adapters.torch import export")
    graph["adapters.torch.streams"].update(back)
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


def code_of(path):
    """Gives a module's code without its docstrings, which may give examples."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


@pytest.mark.parametrize("folder", ["_registry", "_intercept", "_protect"])
def test_the_code_that_hooks_drive_names_no_library(folder):
    for path in (PACKAGE / folder).glob("*.py"):
        named = re.findall(r"(?i)torch|cupy|numba|jax|rmm", code_of(path))
        assert not named or path == PACKAGE / "_registry/libraries.py", path


@pytest.mark.parametrize("feature", [*FEATURES, "_intercept"])
def test_a_library_answers_a_feature_in_a_file_of_that_name(feature):
    name = feature.removeprefix("_")
    record = re.compile(rf"\b{name.title().removesuffix('s')}Hooks\(")
    adapters = {module: path for module, path in MODULES.items() if module.startswith("adapters.")}
    answers = [module for module, path in adapters.items() if record.search(path.read_text())]
    assert answers
    assert [module for module in answers if module.split(".")[2:3] not in ([name], [])] == []


def includes(path):
    return re.findall(r'#include [<"](.*)[>"]', path.read_text())


def test_each_folder_of_the_core_includes_only_those_below():
    assert sorted(path.name for path in (CPP / "core").iterdir()) == sorted(CORE)
    for path in CPP.glob("core/*/*"):
        used = set(re.findall(r'#include "core/(\w+)/', path.read_text()))
        assert used <= set(CORE[: CORE.index(path.parent.name) + 1]), path


def test_the_core_knows_no_python():
    for path in CPP.glob("core/*/*"):
        assert not re.search(r"(?i)python|nanobind|bindings", " ".join(includes(path))), path


def test_the_bindings_see_only_the_release_queues_interface():
    used = {name for path in CPP.glob("bindings/*/*") for name in includes(path)}
    assert {name for name in used if "/release/" in name} == {"core/release/releases.h"}


def test_the_main_module_builds_without_pythons_private_headers():
    for path in CPP.glob("bindings/*/*"):
        source = re.sub(r"#ifdef INTEROP_READS_FRAMES.*?#else", "", path.read_text(), flags=re.S)
        assert not re.search(r"#include .*(common/frames|internal/)", source), path


def test_only_the_bindings_libraries_folder_names_a_library():
    for path in [*CPP.glob("core/*/*"), *CPP.glob("bindings/*/*")]:
        named = re.findall(r"(?i)torch|cupy|numba|jax|rmm", path.read_text())
        assert path.parent.name == "libraries" or not named, path


def test_the_bindings_reach_the_package_through_its_callbacks_alone():
    source = "".join(path.read_text() for path in CPP.glob("bindings/*/*"))
    assert not re.search(r'import_\("interop|PyImport_', source)
    called = set(re.findall(r'hook\(\s*NAME\("(\w+)"\)', source))
    assert called == {name for names in callbacks._HOMES.values() for name in names}
    pytest.importorskip("torch")
    assert all(callable(getattr(callbacks, name)) for name in called)
