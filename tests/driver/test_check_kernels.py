"""What the checker makes of a kernel's direction, and of the bytes that it touches."""

import textwrap

import pytest
from support.checking import verdicts

pytestmark = [pytest.mark.children, pytest.mark.sim]

START = """\
from interop._check import _engine
from interop._check.roles import OTHER, Effect, Kind, Role
_engine.allocated(x, SIZE, "cupy", 0)
fill(a, x, SIZE), cuda.sync()
def described(name, *roles, size=8):
    parameters = ", ".join([f".param .align 8 .b8 p[{size}]"] * len(roles))
    kernel = Kernel(name, f".entry {name}({parameters})")
    _engine.describe_kernel(int(kernel.module), name, roles)
    return kernel
"""
NONE, POSSIBLE, CERTAIN = [], [False], [True]


def certainties(program):
    return [race[3] for race in verdicts(START + textwrap.dedent(program))[0]]


@pytest.mark.parametrize(
    ("symbol", "expected"),
    [
        ("_Z1kPKfPf", NONE),  # k(float const*, float*)
        ("_ZN2ns1kISt4pairIifELi2EEEvPKT_PFviiE", NONE),  # of templates, and a function's pointer
        ("_Z1kPfPKf", POSSIBLE),
        ("_Z1kPVKfPf", POSSIBLE),  # volatile
        ("k", POSSIBLE),
    ],
)
def test_two_readers_by_const_pointers_are_no_race(symbol, expected):
    assert certainties(f"k = opaque({symbol!r}, 2)\nk(a, x, 0)\nk(b, x, 0)") == expected


CHUNKS = {
    "other offsets": ("k(a, x, 0, 64)\nk(b, x, 64, 64)", POSSIBLE),
    "only an offset": ("k(a, x, 0, 0)\nk(b, x, 64, 0)", POSSIBLE),
    "the same offsets": ("k(a, x, 64, 64)\nk(b, x, 64, 64)", CERTAIN),
    "a copy of another chunk": ("fill(a, x, SIZE // 2)\nk(b, x, SIZE // 2, 64)", POSSIBLE),
    "a copy of it all": ("fill(a, x, SIZE)\nk(b, x, SIZE // 2, 64)", CERTAIN),
    "compiled for each chunk": (
        "k(a, x, 0, 0)\ndescribed('k', writer, Role(), Role())(b, x, 0, 0)",
        POSSIBLE,
    ),
}


@pytest.mark.parametrize("case", CHUNKS)
def test_a_pointer_beside_numbers(case):
    start = "writer = Role(effect=Effect.writes)\nk = described('k', writer, Role(), Role())\n"
    assert certainties(start + CHUNKS[case][0]) == CHUNKS[case][1]


def test_chunks_of_a_new_array_by_a_kernel_that_we_know_nothing_of():
    program = "_engine.allocated(x, SIZE, 'cupy', 0)\nk = opaque('k', 2)\nk(a, x, 0)\nk(b, x, 64)"
    assert certainties(program) == POSSIBLE


@pytest.mark.parametrize(("indices", "expected"), [("i", CERTAIN), ("j", POSSIBLE)])
def test_offsets_from_memory(indices, expected):
    assert expected == certainties(f"""
        k = described("k", Role(effect=Effect.writes, is_indirect=True), Role(effect=Effect.reads))
        i, j = device(), device()
        k(a, x, i)
        k(b, x, {indices})
    """)


@pytest.mark.parametrize(
    ("first", "then", "expected"),
    [
        ("write(a, [x, 64, 64, 4])", "read(b, [x, 64, 64, 4])", CERTAIN),
        ("write(a, [x, 64, 64, 4])", "read(b, [x + 252, 1, 1, 4])", CERTAIN),
        ("write(a, [x + 252, 64, 64, -4])", "read(b, [x + 16, 1, 1, 4])", CERTAIN),
        ("write(a, [x, 64, 64, 4])", "write(b, [x + 256, 64, 64, 4])", NONE),
        ("read(a, [x, 64, 64, 4])", "read(b, [x, 64, 64, 4])", NONE),
        ("write(a, [x, 0, 0, 4])", "write(b, [x, 64, 64, 4])", NONE),
        ("write(a, [x, 64, 64, 8])", "write(b, [x + 4, 64, 64, 8])", POSSIBLE),
    ],
)
def test_an_array_with_its_lengths_and_strides(first, then, expected):
    assert expected == certainties(f"""
        write, read = (
            described(effect.name, Role(Kind.POINTER, effect, False, 1, 16, 4, True), size=32)
            for effect in (Effect.writes, Effect.reads)
        )
        {first}
        {then}
    """)


@pytest.mark.parametrize(("start", "expected"), [(0, CERTAIN), (256, NONE)])
def test_lengths_in_parameters_of_their_own_are_no_offsets(start, expected):
    assert expected == certainties(f"""
        k = described("k", Role(Kind.POINTER, Effect.writes, False, 1, 8, 4), OTHER, OTHER)
        k(a, x, 64, 4)
        k(b, x + {start}, 32, 4)
    """)


def test_our_own_kernels_pass_a_strict_check_and_are_still_watched():
    races, result = verdicts("""
        source = interop.zeros((64, 64, 2), "uint16")
        target = interop.empty((2, 2, 64, 64), "uint16")
        cuda.sync()
        for half, stream in enumerate([interop.Stream(), interop.Stream()]):
            target[half].copy_from(source.T, stream=stream)  # first
        fill(a, target.handle)  # then
    """)
    assert races == [("unordered access", "first", "then", True)]
    assert result.findings[0]["earlier"]["kernel"].startswith(("tiled", "direct"))


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norm_writes_its_running_statistics_in_training(training):
    pytest.importorskip("torch")
    assert [True] * training == certainties(f"""
        import torch, warnings
        warnings.simplefilter("ignore")
        kernel, library = opaque("k", 1), torch.library.Library("aten", "IMPL")
        def batch_norm(data, weight, bias, mean, *_):
            kernel(a, mean.data_ptr())
            return data.clone(), mean.clone(), mean.clone()
        library.impl("native_batch_norm", batch_norm, "CPU")
        mean, variance = torch.zeros(4), torch.ones(4)
        call("cuMemHostRegister", mean.data_ptr(), 16, 0)
        torch.nn.functional.batch_norm(torch.ones(2, 4), mean, variance, training={training})
        copy(b, x, mean.data_ptr(), 16)
    """)


def test_python_code_inside_an_operation_still_races():
    pytest.importorskip("torch")
    assert (
        certainties("""
        import torch, warnings
        warnings.simplefilter("ignore")
        library = torch.library.Library("aten", "IMPL")
        def negate(data):
            fill(a, x)
            fill(b, x)
            return data.clone()
        library.impl("neg", negate, "CPU")
        -torch.ones(2)
    """)
        == CERTAIN
    )


@pytest.mark.parametrize(
    ("effect", "arguments", "access", "expected"),
    [
        ("writes", "0", "h[0]", CERTAIN),
        ("writes", "0", "h.copy()", CERTAIN),
        ("reads", "0", "h[:] = 1", CERTAIN),
        ("reads", "0", "h.copy()", NONE),
        ("writes", "0", "h[64]", NONE),
        ("writes", "64", "h[0]", NONE),
        ("unknown", "0", "h[0] = 1", NONE),
        ("writes", "0", "cuda.sync(), h[0]", NONE),
    ],
)
def test_the_host_is_watched_where_a_kernel_starts(effect, arguments, access, expected):
    program = f"""
        h = pinned(1024)
        kernel = described("k", Role(Kind.POINTER, Effect.{effect}), Role(Kind.NUMBER))
        kernel(a, h.ctypes.data, {arguments})
        {access}
    """
    assert certainties(program) == expected


def test_a_stream_that_has_run_xlas_kernel_is_not_one_to_wait_for():
    races, result = verdicts("""
        opaque("input_reduce_fusion", 1)(a, x)  # first
        fill(b, x)  # then
    """)
    assert races == [("unordered access", "first", "then", True)]
    assert "jax.block_until_ready()" in result.findings[0]["fix"]


def test_cubs_reduction_reads_as_many_elements_as_it_is_given():
    races, _ = verdicts("""
        total, reduce = device(), opaque("_Z18DeviceReduceKernelPfS_l", 3)
        fill(a, x, SIZE), cuda.sync()
        reduce(a, x, total, 100)  # first
        fill(b, x + 400, 4), copy(b, device(), x)
        fill(b, x + 396, 4)  # then
    """)
    assert races == [("unordered access", "first", "then", True)]
