"""A newcomer's likely mistakes each get a message that says what to do next."""

import subprocess

import numpy as np
import pytest
from support import process

import interop

HOST = interop.HostMemoryResource()


def closed():
    with HOST.allocate(4) as buffer:
        return buffer


@pytest.mark.parametrize(
    ("mistake", "error", "remedy"),
    [
        (lambda: interop.wrap([1, 2]), TypeError, "this list.*numpy.asarray"),
        (lambda: closed().to_numpy(), ValueError, r"closed.*Take a view\(\) or an array before"),
        (lambda: interop.Buffer(np.zeros(3)), TypeError, r"comes from interop.wrap\(array\)"),
        (lambda: interop.SharedHandle("name"), TypeError, r"comes from buffer.share\(\)"),
        (lambda: interop.empty(4, "int8", mr=type(HOST)), TypeError, "not a class. Call it"),
        (lambda: interop.empty(4, "int8", mr="torch"), TypeError, "as_resource"),
        (lambda: HOST.allocate(4).view((2, 2)), TypeError, "A shape goes in shape="),
        (lambda: HOST.allocate(4).copy_from(np.zeros(4)), ValueError, "cast or reshape"),
        (lambda: HOST.allocate("20 gigs"), ValueError, "Write it like 20GiB"),
        (lambda: interop.wrap(b"abc").fill(0), ValueError, "read-only. Copy it into"),
        (lambda: interop.install(libraries="cupy,numba"), ValueError, "a list of 'cupy'"),
    ],
)
def test_message(mistake, error, remedy):
    with pytest.raises(error, match=remedy):
        mistake()


def test_a_size_may_be_typed_with_a_unit_wherever_one_is_taken():
    assert HOST.allocate("2 kb").nbytes == 2000
    assert interop.LimitResource(HOST, "20 gb").max_bytes == 20 * 10**9
    interop.configure(max_held_bytes="20 gb")
    with pytest.raises(ValueError, match="max_held_bytes: 'gb' is not a size"):
        interop.configure(max_held_bytes="gb")


@pytest.mark.children
@pytest.mark.parametrize("limit", ["--limit 20 gb", "--limit=20 GB --track", "--limit 20gb"])
def test_a_limit_whose_unit_is_a_word_of_its_own(limit, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, sys; print(os.environ['INTEROP_RUN'].split(',')[0], sys.argv[1:])"
    )
    result = process.python("-m", "interop", "run", *limit.split(), script, "gb", gpu=False)
    assert result.stdout == "[20000000000 ['gb']\n", result.stderr


@pytest.mark.children
def test_host_memory_for_a_gpu_library_with_no_gpu():
    program = """
        import interop, pytest
        with pytest.raises(BufferError, match="no usable GPU.*Use to_numpy"):
            interop._native.lend(interop.empty(4, "int8"), None)
    """
    process.run(program, gpu=False)


@pytest.mark.children
def test_a_driver_that_is_too_old(tmp_path):
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=b'extern "C" int cuInit(unsigned) { return 0; }', check=True)
    for words in ("info", "demo"):
        result = process.python("-m", "interop", words, gpu=False, LD_LIBRARY_PATH=str(tmp_path))
        assert result.returncode == 0 and "too old" in result.stdout, result.stderr
        assert "Upgrade to driver 535" in result.stdout


class Unprintable:
    def __repr__(self):
        return "\ud800"


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.copy(order="\ud800"),
        lambda buffer: buffer.__dlpack__(max_version=Unprintable()),
        lambda _: interop.configure(ordering=Unprintable()),
    ],
)
def test_text_that_is_not_utf8_is_shown_escaped(call):
    with pytest.raises(ValueError, match=r"\\ud800"):
        call(interop.wrap(bytearray(4)))
