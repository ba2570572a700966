"""Promise 7 with the real libraries, each beside the libraries' own hand-over. None calls drain()."""

import functools

import pytest
from support import cuda, process
from support.cuda import SIZE, Latch
from support.libraries import cupy, jax, torch
from support.threads import eventually, on_new_thread

import interop

ways = pytest.mark.parametrize("way", ["alone", "on torch's", "on ours", "all on ours"])


PRELUDE = "from support.handovers import *"
run = functools.partial(process.run, PRELUDE, quiet=False, CUDA_DEVICE_MAX_CONNECTIONS="8")


@pytest.mark.children
@ways
def test_the_peak_of_a_loop_on_one_stream_and_under_a_cap(way):
    program = """
        from support.threads import on_new_thread
        wrong = []
        for owner, consumer in PAIRS:
            plain, ours = (peak_blocks(owner, consumer, mode) for mode in (False, True))
            print("one stream", owner, consumer, plain, ours)
            # CuPy's pool and JAX's do not say which stream they free on.
            if ours > plain + (2 if pool_of(owner) in ("cupy", "jax") else 1):
                wrong.append((owner, consumer, plain, ours))

        streams = {"cupy": cupy.cuda.Stream(non_blocking=True), "torch": torch.cuda.Stream(),
                   "numba": interop.Stream(), "jax": interop.Stream()}
        for owner, consumer in PAIRS:
            ours = peak_blocks(owner, consumer, True, streams[consumer], cap=3)
            print("another stream", owner, consumer, ours)
            if ours > 3:
                wrong.append((owner, consumer, "capped", ours))

        def back_at_once(owner, consumer):
            cuda.prepare()
            level, taken = live_bytes(owner), export(MAKE[owner](), consumer)
            cuda.sync()
            del taken
            return live_bytes(owner) < level + BLOCK // 2

        for owner, consumer in PAIRS:
            # The other two need a fence, which a deleter never takes.
            if consumer in ("cupy", "torch") and not on_new_thread(back_at_once, owner, consumer):
                wrong.append((owner, consumer, "on a worker"))
        assert not wrong, wrong
    """
    print(run(f"start({way!r})", program))


@pytest.mark.children
@ways
def test_short_lived_streams_and_graphs_take_what_they_do_in_cupy(way):
    program = """
        def reserved():
            if pool_of("cupy") == "ours":
                report = interop.report()
                return sum(s.live + s.held for s in report.shares) + sum(report.cached.values())
            return torch.cuda.memory_reserved() + cupy.get_default_memory_pool().total_bytes()

        is_control = pool_of("cupy") == "cupy"
        cupy.ones(8, "float32") * 1 + 1
        for _ in range(200):
            with cupy.cuda.Stream(non_blocking=True) as stream:
                cupy.ones(4 << 20, "float32")
                stream.synchronize()
        print("streams", reserved() >> 20)
        # CuPy's own pool keeps a block for each handle that the driver happens to give out.
        assert reserved() <= (800 if is_control else 128) << 20

        del stream
        empty_caches(), interop.default_resource().trim()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = y = cupy.ones(4 << 20, "float32")
            stream.begin_capture()
            for _ in range(25):
                y = y * 1 + 1
            graph = stream.end_capture()
            taken = sum(s.live for s in interop.report().shares) if not is_control else cupy.get_default_memory_pool().total_bytes()
            print("graph", taken >> 20)
            graph.launch(), graph.launch()
            assert taken >> 20 <= 64 and (y == 26).all()
    """
    print(run(f"start({way!r})", program))


@pytest.mark.children
@ways
def test_a_stuck_consumer_holds_up_neither_the_next_batch_nor_the_program(way):
    program = """
        import warnings
        upload = cupy.cuda.Stream(non_blocking=True)
        compute = cuda.independent(torch.cuda.Stream, upload)

        def batch():
            with upload, torch.cuda.stream(compute):
                arrays = [cupy.zeros(size, "uint8") for size in (BLOCK, BLOCK, BLOCK, 1024)]
                return [interop.wrap(array).to_torch() for array in arrays]

        [batch() for _ in range(6)], cuda.sync(), interop.drain()
        time.sleep(0.05)
        with warnings.catch_warnings(record=True) as warned, cuda.Latch(compute, patience=10):
            warnings.simplefilter("always")
            for number in range(5):
                batch()
                upload.synchronize()
                assert len(warned) == (number >= 2), (number, warned)
    """
    print(run(f"start({way!r})", program))


@pytest.mark.children
@pytest.mark.whole_card
@pytest.mark.parametrize("use", ["none", "its own stream", "another stream", "an unknown stream"])
def test_most_of_the_card_passes_to_another_librarys_pool_at_once(use):
    program = f"""
        import cupy, torch, interop
        from support import cuda
        cuda.prepare()
        size = int(0.55 * torch.cuda.mem_get_info()[0])
        stream = {{"another stream": interop.Stream(), "an unknown stream": cuda.RawStream()}}.get({use!r}, 1)
        for take in (lambda: cupy.empty(size, "uint8"), lambda: torch.empty(size, dtype=torch.uint8, device="cuda")):
            buffer = interop.empty(size, "uint8")
            if {use!r} != "none":
                tensor = buffer.to_torch(stream=stream)
                cuda.Latch(stream, patience=0.1)
                del buffer, tensor
            buffer = None
            take()
            cupy.get_default_memory_pool().free_all_blocks(), torch.cuda.empty_cache()
    """
    process.run(program)


@pytest.mark.children
@pytest.mark.parametrize("settings", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_torchs_other_allocators_serve_short_lived_streams(settings):
    program = """
        import cupy, torch, interop
        interop.install()
        for value in range(100):
            with cupy.cuda.Stream(non_blocking=True):
                tensor = interop.wrap(cupy.full(4 << 20, value, "int32")).to_torch()
            assert interop.wrap(tensor.clone()).to_cupy()[-1] == value
        assert torch.cuda.memory_reserved() < 300 << 20
        del tensor
        torch.cuda.empty_cache()
    """
    process.run(program, PYTORCH_ALLOC_CONF=settings, PYTORCH_CUDA_ALLOC_CONF=settings, quiet=False)


@pytest.mark.children
def test_torch_on_our_pool_recovers_memory_whose_owner_is_only_queued():
    program = """
        mr = interop.LimitResource(interop.DeviceMemoryResource(), BLOCK * 3 // 2)
        interop.install(mr, libraries=["cupy", "numba", "torch"])
        consumer = interop.Stream()
        for _ in range(6):
            tensor = MAKE["torch"]()
            cuda.Latch(consumer, patience=0.02)
            interop.wrap(tensor.__dlpack__(), stream=1).to_cupy(stream=consumer)
            del tensor
    """
    print(run("start('all on ours')", program))


def test_cupys_pool_gets_held_blocks_back_before_it_gives_up():
    pool, consumer = cupy.cuda.MemoryPool(), interop.Stream()
    pool.set_limit(3 << 19)
    with cupy.cuda.using_allocator(pool.malloc):
        for _ in range(4):
            array = cupy.empty(1 << 20, "uint8")
            latch = Latch(consumer, patience=0.02)
            interop.wrap(array).to_torch(stream=consumer)
            del array
        cupy.empty(1 << 20, "uint8")
    assert latch.timed_out


@pytest.mark.children
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("run", [lambda work: work(), on_new_thread], ids=["main", "worker"])
def test_jax_can_donate_an_array_straight_after_its_hand_over(ours, run):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)

    def train():
        x = step(jax.numpy.zeros(1024))
        for _ in range(20):
            t = interop.wrap(x).to_torch() if ours else torch.from_dlpack(x)
            t.sum().item()
            del t
            y = step(x)
            assert x.is_deleted()
            x = y
        return float(x[0])

    assert run(train) == 21


MAKERS = {
    "torch": (
        lambda: torch.cuda.stream(torch.cuda.Stream()),
        lambda: torch.empty(SIZE, dtype=torch.uint8, device="cuda"),
    ),
    "cupy": (lambda: cupy.cuda.Stream(non_blocking=True), lambda: cupy.empty(SIZE, "uint8")),
}


@pytest.mark.parametrize("owner", MAKERS)
@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("ours", [pytest.param(False, marks=pytest.mark.control), True])
def test_an_array_made_on_one_stream_and_wrapped_under_another(owner, kept, ours):
    def handle():
        return (
            torch.cuda.current_stream().cuda_stream
            if owner == "torch"
            else cupy.cuda.get_current_stream().ptr
        )

    scope, make = MAKERS[owner]
    while True:
        with (home := scope()):
            made_on = handle()
            [make() for _ in range(2)]
        with (other := scope()):
            used_on = handle()
        if cuda.are_independent(used_on, made_on):
            break
    with home:
        arrays = [make()]
    address = arrays[0].data_ptr() if owner == "torch" else arrays[0].data.ptr
    cuda.write(made_on, address, 1), cuda.sync()
    with Latch(used_on):
        with other:
            for _ in range(2 * ours):
                buffer = interop.wrap(arrays[0] if kept else arrays[0][:])
                del buffer
        seen = cuda.read(used_on, address)
        arrays.clear()
        with home:
            again = [make() for _ in range(2)]
        for array in again:
            cuda.write(made_on, array.data_ptr() if owner == "torch" else array.data.ptr, 2)
        cuda.sync(made_on)
    cuda.sync()
    assert (seen == (1 if ours else 2)).all()


@pytest.mark.parametrize("ours", [pytest.param(False, marks=pytest.mark.control), True])
def test_a_tensor_whose_storage_was_given_new_memory_at_the_same_address(ours):
    hand_over = (lambda t: interop.wrap(t).to_cupy()) if ours else cupy.from_dlpack
    size = 48 << 20
    torch.cuda.empty_cache()
    home = cuda.independent(torch.cuda.Stream, 1)
    with torch.cuda.stream(home):
        tensor = torch.ones(size, dtype=torch.uint8, device="cuda")
    address = tensor.data_ptr()
    hand_over(tensor)
    with torch.cuda.stream(home):
        tensor.untyped_storage().resize_(0)  # as FSDP does
        cuda.sync()
        tensor.untyped_storage().resize_(size)
        tensor.fill_(1)
    cuda.sync()
    assert tensor.data_ptr() == address
    with Latch(1):
        seen = cuda.read(1, hand_over(tensor).data.ptr)
        del tensor
        with torch.cuda.stream(home):
            again = torch.empty(size, dtype=torch.uint8, device="cuda")
        cuda.write(home, again.data_ptr(), 9), cuda.sync(home)
    cuda.sync()
    assert (seen == (1 if ours else 9)).all()


def test_a_tensor_on_memory_that_torch_only_imported_is_held():
    consumer, pool = torch.cuda.Stream(), cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        tensor = torch.from_dlpack(cupy.empty(SIZE, "uint8"))
    with Latch(consumer):
        interop.wrap(tensor).to_cupy(stream=consumer)
        del tensor
        assert pool.used_bytes() == SIZE
    assert eventually(lambda: not pool.used_bytes())


@pytest.mark.parametrize("move", [torch.nn.Module.half, torch.nn.Module.cpu])
def test_a_buffer_outlives_its_parameters_move(move):
    module = torch.nn.Linear(256, 256, device="cuda")
    with torch.no_grad():
        buffer = interop.wrap(module.weight.fill_(3))
    move(module)
    neighbours = [torch.zeros(256, 256, device="cuda") for _ in range(8)]
    assert neighbours and (buffer.to_cupy() == 3).all()


def test_a_torch_graph_reuses_the_temporaries_that_it_wraps():
    def taken(hand_over):
        x, graph, stream = (
            torch.ones(4 << 20, device="cuda"),
            torch.cuda.CUDAGraph(),
            torch.cuda.Stream(),
        )
        cupy.ones(1, "float32").__iadd__(1)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with cuda.torch_capture(graph, stream=stream), cupy.cuda.Stream.from_external(stream):
            for _ in range(25):
                x = x + 1
                hand_over(x).__iadd__(1)
        return torch.cuda.max_memory_allocated() - before

    assert taken(lambda x: interop.wrap(x).to_cupy()) <= taken(cupy.from_dlpack)


@torch.library.custom_op("interop_tests::through_cupy", mutates_args=())
def through_cupy(x: torch.Tensor) -> torch.Tensor:
    temporary = x + 1
    with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
        interop.wrap(temporary).to_cupy().__imul__(2)
    return temporary + 1


through_cupy.register_fake(torch.empty_like)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_compiled_graph_may_wrap_its_temporaries_and_we_its_results():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: through_cupy(x), mode="reduce-overhead")
    for value in range(5):
        result = compiled(torch.full((8,), float(value), device="cuda"))
        assert interop.wrap(result).to_cupy().tolist() == [2 * value + 3] * 8
        del result


@pytest.mark.children
def test_no_ctrl_c_is_lost_in_a_loop_of_cupy_arrays():
    program = """
        import os, signal, threading, time
        import cupy, torch, interop
        interop.install()
        cupy.empty(8)
        for press in range(300):
            timer = threading.Timer(0.002, os.kill, (os.getpid(), signal.SIGINT))
            deadline = time.monotonic() + 5
            try:
                timer.start()
                while time.monotonic() < deadline:
                    cupy.empty(8)
                raise SystemExit(f"press {press} was lost")
            except KeyboardInterrupt:
                pass
        interop.drain()
        print(torch.cuda.memory_allocated())
    """
    assert process.run(program) == "0\n"
