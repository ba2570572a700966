"""The package and its command on a machine with no GPU."""

import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from support import process

import interop
from interop._cli.info import known_problems


@pytest.mark.children
def test_import_and_host_memory_load_no_library_and_no_driver():
    process.run("""
        import sys
        before = set(sys.modules)  # some packages load themselves as Python starts
        import interop
        loaded = set(sys.modules) - before
        assert not {"numpy", "cupy", "torch", "numba", "jax", "cuda"} & loaded
        assert not {"inspect", "dataclasses"} & loaded  # which are slow to import
        import numpy
        buffer = interop.empty(4, "int32", mr=interop.HostMemoryResource())
        buffer.copy_from(numpy.arange(4, dtype="int32"))
        interop.wrap(numpy.from_dlpack(buffer)).sync()
        interop.drain()
        assert "ml_dtypes" not in sys.modules
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """)


@pytest.mark.children
def test_without_a_gpu():
    program = """
        import interop, pytest
        assert isinstance(interop.default_resource(), interop.HostMemoryResource)
        assert interop.empty((2, 3), "float32").device_id is None
        for needs_gpu in (interop.Stream, interop.DeviceMemoryResource, interop.install,
                          interop.PinnedMemoryResource, interop.ManagedMemoryResource,
                          lambda: interop.empty(1, "int8", device_id=0)):
            with pytest.raises(interop.CUDAError, match="no usable GPU"):
                needs_gpu()
    """
    process.run(program, gpu=False)


@pytest.mark.children
def test_a_missing_library_names_its_extra():
    process.run("""
        import sys, interop, pytest
        sys.modules["cupy"] = None
        with pytest.raises(ImportError, match=r"pip install '.\\[cupy-cu13\\]'"):
            interop.wrap(b"abc").to_cupy()
    """)


def test_types_are_shipped():
    assert (Path(interop.__file__).parent / "py.typed").exists()
    assert "def to_torch(" in Path(interop._native.__file__).with_name("_native.pyi").read_text()


@pytest.mark.children
def test_demo():
    result = process.python("-m", "interop", "demo", gpu=False)
    assert result.returncode == 0, result.stderr
    assert "no usable GPU" in result.stdout and "left out" in result.stdout
    assert result.stdout.count("  ok ") == 5


@pytest.mark.children
@pytest.mark.parametrize("gpu", [False, True])
def test_info(gpu):
    result = process.python("-m", "interop", "info", gpu=gpu)
    assert result.returncode == 0, result.stderr
    assert ("GPU 0: " if gpu else "no usable GPU") in result.stdout
    assert "ml-dtypes" in result.stdout and "Known problems" in result.stdout


@pytest.mark.parametrize(
    ("versions", "driver", "expected"),
    [
        ({"numba-cuda": "0.30.4", "numpy": "2.5.2"}, 13000, "numpy<2.5"),
        ({"numba": "0.68.0"}, None, "numba-cu13"),
        ({"torch": "2.9.1+cu128"}, None, "Upgrade torch"),
        ({"cupy-cuda13x": "14.2.0"}, 12080, "cu12 extras"),
        ({"cupy-cuda13x": "14.2.0", "cupy-cuda12x": "14.2.0"}, None, "overwrite"),
        ({"numba-cuda": "0.30.4", "numpy": "2.4.6", "torch": "2.11.0"}, 13000, None),
    ],
)
def test_known_problems(versions, driver, expected):
    problems = list(known_problems(versions, driver))
    assert len(problems) == bool(expected) and all(expected in found for found in problems)


def test_configure_checks_its_arguments():
    with pytest.raises(ValueError, match="'auto', 'context' or 'declared', not 'fast'"):
        interop.configure(ordering="fast")
    with pytest.raises(ValueError, match="max_held_bytes must not be negative"):
        interop.configure(max_held_bytes=-1)


@pytest.mark.parametrize("function", [interop.wrap, interop.empty])
def test_a_function_can_be_sent_to_a_worker_or_cached_weakly(function):
    assert pickle.loads(pickle.dumps(function)) is function is weakref.ref(function)()


@pytest.mark.children
@pytest.mark.parametrize("path", [":src", "src:", "a::b"])
def test_run_keeps_an_empty_entry_of_pythonpath(tmp_path, path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "mine.py").write_text("")
    (tmp_path / "scripts/train.py").write_text("import mine")
    command = [sys.executable, "-m", "interop", "run", "--safe", "scripts/train.py"]
    assert not subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    ).returncode
