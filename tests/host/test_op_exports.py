"""Exported torch models find their ops again, in another process."""

import shutil
import textwrap

import pytest
from support import process, sim

pytestmark = pytest.mark.children

torch = pytest.importorskip("torch")

MODULE = """
import interop
@interop.op(out=lambda x: (x.shape, x.dtype), {})
def forward(stream, out, x):
    out.to_numpy()[...] = x.to_numpy() * {}
"""
EXPORT = """
class Model(torch.nn.Module):
    def forward(self, x):
        return {}
exported = torch.export.export(Model(), (torch.ones(2, 3),))
torch.export.save(exported{}, "model.pt2")
"""
LOAD = 'print(torch.export.load("model.pt2").module()(torch.ones(2, 3)).sum().item())'
EVERY_KIND = """ops.scale(x, gain=3) + ops.scale(x) + ops.double_and_count(x, axes=(1,))[0] + (
    ops.add_into(total := x.clone(), x) or total
)"""


@pytest.fixture
def run(tmp_path):
    def run(*parts):
        program = "\n".join(["import torch", *map(textwrap.dedent, parts)])
        result = process.python("-c", program, cwd=tmp_path, gpu=False)
        return result.stderr if result.returncode else result.stdout

    for name, factor in (("twice", 2), ("thrice", 3)):
        (tmp_path / f"{name}.py").write_text(MODULE.format("", factor))
    return run


def test_two_packages_ops_of_one_name(run):
    assert not run("import twice", EXPORT.format("twice.forward(x)", ""))
    assert run("import thrice, twice; thrice.forward.torch_op(torch.ones(1))", LOAD) == "12.0\n"
    assert "twice_forward" in (error := run("import thrice", LOAD))
    assert "Import the module that defines it" in error


@pytest.mark.parametrize("finish", ["", ".run_decompositions()"])
def test_importing_the_module_is_enough(run, finish):
    assert not run("from support import ops", EXPORT.format(EVERY_KIND, finish))
    assert run("from support import ops", LOAD) == "54.0\n"


def test_lists_numbers_and_none_are_exported(run):
    call = "ops.relu(ops.weighted_sum([x, x], 2.0, None).T) + ops.weighted_sum([x], 1, x).T"
    assert not run("from support import ops", EXPORT.format(call, ""))
    assert run("from support import ops", LOAD) == "36.0\n"


def test_a_name_outlasts_a_move_and_a_second_definition(run, tmp_path):
    for module, factor in (("old", 2), ("new", 5)):
        (tmp_path / f"{module}.py").write_text(MODULE.format("name='shapes.grow'", factor))
    assert not run("import old", EXPORT.format("old.forward(x)", ""))
    assert run("import old, new", LOAD) == "30.0\n"


def test_ops_that_one_function_makes_need_names(run):
    factory = """
        import interop
        def times(factor):
            return interop.op(out=lambda x: (x.shape, x.dtype))(lambda _, out, x: out.fill(factor))
    """
    assert not run(factory, "two, three = times(2), times(3)", EXPORT.format("three(x)", ""))
    assert "Give each a name= of its own" in run(factory, "two = times(2)", LOAD)


def test_a_model_of_the_first_release(run, tmp_path):
    """It computes EVERY_KIND, and was exported with torch 2.10."""
    shutil.copy(sim.ROOT / "tests/data/ops-v1.pt2", tmp_path / "model.pt2")
    assert run("from support import ops", LOAD) == "54.0\n"
    rival = MODULE.format("", 7).replace("forward", "scale")
    assert "the name of several (__main__.scale, support.ops.scale)" in run(
        "from support import ops", rival, LOAD
    )
