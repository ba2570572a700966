"""Promise 6 with the real libraries: their captures, and their arrays at exit."""

import contextlib
import gc
import sys
import threading

import pytest
from support import cuda, process
from support.cuda import SIZE, RawStream
from support.libraries import cupy, torch
from support.resources import Recording
from support.threads import eventually, on_new_thread

import interop

threads = pytest.mark.parametrize(
    "run", [lambda work: work(), on_new_thread], ids=["own", "loader"]
)


class Garbage:
    """Unreachable blocks of each sort, which only an explicit collection will find."""

    def __init__(self, capturing=None):
        self.mr = Recording(interop.DeviceMemoryResource())
        self.native = interop.TrackingResource(interop.DeviceMemoryResource())
        self._stream, self._kept = interop.Stream(), []
        for mr in (self.mr, self.native):
            plain, fenced, exported = (mr.allocate(33 << 20, stream=self._stream) for _ in range(3))
            fenced.record_stream(RawStream())
            self._kept += [plain, fenced, exported.to_torch(stream=capturing)]
        self._kept += [interop.wrap(cupy.ones(8)).to_torch(), interop.wrap(torch.ones(8).cuda())]
        cuda.sync()

    def collect(self):
        self._kept.append(self._kept)
        self._kept = []
        gc.collect()
        interop.empty(SIZE, "uint8", stream=self._stream).close()  # a call that would fence
        assert not self.mr.freed and self.native.live_bytes

    def check_freed_once(self):
        interop.drain()
        assert len({ptr for ptr, *_ in self.mr.freed}) == len(self.mr.freed) == 3
        assert self.native.live_bytes == 0


@threads
def test_collection_during_a_torch_capture(run):
    stream, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    garbage = Garbage(stream)
    with cuda.torch_capture(graph, stream=stream):
        x += 1
        run(garbage.collect)
        x += 1
    for _ in range(3):
        graph.replay()
    assert x.tolist() == [6] * 8
    garbage.check_freed_once()


@threads
@pytest.mark.parametrize("non_blocking", [False, True])
def test_collection_during_a_cupy_capture(run, non_blocking):
    stream, x, garbage = cupy.cuda.Stream(non_blocking=non_blocking), cupy.zeros(8), Garbage()
    x += 0
    cuda.sync()
    # Another thread cannot see this thread's non-blocking stream.
    unseen = non_blocking and run is on_new_thread
    with interop.defer_cleanup() if unseen else contextlib.nullcontext(), stream:
        stream.begin_capture(int(cuda.driver_capture_mode()))
        try:
            x += 1
            run(garbage.collect)
        finally:
            graph = stream.end_capture()
        for _ in range(3):
            graph.launch()
        assert x.tolist() == [3] * 8
    garbage.check_freed_once()


during_capture = []


@torch.library.custom_op("interop_tests::increment", mutates_args=())
def increment(x: torch.Tensor) -> torch.Tensor:
    if torch.cuda.is_current_stream_capturing():
        during_capture.pop()()
    return x + 1


increment.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@threads
def test_collection_during_a_compiled_capture(run):
    torch.compiler.reset()
    garbage = Garbage()
    during_capture.append(lambda: run(garbage.collect))
    compiled = torch.compile(lambda x: increment(x), mode="reduce-overhead")
    for value in range(4):
        assert compiled(torch.full((8,), float(value), device="cuda")).tolist() == [value + 1] * 8
    assert not during_capture
    garbage.check_freed_once()


def test_a_loader_that_fences_while_captures_begin_and_end():
    stop, x, rounds = threading.Event(), torch.zeros(8, device="cuda"), []
    own, stream = interop.Stream(), torch.cuda.Stream()

    def load():
        while not stop.wait(0):
            interop.empty(SIZE, "uint8", stream=own).__dlpack__(stream=-1)
            interop.drain()
            rounds.append(1)

    loader, interval = threading.Thread(target=load), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)  # so that the two meet at many more places
    loader.start()
    try:
        for _ in range(60):
            graph = torch.cuda.CUDAGraph()
            with cuda.torch_capture(graph, stream=stream):
                x += 1
            graph.replay()
    finally:
        stop.set()
        loader.join()
        sys.setswitchinterval(interval)
    assert x.tolist() == [60] * 8 and len(rounds) > 60


@pytest.mark.parametrize("route", [interop.Buffer.to_torch, torch.from_dlpack, torch.as_tensor])
@pytest.mark.parametrize("made_inside", [False, True])
def test_memory_in_a_torch_capture_outlives_the_graph(route, made_inside):
    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    stream, graph, out = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    buffer = None if made_inside else interop.empty(8, "float32", stream=stream, mr=mr)
    with cuda.torch_capture(graph, stream=stream):
        tensor = route(buffer or interop.empty(8, "float32", stream=stream, mr=mr))
        out += tensor.fill_(2)
        del tensor, buffer
    interop.drain()
    neighbour = interop.empty(8, "float32", stream=stream)
    neighbour.fill(-1)
    graph.replay()
    graph.replay()
    assert out.tolist() == [4] * 8 and neighbour.to_torch().tolist() == [-1] * 8
    assert mr.live_bytes == 32
    del graph
    assert eventually(lambda: mr.live_bytes == 0, interop.drain)


@pytest.mark.parametrize("route", [interop.Buffer.to_cupy, cupy.from_dlpack, cupy.asarray])
def test_a_wrapped_array_in_a_cupy_capture_outlives_the_graph(route):
    stream, out = cupy.cuda.Stream(non_blocking=True), cupy.zeros(8, "float32")
    buffer = interop.wrap(torch.full((8,), 2.0, device="cuda"))
    out += out
    cuda.sync()
    with stream:
        stream.begin_capture()
        out += route(buffer)
        del buffer
        graph = stream.end_capture()
        interop.drain()
        neighbours = [torch.full((8,), -1.0, device="cuda") for _ in range(4)]
        cuda.sync()
        graph.launch()
        assert out.tolist() == [2] * 8 and neighbours


def test_a_long_chain_of_round_trips_unwinds():
    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    array = mr.allocate(8).to_cupy()
    for _ in range(100_000):
        array = interop.wrap(interop.wrap(array).to_torch()).to_cupy()
    del array
    interop.drain()
    assert mr.live_bytes == 0


@pytest.mark.children
def test_exit_is_clean_200_times():
    program = """
        import threading, time
        import cupy, torch, interop
        from support.process import run_in_forks
        from support.resources import Recording

        def holdings():
            stream = interop.Stream()
            ours = Recording(interop.DeviceMemoryResource()).allocate(64, stream=stream)
            buffers = [ours, *map(interop.wrap, (cupy.empty(8), torch.empty(8, device="cuda")))]
            exports = (cupy.from_dlpack, cupy.asarray, torch.from_dlpack, torch.as_tensor,
                       interop.Buffer.__dlpack__)
            return [export(buffer) for buffer in buffers for export in exports]

        def daemon(kept, started):
            mr = Recording(interop.DeviceMemoryResource())
            while True:
                mr.allocate(64).__dlpack__(stream=-1)
                interop.drain()
                started.set()

        def main():
            global kept
            kept, cycle, started = holdings(), holdings(), threading.Event()
            cycle.append(cycle)
            threading.Thread(target=daemon, args=(holdings(), started), daemon=True).start()
            started.wait()

        run_in_forks(main, times=200, at_once=8)
    """
    # One thread, so that Python has no reason to warn of the fork.
    output = process.run(program, OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    assert output == "200 clean exits\n"


@pytest.mark.children
def test_the_same_in_global_mode_where_jax_has_not_run():
    chosen = "collection_during_a_torch or collection_during_a_cupy or loader_that_fences"
    result = process.python("-m", "pytest", "-q", __file__, "-k", chosen, JAX_PLATFORMS="cpu")
    assert "7 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.children
@pytest.mark.parametrize(
    "mode", ["thread_local", pytest.param("global", marks=pytest.mark.control)]
)
def test_jax_ends_a_global_capture_without_interop(mode):
    program = f"""
        import os, time, jax.numpy as jnp, torch
        jnp.ones(4).block_until_ready()
        x = torch.ones(4, device="cuda") + 1
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode={mode!r}):
                time.sleep(6)
                x + 1
        except RuntimeError:
            print("lost", end="", flush=True)
        os._exit(0)
    """
    assert process.run(program, quiet=False) == "lost" * (mode == "global")
