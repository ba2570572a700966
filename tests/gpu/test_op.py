"""Ops on a GPU: every kind of body for every kind of caller, and results that are the caller's."""

import contextlib

import numpy
import pytest
from support import cuda, extension, process
from support.cuda import Latch
from support.libraries import MAKERS, core, cupy, jax, numba, torch
from support.ops import BASE, like, product, scale, values

import interop

triton = pytest.importorskip("triton")
tl = triton.language


SOURCE = """extern "C" __global__ void twice(float* out, const float* x, long long count) {
    long long i = blockIdx.x * 256LL + threadIdx.x;
    if (i < count) out[i] = 2 * x[i];
}"""
raw_kernel = cupy.RawKernel(SOURCE, "twice")


@numba.jit
def numba_kernel(out, x):
    if numba.grid(1) < x.size:
        out[numba.grid(1)] = 2 * x[numba.grid(1)]


@triton.jit
def triton_kernel(out, x, count):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + index, 2 * tl.load(x + index, index < count), index < count)


def by_raw_kernel(stream, out, x):
    raw_kernel((x.size // 256 + 1,), (256,), (out.to_cupy(), x.to_cupy(), numpy.int64(x.size)))


def by_numba(stream, out, x):
    numba_kernel[x.size // 256 + 1, 256, stream.to_numba()](out.view(shape=-1), x.view(shape=-1))


def by_triton(stream, out, x):
    return triton_kernel[(x.size // 256 + 1,)](out, x, x.size)


def by_torch(stream, out, x):
    torch.mul(x.to_torch(), 2, out=out.to_torch())


def by_cuda_core(stream, out, x, compiled=[]):  # noqa: B006
    device = core.Device(stream.device_id)
    if not compiled:
        device.set_current()
        program = core.Program(SOURCE, "c++", core.ProgramOptions(arch=f"sm_{device.arch}"))
        compiled.append(program.compile("cubin").get_kernel("twice"))
    config = core.LaunchConfig(grid=x.size // 256 + 1, block=256)
    core.launch(device.create_stream(stream), config, compiled[0], out.handle, x.handle, x.size)


def by_c_function(stream, out, x):
    out.copy_from(extension.build(with_kernel=True).twice(x))


BODIES = [by_raw_kernel, by_numba, by_triton, by_torch, by_cuda_core, by_c_function]
OPS = {body.__name__: interop.op(out=like)(body) for body in BODIES}
each_body = pytest.mark.parametrize("twice", OPS.values(), ids=OPS)


@pytest.mark.children
@each_body
def test_every_body_serves_every_caller(twice):
    for make in MAKERS.values():
        x = make(BASE)
        result = twice(x)
        assert type(result) is type(x) and values(result) == (2 * BASE).tolist()
    assert values(jax.jit(lambda x: twice(x.T + 1) + 1)(x.to_jax())) == (2 * BASE + 3).T.tolist()


@contextlib.contextmanager
def side_stream(library):
    make = torch.cuda.Stream if library == "torch" else lambda: cupy.cuda.Stream(non_blocking=True)
    stream = cuda.independent(make, 1)
    with torch.cuda.stream(stream) if library == "torch" else stream:
        yield stream


@pytest.mark.children
@each_body
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_the_body_works_on_the_callers_stream_and_nothing_blocks(twice, library):
    with side_stream(library) as stream:
        x = MAKERS[library](BASE)
        x += 0
        twice(x), twice(x), cuda.sync()
        with Latch(stream):
            x += 1
            result = twice(x)
            assert cuda.becomes_idle(1, 1)
        assert result.tolist() == (2 * BASE + 2).tolist()


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_the_stream_is_current_in_both_libraries_and_only_meanwhile(make):
    def current():
        return [
            cupy.cuda.get_current_stream().ptr or 1,
            torch.cuda.current_stream().cuda_stream or 1,
        ]

    seen = []
    look = interop.op(out=like)(lambda stream, *_: seen.append({stream.handle, *current()}))
    x, used = make(BASE), cupy.cuda.Stream().use()
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            before = current()
            interop.wrap(look(x)).sync()
            assert current() == before and before[0] == used.ptr
    finally:
        cupy.cuda.Stream.null.use()
    assert [len(handles) for handles in seen] == [1]


def test_an_input_of_another_library_on_its_own_stream():
    x = MAKERS["torch"](BASE)
    with side_stream("cupy") as stream:
        y = cupy.array(BASE)
        y += 0
        y.fill(9)  # loading a kernel would wait for a latch
        y.fill(0), product(x, y), product(x, y), cuda.sync()
        with Latch(stream):
            y += 1
            fresh = product(x, y)
        cuda.sync()
        with Latch(1):
            read = product(x, y)
            y.fill(9)
            cuda.becomes_idle(stream, 0.02)
    assert fresh.tolist() == read.tolist() == BASE.tolist()


def by_hand(x):
    result = interop.empty(x.shape, x.dtype)
    result.copy_from(x * 2)
    return result.to_torch()


@pytest.mark.parametrize("twice", [scale, by_hand])
@pytest.mark.parametrize("records", [True, pytest.param(False, marks=pytest.mark.control)])
def test_record_stream_protects_a_result(records, twice):
    x = MAKERS["torch"](BASE)
    with side_stream("torch") as side:
        x * 1, x * 1
    twice(x * 0), twice(x * 0), cuda.sync()
    result = twice(x)
    cuda.sync()
    with Latch(side):
        with torch.cuda.stream(side):
            seen = result * 1
        if records:
            result.record_stream(side)
        del result
        again = [twice(x * 0) for _ in range(2)]
        cuda.sync(1)
    cuda.sync()
    assert (seen.tolist() == (2 * BASE).tolist()) == records and again


def test_a_result_counts_in_its_librarys_statistics():
    pool = cupy.get_default_memory_pool()
    for library, used in (("torch", torch.cuda.memory_allocated), ("cupy", pool.used_bytes)):
        x = MAKERS[library](numpy.ones((512, 512), "float32"))
        before = used()
        result = scale(x.T)
        assert used() - before == 1 << 20
        del result
        assert used() == before


@pytest.mark.children
@each_body
def test_a_graph_of_fifty_calls_replays_in_the_memory_of_a_few(twice):
    x, graph = torch.ones(4 << 20, device="cuda"), torch.cuda.CUDAGraph()
    twice(x), interop.drain(), torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with cuda.torch_capture(graph):
        y = x
        for _ in range(50 if twice is not OPS["by_c_function"] else 2):
            y = twice(y.view(-1)).mul_(0.5)
    assert torch.cuda.memory_reserved() - before <= 4 * x.nbytes
    x.fill_(3)
    graph.replay()
    assert y.unique().tolist() == [3]


@pytest.mark.parametrize("in_op", [True, pytest.param(False, marks=pytest.mark.control)])
def test_cupys_temporaries_in_torchs_graph(in_op):
    def polynomial(out, x):
        out[...] = x * x + x

    def by_hand(x):
        out = torch.empty_like(x)
        with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
            polynomial(interop.wrap(out).to_cupy(), interop.wrap(x).to_cupy())
        return out

    op = interop.op(out=like)(lambda _, out, x: polynomial(out.to_cupy(), x.to_cupy()))
    function, side = op if in_op else by_hand, torch.cuda.Stream()
    with torch.cuda.stream(side), cupy.cuda.Stream.from_external(side):
        x, graph = torch.full((1 << 20,), 3.0, device="cuda"), torch.cuda.CUDAGraph()
        function(x), side.synchronize()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            y = function(x)
        others = [cupy.ones(1 << 20, "float32") for _ in range(4)]
        graph.replay()
        assert y.unique().tolist() == [12]
        assert all((each == 1).all() for each in others) == in_op


@pytest.mark.children
def test_a_cupy_graph_of_fifty_calls_needs_the_memory_of_two():
    pool, twice = cupy.get_default_memory_pool(), OPS["by_raw_kernel"]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = x = cupy.ones(4 << 20, "float32")
        twice(x), stream.synchronize()
        before = pool.total_bytes()
        stream.begin_capture()
        for _ in range(50):
            y = twice(y)
        graph = stream.end_capture()
        assert pool.total_bytes() - before <= 2 * x.nbytes
        x.fill(3)
        graph.launch()
        assert cupy.unique(y).tolist() == [3 * 2.0**50]


@pytest.mark.parametrize("name", ["by_raw_kernel", "by_numba", "by_triton"])
def test_reduce_overhead(name):
    calls = []
    body = globals()[name]
    twice = interop.op(out=like)(lambda *arguments: calls.append(body(*arguments)))
    twice.gradient(lambda upstream, x: twice(upstream))
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: twice(x.T.sin()).sum(), mode="reduce-overhead", fullgraph=True
    )
    for turn in range(8):
        x = torch.full((6, 4), float(turn), device="cuda", requires_grad=True)
        compiled(x).backward()
        assert torch.allclose(x.grad, 2 * x.cos())
    assert len(calls) <= 6, "the graphs are not replayed"
    torch._dynamo.reset()


@pytest.mark.children
def test_a_result_goes_to_another_process(tmp_path):
    (tmp_path / "send.py").write_text("""
import torch, torch.multiprocessing as mp
from support.ops import scale
def double(queue):
    queue.get().mul_(2).sum().item()
if __name__ == "__main__":
    context, result = mp.get_context("spawn"), scale(torch.ones(4, device="cuda"))
    queue = context.Queue()
    queue.put(result)
    child = context.Process(target=double, args=(queue,))
    child.start(), child.join()
    print(result.tolist())
""")
    result = process.python(tmp_path / "send.py")
    assert result.stdout == "[4.0, 4.0, 4.0, 4.0]\n", result.stderr


@pytest.mark.children
@pytest.mark.parametrize("library", ["cupy", "torch", "numba", "numba on a stream", "buffer"])
def test_an_extensions_kernel_on_any_array(library):
    x = MAKERS[library](BASE)
    result = extension.build(with_kernel=True).twice(x.T if library in ("cupy", "torch") else x)
    assert type(result) is type(x) and numpy.sum(values(result)) == 2 * BASE.sum()
