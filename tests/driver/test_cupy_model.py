"""Promise 7 for CuPy's arrays, on the model of CuPy in tests/support/models."""

import functools

import pytest
from support import process, sim

pytestmark = [pytest.mark.children, pytest.mark.sim]

PRELUDE = f"""
import sys; sys.path.insert(0, {str(sim.ROOT / "tests/support/models")!r})
import gc, threading, time, weakref
import interop, cupy, numpy, pytest
from support import cuda, sim
from support.cuda import SIZE, Latch
from support.threads import eventually
sim.load(), cuda.prepare()
pool, BLOCK = cupy.get_default_memory_pool(), 32 << 20

def hand_over(array, stream=None):
    interop.wrap(array).to_cupy(stream=stream)

def installed():
    interop.install(mr := interop.TrackingResource(interop.DeviceMemoryResource()), libraries=["cupy"])
    return mr
"""


run = functools.partial(process.run, PRELUDE)


@pytest.mark.parametrize("install", ["", "installed()"])
@pytest.mark.parametrize("kept", ["array", "view", "nothing"])
def test_an_array_wrapped_under_another_stream_is_not_reused_early(install, kept):
    run(f"""
        {install}
        home, other = cupy.cuda.Stream(), cupy.cuda.Stream()
        with home:
            arrays = [cupy.empty(SIZE)]
        address = arrays[0].data.ptr
        cuda.write(home, address, 1), cuda.sync()
        kept = {{"array": arrays[0], "view": arrays[0].view(), "nothing": None}}[{kept!r}]
        with other, Latch(other):
            buffer = interop.wrap(arrays.pop())
            seen = cuda.read(other, address)
            del buffer, kept
            with home:
                again = cupy.empty(SIZE)
            cuda.write(home, again.data.ptr, 2), cuda.sync(home)
        cuda.sync()
        assert (seen == 1).all()
    """)


@pytest.mark.parametrize("install", ["", "installed()"])
def test_a_consumer_on_another_stream_keeps_the_memory_from_reuse(install):
    run(f"""
        {install}
        array, consumer = cupy.empty(SIZE), interop.Stream()
        cuda.write(1, array.data.ptr, 1), cuda.sync()
        with Latch(consumer):
            taken = interop.wrap(array).to_cupy(stream=consumer)
            seen = cuda.read(consumer, array.data.ptr)
            del taken, array
            cuda.write(1, cupy.empty(SIZE).data.ptr, 2), cuda.sync(1)
        cuda.sync()
        assert (seen == 1).all()
    """)


@pytest.mark.parametrize("stream", ["cupy.cuda.Stream.null", "cupy.cuda.Stream()"])
def test_a_loop_on_one_stream_takes_no_more_memory_however_slow_its_step(stream):
    run(f"""
        with {stream} as stream, Latch(stream.ptr or 1):
            for _ in range(8):
                hand_over(cupy.empty(BLOCK))
            assert pool.total == BLOCK and pool.used == 0
    """)


REJOIN = """
    def read_and_refill(make, kept, consumer, share=lambda array, on: interop.wrap(array).__dlpack__(stream=on)):
        \"\"\"Whether the default stream waited for the reader.\"\"\"
        arrays = [make()]
        address, kept = arrays[0].data.ptr, kept(arrays[0])
        cuda.write(1, address, 1), cuda.sync()
        with Latch(consumer):
            taken = share(arrays.pop(), cuda.handle_of(consumer))
            seen = cuda.read(consumer, address)
            del taken
            if kept is not None:
                cuda.write(1, address, 9)
            has_waited = not cuda.becomes_idle(1, 0.05)
        cuda.sync()
        assert seen[0] == (1 if has_waited or kept is None else 9)
        return has_waited
    new, itself = lambda: cupy.empty(SIZE), lambda array: array
"""


@pytest.mark.parametrize("install", ["", "installed()"])
@pytest.mark.parametrize("consumer", ["interop.Stream()", "cuda.RawStream()"])
def test_the_default_stream_waits_for_a_consumer_while_the_program_has_the_source(
    install, consumer
):
    run(f"""{REJOIN}
    {install}
    assert read_and_refill(new, itself, {consumer})
    assert read_and_refill(new, cupy.ndarray.view, {consumer})
    assert not read_and_refill(new, lambda _: None, {consumer})
    """)


@pytest.mark.control
@pytest.mark.parametrize(
    "share",
    [
        "interop.wrap(array).to_cupy(stream=on)",
        "interop.wrap(array, stream=on).__dlpack__(stream=on)",
    ],
)
def test_a_program_that_names_a_stream_keeps_its_overlap(share):
    program = f"""{REJOIN}
    assert not read_and_refill(new, itself, interop.Stream(), lambda array, on: {share})
    assert "race" in sim.take_violations()
    """
    run(program, quiet=False)


@pytest.mark.parametrize("install", ["", "installed()"])
@pytest.mark.parametrize("again", ["array", "array.view()"])
def test_a_released_arrays_work_counts_once_and_not_for_good(install, again):
    run(f"""
        {install}
        array, old, new = cupy.empty(SIZE), cupy.cuda.Stream(), interop.Stream()
        cuda.sync()
        with Latch(old):
            with old:
                hand_over(array)
            cuda.write(old, array.data.ptr, 7)
            hand_over({again}, new)
            seen = cuda.read(new, array.data.ptr)
        cuda.sync()
        assert (seen == 7).all()
        with old:
            hand_over(array)
        cuda.sync(), hand_over({again}, new), new.sync()
        with Latch(old):
            hand_over({again}, new), new.sync()
    """)


def test_many_live_arrays_all_come_back():
    run("""
        arrays, stream = [cupy.empty(8) for _ in range(2000)], cupy.cuda.Stream()
        for array in arrays + arrays:
            buffers = [interop.wrap(array), interop.wrap(array)]
            with stream:
                hand_over(array)
        del array, buffers, arrays
        assert pool.used == 0
    """)


def test_an_array_that_someone_watches_lives_until_its_work_is_done():
    run("""
        with cupy.cuda.Stream() as stream, Latch(stream):
            alive = weakref.ref(array := cupy.empty(SIZE))
            hand_over(array)
            del array
            assert alive() is not None
        assert eventually(lambda: alive() is None)
    """)


LOOP = """
    consumer = interop.Stream() if {elsewhere} else 1
    for _ in range(12):
        array = cupy.empty(BLOCK)
        Latch(consumer, patience=0.03)
        buffer = interop.wrap(array)
        buffer.__dlpack__(stream={handle})
        del {order}
    cuda.sync()
"""
loops = pytest.mark.parametrize(
    "loop",
    [
        LOOP.format(elsewhere=elsewhere, handle=handle, order=order)
        for elsewhere, handle in ((False, 1), (False, -1), (True, "consumer.handle"))
        for order in ("array, buffer", "buffer, array")
    ],
    ids=[
        f"{way}, {first} first"
        for way in ("one stream", "fence", "two")
        for first in ("array", "buffer")
    ],
)


@loops
def test_its_own_pool_grows_by_two_blocks_at_most(loop):
    run(loop + "    assert pool.total <= 3 * BLOCK, pool.total / BLOCK")


@loops
def test_our_pool_grows_by_one_block_at_most(loop):
    run(
        "    mr = installed()"
        + loop
        + "    assert mr.peak_bytes <= 2 * BLOCK, mr.peak_bytes / BLOCK"
    )


@pytest.mark.parametrize("install", ["", "installed()"])
def test_a_stuck_consumer_holds_up_neither_the_next_batch_nor_the_program(install):
    run(f"""
        import warnings
        {install}
        upload, consumer = cupy.cuda.Stream(), interop.Stream()
        with warnings.catch_warnings(record=True) as warned, upload, Latch(consumer):
            warnings.simplefilter("always")
            for number in range(5):
                batch = [cupy.empty(size) for size in (BLOCK, BLOCK, BLOCK, 1024)]
                [interop.wrap(array).to_cupy(stream=consumer) for array in batch]
                del batch
                cuda.sync(upload)
                assert len(warned) == (number >= 2), (number, warned)
    """)


def test_live_arrays_never_stall_however_large():
    run("""
        arrays, consumer = [cupy.empty(BLOCK) for _ in range(4)], interop.Stream()
        with Latch(consumer):
            for array in arrays * 5:
                hand_over(array, consumer)
    """)


def test_a_graph_reuses_its_own_temporaries():
    run("""
        mr, stream = installed(), cupy.cuda.Stream()
        with stream:
            stream.begin_capture()
            for _ in range(25):
                y = cupy.empty(SIZE)
                hand_over(y)
                cuda.write(stream, y.data.ptr, 1)
            graph = stream.end_capture()
            del y
            assert mr.live_bytes == 2 * SIZE
            graph.replay(), cuda.sync(), graph.destroy()
        assert eventually(lambda: not interop._native.unreturned())
    """)


def test_short_lived_streams_do_not_each_keep_a_cache():
    run("""
        installed()
        for _ in range(50):
            with cupy.cuda.Stream():
                cupy.empty(16 << 20)
        assert interop._native.cache_bytes(0) <= 32 << 20 and sim.count("streams") < 5
    """)


def test_a_stream_that_we_kept_alive_ends_harmlessly_during_a_capture():
    run("""
        class Tidy(cupy.cuda.Stream):
            def __del__(self):  # as a Numba stream's end does
                ended.append(cuda.driver.cuEventQuery(event))

        ended, event = [], cuda.call("cuEventCreate", 2)
        with Tidy():
            interop.empty(SIZE, "uint8", stream=cupy.cuda.get_current_stream().ptr)
        with cuda.Graph(capturing := interop.Stream()):
            interop.empty(SIZE, "uint8", stream=interop.Stream())
            assert eventually(lambda: ended)
    """)


def test_a_loader_fences_while_captures_begin_and_end():
    run("""
        sys.setswitchinterval(1e-5)
        stop, own, rounds = threading.Event(), interop.Stream(), []

        def load():
            while not stop.is_set():
                interop.empty(SIZE, "uint8", stream=own).__dlpack__(stream=-1)
                rounds.append(interop.drain())

        (loader := threading.Thread(target=load, daemon=True)).start()
        while len(rounds) < 3000:
            stream = cupy.cuda.Stream()  # which interop is never shown
            stream.begin_capture()
            stream.end_capture().destroy()
        stop.set(), loader.join()
    """)


def test_cupy_13_which_has_no_stream_protocol():
    program = """
        with cupy.cuda.Stream() as stream:
            assert interop.zeros(8, "uint8").__cuda_array_interface__["shape"] == (8,)
            assert interop.wrap(cupy.empty(8)).deallocation_stream.handle == stream.ptr
        assert interop.empty(8, "uint8", stream=stream).deallocation_stream.handle == stream.ptr
        ours = interop.Stream()
        assert ours.to_cupy().ptr == ours.handle
    """
    run(program, CUPY_MODEL="13.6.0")


def test_an_older_cupy_is_refused_by_name():
    program = """
        with pytest.raises(ImportError, match="needs CuPy 13 or newer, not 12.3.0"):
            interop.wrap(cupy.empty(8))
    """
    run(program, CUPY_MODEL="12.3.0", quiet=False)


@pytest.mark.parametrize("in_op", [True, pytest.param(False, marks=pytest.mark.control)])
def test_an_ops_temporaries_stay_with_another_librarys_graph(in_op):
    run(f"""
        stream, addresses = interop.Stream(), []
        x = interop.empty(SIZE, "uint8", stream=stream)

        def body(stream, _x):
            for _ in range(8):
                temporary = cupy.empty(SIZE)
                addresses.append(temporary.data.ptr)
                cuda.write(stream, temporary.data.ptr, 9)

        with stream.to_cupy():
            cupy.empty(SIZE), cupy.empty(SIZE)
        with interop.defer_cleanup(), cuda.Graph(stream) as graph, stream.to_cupy():
            interop.op(out=None)(body)(x) if {in_op} else body(stream, x)
        with stream.to_cupy():
            later = [cupy.empty(SIZE) for _ in range(2)] + [interop.empty(SIZE, 'uint8', stream=stream)]
        addresses_now = [interop.wrap(each, stream=stream).handle for each in later]
        for address in addresses_now:
            cuda.write(stream, address, 1)
        cuda.sync(), graph.replay()
        seen = [cuda.read(stream, address) for address in addresses_now]
        cuda.sync()
        assert all((each == 1).all() for each in seen) == {in_op}
        assert len(set(addresses)) <= 2, addresses
    """)
