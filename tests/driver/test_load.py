"""Many threads, buffers and streams."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from support import cuda, sim
from support.cuda import Latch, RawStream
from support.dlpack import Consumer
from support.resources import Cai

import interop
from interop import _native


def worker(seed, operations, mailbox, mr, streams):
    """Buffers pass between threads through `mailbox`, each with the byte that it holds."""
    rng, seen, done = random.Random(seed), np.empty(1, np.uint8), 0
    while done < operations:
        value, stream = rng.randrange(256), rng.choice(streams)
        buffer = mr.allocate(rng.choice((64, 512, 3000)), stream=stream)
        buffer.fill(value)
        mailbox.append((buffer.view(readonly=True), value))
        buffer.close()
        buffer, value = mailbox.pop(0)
        for _ in range(15):
            stream, choice = rng.choice(streams), rng.randrange(12)
            if choice == 0:
                Consumer(buffer.__dlpack__(stream=stream.handle, max_version=(1, 0))).delete()
            elif choice == 1:
                with buffer.use(stream):
                    pass
            elif choice == 2:
                buffer.set_deallocation_stream(stream)
            elif choice < 8:
                buffer = buffer.view(offset=1)
            else:
                buffer = interop.wrap(buffer)
        buffer.view(shape=1).copy_to(seen, stream=stream)
        assert seen[0] == value
        done += 20


def test_eight_threads_and_a_million_operations():
    mr = interop.LimitResource(interop.DeviceMemoryResource(), "1GiB")
    streams = [interop.Stream(), interop.Stream(), interop.Stream(), RawStream()]

    def run(operations):
        mailbox = []
        with ThreadPoolExecutor(8) as pool:
            jobs = [pool.submit(worker, n, operations // 8, mailbox, mr, streams) for n in range(8)]
        for job in jobs:
            job.result()
        return psutil.Process().memory_info().rss, _native.event_count()

    memory, events = run(100_000)
    later_memory, later_events = run(900_000)
    interop.drain()
    assert mr.live_bytes == 0
    # One small object for each of the 45,000 buffers would show.
    assert later_memory - memory < 4 << 20 and later_events - events < 64


@pytest.mark.sim
@pytest.mark.parametrize("state", ["live", "held", "fenced", "held on many streams"])
def test_ten_times_the_buffers_takes_no_more_driver_calls(state):
    def calls_with(count):
        stream = interop.Stream()
        readers = [interop.Stream() for _ in range(count // 20 if "many" in state else 1)]
        latches = [Latch(reader, patience=60) for reader in readers]
        buffers = [interop.empty(8, "uint8", stream=stream) for _ in range(count)]
        for index, buffer in enumerate(buffers):
            reader = readers[index % len(readers)]
            buffer.__dlpack__(stream=-1 if state == "fenced" else reader.handle)
        del buffer
        if state != "live":
            buffers.clear()
        interop.empty(8, "uint8", stream=stream).fill(0)
        before = sim.count("cu")
        for _ in range(100):
            interop.empty(8, "uint8", stream=stream).fill(0)
        calls = sim.count("cu") - before
        for latch in latches:
            latch.open()
        buffers.clear()
        interop.drain()
        return calls

    assert calls_with(1000) <= calls_with(100) * 1.05


def test_a_long_chain_of_device_round_trips_unwinds():
    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    buffer = mr.allocate(8)
    for _ in range(50_000):
        buffer = interop.wrap(Cai(interop.wrap(buffer.__dlpack__(), stream=1), stream=1))
    del buffer
    interop.drain()
    assert mr.live_bytes == 0


def test_held_blocks_are_bounded_in_number():
    mr, producer = interop.TrackingResource(interop.DeviceMemoryResource()), interop.Stream()
    buffers, reader = [mr.allocate(1, stream=producer) for _ in range(16_400)], interop.Stream()
    with Latch(reader, patience=30):
        while buffers:
            buffers.pop().record_stream(reader)
        assert mr.live_bytes == 16_384
    cuda.sync()
