"""The tables of private names, against the libraries that are installed."""

import ast
import re
from pathlib import Path

import pytest
from support import process, sim

from interop._registry import lookup

LIBRARIES = ["torch", "cupy", "numba", "jax"]


def require(library):
    if not lookup.is_installed(library):
        pytest.skip(f"it needs {library}")


@pytest.mark.children
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_name_is_there(library):
    require(library)
    program = f"""
        from interop._cli import info
        from interop.adapters.{library} import private
        assert all(table.needs for table in private.tables())
        print(*info.names_gone({library!r}), sep="\\n", end="")
    """
    assert process.run(program, gpu=False, quiet=False) == ""


def test_a_cpu_build_of_torch_declares_the_names_that_it_lacks():
    torch = pytest.importorskip("torch")
    stubs = (Path(torch.__path__[0]) / "_C/__init__.pyi").read_text()
    from interop.adapters.torch import private

    (table,) = private.tables()
    paths = " ".join(path for need in table.needs for path in need.paths)
    names = re.findall(r"_C\.(_cuda_\w+)", paths)
    assert len(names) > 9 and [name for name in names if f"def {name}(" not in stubs] == []


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_private_name_is_used_outside_its_table(library):
    ours = ("_interop_", "_keep_handle_valid", "_out_of_memory")
    for path in (sim.ROOT / "src/interop/adapters" / library).rglob("*.py"):
        used = {
            ast.unparse(node)
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr)
            if ast.unparse(node.value) != "self" and not node.attr.startswith(ours)
        }
        assert used <= {"sys._getframe", "thread._bootstrap_inner"}, path  # Python's own


@pytest.mark.children
def test_torch_without_any():
    require("torch")
    program = """
        from support import gone
        gone.spared += ["UntypedStorage._cdata"]
        import warnings, pytest, torch, interop
        from support.ops import scale
        version = f"torch {torch.__version__}".replace("+", ".")

        with pytest.warns(RuntimeWarning, match=f"{version} has no torch._dynamo.allow_in_graph"):
            import torch._dynamo
        tensor = torch.arange(3.0)
        assert interop.wrap(tensor).to_torch().data_ptr() == tensor.data_ptr()
        for refused in (
            lambda: interop.wrap(torch._efficientzerotensor(3)),
            lambda: interop.wrap(torch._subclasses.FakeTensorMode().from_tensor(tensor)),
            lambda: torch.vmap(interop.wrap)(tensor),
        ):
            with pytest.raises(BufferError, match="cannot wrap"):
                refused()
        scale(tensor.requires_grad_()).sum().backward()
        assert tensor.grad.tolist() == [2] * 3
        with pytest.raises(RuntimeError, match=f"{version} has no .*ORDERED, so an op"):
            interop.op(out=None, writes=[])(lambda stream, x: None).torch_op(tensor)
        with pytest.raises(RuntimeError, match=f"{version} has no .*DisableTorchFunction"):
            interop.protect()
        assert torch.from_dlpack(tensor.detach()).tolist() == [0, 1, 2]
    """
    process.run(program, gpu=False, quiet=False)


@pytest.mark.children
def test_jax_without_any():
    require("jax")
    program = """
        from support import gone
        import warnings, numpy, pytest, interop
        from support.ops import scale
        import jax
        array = jax.numpy.arange(3.0)
        assert numpy.from_dlpack(array).tolist() == interop.wrap(array).to_jax().tolist()
        with pytest.raises(RuntimeError, match=f"JAX {jax.__version__} has no .*an op cannot"):
            scale(array)
        with pytest.warns(RuntimeWarning, match="report.. leaves out its pool"):
            interop.report()
        warnings.simplefilter("error")
        interop.report()
        warnings.simplefilter("ignore")
        with pytest.raises(RuntimeError, match=f"cannot protect .*JAX {jax.__version__} has no"):
            interop.protect()
    """
    process.run(program, gpu=False, quiet=False)


@pytest.mark.children
def test_info_shows_what_is_off_and_what_is_broken(tmp_path):
    (tmp_path / "rmm.py").write_text("import os; os.abort()")
    (tmp_path / "sitecustomize.py").write_text(
        "from support import gone; gone.spared += ['torch', 'jax', 'numba']"
    )
    path = f"{tmp_path}:{sim.ROOT}/tests/support/models"
    shown = process.python("-m", "interop", "info", PYTHONPATH=path, gpu=False).stdout
    lines = shown.partition("Features that are off or slower:\n")[2].splitlines()
    assert "  CuPy 14.2.0 has no cupy.ndarray._c_contiguous, so a slower way is taken" in lines
    assert any("begin_capture, so only the driver tells" in line for line in lines)
    assert lines[-1] == "  rmm cannot be used: exit status -6"
