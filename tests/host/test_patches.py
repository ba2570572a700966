"""A patch that fails, or comes at a bad time, breaks nobody's import."""

import shutil

import pytest
from support import process, sim


def cupy_with(tmp_path, ending):
    shutil.copytree(sim.ROOT / "tests/support/models/cupy", tmp_path / "cupy")
    with open(tmp_path / "cupy/__init__.py", "a") as file:
        file.write(ending)
    return str(tmp_path)


@pytest.mark.parametrize("order", ["interop, cupy", "cupy, interop"])
@pytest.mark.parametrize("filters", ["default", "error"])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("del cuda.Stream.begin_capture", "CuPy 14.2.0 has no cupy.cuda.Stream.begin_capture"),
        ("del cuda.UnownedMemory", "cannot work with cupy: module 'cupy.cuda' has no attribute"),
        ("__version__ = '12.3.0'", "needs CuPy 13 or newer, not 12.3.0"),
    ],
)
def test_a_cupy_that_we_cannot_patch(tmp_path, change, said, filters, order):
    program = f"import {order}; interop.protect(); interop.report(); print(cupy.ndarray.__name__)"
    protocols = "ndarray.__dlpack__ = ndarray.__cuda_array_interface__ = property()"
    path = cupy_with(tmp_path, f"{protocols}\n{change}")
    result = process.python("-W", filters, "-c", program, PYTHONPATH=path)
    assert (result.returncode, result.stdout) == (0, "ndarray\n"), result.stderr
    assert result.stderr.count(said) == 1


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
        from interop._protect import exports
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


def test_a_torch_that_is_too_old_is_left_unprotected_with_a_warning():
    pytest.importorskip("torch")
    process.run("""
        import pytest, torch
        if torch.__version__ >= "2.10":
            del torch.Tensor.__dlpack_c_exchange_api__
        import interop
        with pytest.warns(RuntimeWarning, match="needs torch 2.10 or newer") as told:
            interop.protect()
        assert len(told) == 1 and torch.from_dlpack(torch.ones(2)).tolist() == [1, 1]
        with pytest.raises(ImportError, match="needs torch 2.10 or newer"):
            interop.wrap(torch.ones(2))
    """)


def test_a_release_never_has_to_import():
    """It may run in a collection, and that may come in the middle of the same import."""
    pytest.importorskip("torch")
    process.run("""
        import sys, torch, interop
        interop.wrap(torch.ones(1))
        homes = [home for home in interop._hooks._HOMES if "torch" in home or "questions" in home]
        assert len(homes) == 5 and set(homes) <= set(sys.modules)
    """)
