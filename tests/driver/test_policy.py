"""Promises 9 and 10: waits that save memory cost no overlap, and never hang a program."""

import gc
import os
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import cuda, process, sim
from support.cuda import SIZE, Latch, RawStream
from support.dlpack import Consumer, Producer
from support.resources import Cai, Recording
from support.threads import eventually, on_new_thread

import interop
from interop import _native

BLOCK = 32 << 20
GAVE_UP = "interop waited a second"
pytestmark = pytest.mark.filterwarnings(f"error:{GAVE_UP}")


class Source:
    """Makes foreign arrays on one stream, and hands them to another."""

    def __init__(self):
        self.producer, self.consumer = cuda.independent_streams()
        # All at once, since the pool's growth could wait for a latch.
        self._whole = interop.empty(16 * BLOCK, "uint8", stream=self.producer)
        self._made = 0

    def array(self, size=BLOCK):
        start, self._made = self._made % 16 * BLOCK, self._made + 1
        return Cai(self._whole[start : start + size], stream=self.producer.handle)

    def take(self, array):
        buffer = interop.wrap(array)
        buffer.record_stream(self.consumer)
        return buffer

    def steps_until_it_waits(self, step, most=8):
        """How many calls return while the consumer is stuck."""
        with Latch(self.consumer):
            for steps in range(most):
                try:
                    step()
                except RuntimeWarning:
                    return steps
        return most


BATCHES = [(BLOCK,), (BLOCK, 1024), (1024, BLOCK), (BLOCK,) * 4]
batches = pytest.mark.parametrize("sizes", BATCHES, ids=str)


@batches
@pytest.mark.parametrize("wrapped", ["together", "one at a time"])
def test_two_batches_may_wait_however_many_arrays_they_have(sizes, wrapped):
    source = Source()

    def step():
        arrays = [source.array(size) for size in sizes]
        if wrapped == "together":
            return [source.take(array) for array in arrays]
        for array in arrays:
            source.take(array)

    assert source.steps_until_it_waits(step) == 2


@batches
def test_so_may_batches_whose_arrays_are_replaced_one_by_one(sizes):
    source, batch = Source(), {}

    def step():
        for name, size in enumerate(sizes):
            batch[name] = source.take(source.array(size))

    # It waits as it wraps the first array after the second batch's large one has been replaced.
    assert source.steps_until_it_waits(step) == (2 if BLOCK in sizes[:-1] else 3)
    batch.clear()


def test_arrays_that_stay_are_part_of_no_batch():
    source = Source()
    weights = [source.array() for _ in range(6)]
    kept = [interop.wrap(each) for each in weights]

    def step():
        buffer = source.take(source.array())
        return buffer, [source.take(each) for each in weights]

    assert source.steps_until_it_waits(step) == 2 and kept


def test_a_large_batch_is_forgotten():
    source = Source()
    Latch(source.consumer, patience=0.05)
    [source.take(array) for array in [source.array() for _ in range(4)]]
    for _ in range(12):
        Latch(source.consumer, patience=0.01)
        source.take(source.array())
    cuda.sync(), interop.drain()
    assert source.steps_until_it_waits(lambda: source.take(source.array())) == 2


def test_a_wait_gives_up_with_one_warning_and_later_waits_again():
    source = Source()
    for _ in range(2):
        with warnings.catch_warnings(record=True) as warned, Latch(source.consumer):
            warnings.simplefilter("always")
            for _ in range(8):
                source.take(source.array())
            source.producer.sync()
        assert [str(each.message)[: len(GAVE_UP)] for each in warned] == [GAVE_UP]
        cuda.sync(), interop.drain()


@pytest.mark.parametrize("wait", ["wrap", "drain", "max_held_bytes"])
def test_ctrl_c_ends_a_wait_and_nothing_is_lost(wait):
    source = Source()
    first = source.array()
    alive = weakref.ref(first)
    with Latch(source.consumer):
        source.take(first)
        del first
        source.take(source.array())
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            if wait == "wrap":
                source.take(source.array())
            elif wait == "drain":
                interop.drain()
            else:
                interop.configure(max_held_bytes=0)
            time.sleep(0)
        assert alive() is not None
    assert eventually(lambda: alive() is None)


@pytest.mark.children
def test_rows_of_a_live_numba_array_count_for_nothing():
    pytest.importorskip("numba_cuda")
    program = f"""
        import warnings, interop
        from numba import cuda as numba
        from support import cuda
        cuda.prepare()
        warnings.simplefilter("error", RuntimeWarning)
        {{install}}
        tables = [numba.device_array((4, {BLOCK}), "uint8") for _ in range(3)]
        with cuda.Latch(stuck := cuda.RawStream()):
            for row in range(4):
                for table in tables:
                    interop.wrap(table[row])
        cuda.sync(), interop.drain()
        tables = [numba.device_array((2, {BLOCK}), "uint8") for _ in range(12)]
        with cuda.Latch(stuck), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            while tables:
                interop.wrap(tables.pop()[0])
        assert len(warned) == 1, warned
    """
    for install in ("", 'interop.install(libraries=["numba"])'):
        process.run(program.format(install=install), quiet=False)


@pytest.mark.parametrize("size", [SIZE, BLOCK])
def test_only_a_large_array_has_its_fence_taken_as_it_is_dropped(size):
    array = Cai(interop.empty(size, "uint8"), stream=1)
    alive, buffer = weakref.ref(array), interop.wrap(array)
    buffer.record_stream(RawStream())
    del array
    cuda.sync()
    del buffer
    assert (alive() is None) == (size == BLOCK)


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
@pytest.mark.parametrize("run", [lambda work: work(), on_new_thread], ids=["main", "worker"])
def test_a_tensor_of_a_live_array_is_deleted_before_the_programs_wait_returns(kind, run):
    """JAX cannot donate an array while one exists."""

    def work():
        cuda.prepare()
        memory, consumer = interop.empty(SIZE, "uint8"), kind()
        array = Producer(np.zeros(1), (8,), data=memory.handle, device_type=2)
        buffer = interop.wrap(array.capsule(), stream=1)
        _native.set_witness(buffer, array)
        buffer.record_stream(consumer)
        with Latch(consumer):
            del buffer
            assert not eventually(lambda: array.deleted, seconds=0.05)
        cuda.sync(consumer if kind is interop.Stream else None)
        return array.deleted

    assert run(work) == 1


def test_the_stream_waits_a_moment_for_a_slow_deleter():
    """A busy machine can make it outlast that moment, so one turn in several is enough."""

    class Slow(Producer):
        def _delete(self, managed):
            time.sleep(0.005)
            super()._delete(managed)

    def is_deleted_in_time():
        memory, consumer = interop.empty(SIZE, "uint8"), interop.Stream()
        array = Slow(np.zeros(1), (8,), data=memory.handle, device_type=2)
        buffer = interop.wrap(array.capsule(), stream=1)
        _native.set_witness(buffer, array)
        buffer.record_stream(consumer)
        with Latch(consumer):
            del buffer
        cuda.sync(consumer)
        in_time = array.deleted
        assert eventually(lambda: array.deleted)
        return in_time

    assert any(is_deleted_in_time() for _ in range(8))


@pytest.mark.sim
@pytest.mark.parametrize("kind", [None, interop.Stream, RawStream])
@pytest.mark.parametrize("ends_in_deleter", [False, True])
def test_the_host_waits_for_a_free_that_the_gpu_cannot_do_without(kind, ends_in_deleter):
    size, stream = 3 << 30, kind() if kind else 1
    buffer = interop.empty(size, "uint8")
    buffer.record_stream(stream)
    consumer = Consumer(buffer.__dlpack__(stream=1)) if ends_in_deleter else None
    Latch(stream, patience=0.1)
    del buffer
    if consumer:
        consumer.delete()  # without the GIL, as torch does
    cuda.call("cuMemFree", cuda.call("cuMemAlloc", size))


@pytest.mark.sim
def test_but_not_for_one_that_it_can():
    with Latch(1):
        interop.empty(1 << 29, "uint8")
        assert sim.count("withheld") >= 1 << 29
    assert eventually(lambda: not sim.count("withheld"))


@pytest.mark.parametrize("wait", [interop.drain, lambda: _native.CaptureNotice().end()])
def test_a_wait_for_another_threads_cleanup_says_when_it_runs_out(wait):
    class Stuck(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            inside.set()
            let_go.wait(20)
            super().deallocate(ptr, size, stream=stream)

    mr, inside, let_go = Stuck(interop.DeviceMemoryResource()), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: mr.allocate(SIZE).close())
        inside.wait(10)
        try:
            with pytest.warns(interop.CleanupWarning, match="waited five seconds"):
                wait(), gc.collect()
        finally:
            let_go.set()


@pytest.mark.children
@pytest.mark.sim
def test_on_driver_535_a_hook_that_has_the_gil_can_wait_for_the_helpers_fence():
    program = """
        import ctypes, time, interop
        from support import cuda
        cuda.prepare()
        empty_cache = ctypes.PYFUNCTYPE(None)(interop._native.torch_hooks()["empty_cache"])
        buffer, reader = interop.empty(8, "uint8"), cuda.RawStream()
        buffer.record_stream(reader)
        latch = cuda.Latch(reader, patience=0.5)
        del buffer
        time.sleep(0.2)
        empty_cache()
        assert latch.timed_out
    """
    process.run(program, sim_flags=("-DSIM_CUDA_12_2",), timeout=60)
