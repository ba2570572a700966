"""A patch that fails, or comes at a bad time, breaks nobody's import."""

import shutil

import pytest
from support import process, sim

pytestmark = pytest.mark.children


def cupy_with(tmp_path, ending):
    shutil.copytree(sim.ROOT / "tests/support/models/cupy", tmp_path / "cupy")
    with open(tmp_path / "cupy/__init__.py", "a") as file:
        file.write(ending)
    return str(tmp_path)


PROTOCOLS = "ndarray.__dlpack__ = ndarray.__cuda_array_interface__ = property()"
BROKEN = [
    ("del cuda.UnownedMemory", "module 'cupy.cuda' has no attribute"),
    ("__version__ = '12.3.0'", "needs CuPy 13 or newer, not 12.3.0"),
]


@pytest.mark.parametrize("order", ["interop, cupy", "cupy, interop"])
@pytest.mark.parametrize("filters", ["default", "error"])
@pytest.mark.parametrize(
    ("change", "said"),
    [("del cuda.Stream.begin_capture", "has no cupy.cuda.Stream.begin_capture"), *BROKEN],
)
def test_a_cupy_that_we_cannot_patch(tmp_path, change, said, filters, order):
    program = f"import {order}; interop.report(); print(cupy.ndarray.__name__)"
    path = cupy_with(tmp_path, f"{PROTOCOLS}\n{change}")
    result = process.python("-W", filters, "-c", program, PYTHONPATH=path)
    assert (result.returncode, result.stdout) == (0, "ndarray\n"), result.stderr
    assert result.stderr.count(said) == 1


@pytest.mark.parametrize(
    "program",
    ["import interop; interop.protect(); import cupy", "import cupy, interop; interop.protect()"],
)
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("del _core.array", "has no cupy._core.array"),
        ("del ndarray.__cuda_array_interface__", "__cuda_array_interface__"),
        *BROKEN,
    ],
)
def test_protect_does_not_go_on_without_a_library(tmp_path, change, said, program):
    result = process.python("-c", program, PYTHONPATH=cupy_with(tmp_path, f"{PROTOCOLS}\n{change}"))
    last = result.stderr.splitlines()[-1]
    assert result.returncode == 1 and "cannot protect the hand-overs of cupy" in last
    assert said in last


@pytest.mark.parametrize("stub", ["unittest.mock.MagicMock()", "unittest.mock.Mock()", "object()"])
def test_a_stub_in_a_librarys_place_is_left_alone(stub):
    process.run(f"""
        import sys, unittest.mock
        for name in "torch cupy jax numba rmm distributed IPython torch._dynamo".split():
            sys.modules[name] = {stub}
        import interop, numpy
        interop.protect(), interop.report()
        assert interop.convert([numpy.ones(1)], "interop")[0].tobytes()
    """)


@pytest.mark.parametrize("first", ["interop", "torch"])
@pytest.mark.parametrize("reached", ["torch", "torch.cuda"])
def test_protect_while_another_thread_imports_torch(first, reached):
    pytest.importorskip("torch")
    process.run(f"""
        import sys, threading
        {"import interop" * (first == "interop")}
        is_there = threading.Event()
        class Signal:
            def find_spec(self, name, *_):
                if name == {reached!r}:
                    is_there.set()
        sys.meta_path.insert(0, Signal())
        (thread := threading.Thread(target=__import__, args=["torch"])).start()
        assert is_there.wait(60)
        import interop
        interop.protect()
        thread.join()
        import torch
        from interop._intercept import exports
        assert type(vars(torch.Tensor)["__dlpack__"]) is exports.Replacement
        assert type(torch.Tensor.__dlpack__._original) is not exports.Replacement
        assert "interop" in torch.cuda.CUDAGraph.capture_begin.__code__.co_filename
    """)


def test_an_adapter_that_imports_its_library_is_patched_too():
    pytest.importorskip("torch")
    process.run("""
        import interop
        interop.protect()
        tensor = interop.wrap(bytearray(2)).to_torch()
        assert type(vars(type(tensor))["__dlpack__"]).__name__ == "Replacement"
    """)


def test_a_torch_that_is_too_old_is_refused_where_it_would_need_protection():
    pytest.importorskip("torch")
    process.run("""
        import pytest, torch
        if torch.__version__ >= "2.10":
            del torch.Tensor.__dlpack_c_exchange_api__
        import interop
        from interop._intercept import exports
        interop.protect()
        assert torch.from_dlpack(torch.ones(2)).tolist() == [1, 1]
        hooks = exports.intercepted["torch"]
        exports.intercepted["torch"] = hooks._replace(is_on_gpu=lambda _: True)
        with pytest.raises(BufferError, match="could not protect.*needs torch 2.10 or newer"):
            torch.from_dlpack(torch.ones(2))
        with pytest.raises(ImportError, match="needs torch 2.10 or newer"):
            interop.wrap(torch.ones(2))
    """)


def test_a_release_never_has_to_import():
    """It may run in a collection, and that may come in the middle of the same import."""
    pytest.importorskip("torch")
    process.run("""
        import sys, torch, interop
        interop.wrap(torch.ones(1))
        homes = ["interop._registry.streams"]
        homes += [home for home in interop._callbacks._HOMES if "torch" in home]
        assert len(homes) == 4 and set(homes) <= set(sys.modules)
    """)
