"""Promise 6: the last reference goes on any thread, under any context or none."""

import gc
import threading
import weakref

import numpy as np
import pytest
from cuda.bindings import driver
from support import cuda
from support.cuda import SIZE, Latch, RawStream
from support.dlpack import Consumer
from support.resources import Cai, Recording
from support.threads import delete_on_native_thread, eventually, on_new_thread

import interop

PER_THREAD = 2


def with_no_context(consumer):
    def delete():
        assert cuda.current_context() == 0
        consumer.delete()
        interop.empty(1, "uint8").close()
        assert cuda.current_context() == 0

    on_new_thread(delete)


def under(context):
    def delete(consumer):
        with cuda.inside(context):
            consumer.delete()
            assert cuda.current_context() == int(context)

    return delete


@pytest.fixture(
    params=[
        "native",
        "no context",
        "other context",
        pytest.param("other GPU", marks=pytest.mark.sim),
    ]
)
def delete(request):
    if request.param == "other context":
        context = cuda.new_context()
        yield under(context)
        cuda.call("cuCtxDestroy", context)
    elif request.param == "other GPU":
        yield under(cuda.primary(1))
    else:
        yield delete_on_native_thread if request.param == "native" else with_no_context


@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
@pytest.mark.parametrize("resource", [lambda upstream: upstream, Recording])
def test_the_last_reference_goes_elsewhere(delete, kind, resource):
    mr, reader = interop.TrackingResource(resource(interop.DeviceMemoryResource())), kind()
    buffer = mr.allocate(SIZE, stream=interop.Stream())
    consumer = Consumer(buffer.__dlpack__(stream=reader.handle))
    buffer.close()
    with Latch(reader):
        delete(consumer)
        assert mr.live_bytes == SIZE
    interop.drain()
    assert mr.live_bytes == 0


def test_an_immediate_free_on_the_legacy_stream_finds_its_context(delete):
    contexts = []

    class Watching(Recording):
        def deallocate(self, ptr, size, *, stream=None):
            contexts.append(cuda.current_context())
            super().deallocate(ptr, size, stream=stream)

    # Too large for the cache, so that it goes to the driver.
    delete(Consumer(Watching(interop.DeviceMemoryResource()).allocate(33 << 20).__dlpack__()))
    assert eventually(lambda: contexts == [int(cuda.primary())])


def test_after_the_context_is_gone():
    context, mr = cuda.new_context(), Recording(interop.DeviceMemoryResource())
    owner = Cai(interop.empty(SIZE, "uint8"))
    with cuda.inside(context):
        stream = interop.Stream()
        owned, wrapped = mr.allocate(SIZE, stream=stream), interop.wrap(owner, stream=stream)
        interop.empty(SIZE, "uint8", stream=stream).close()  # stays in the pool's cache
    alive = weakref.ref(owner)
    del owner
    cuda.call("cuCtxDestroy", context)
    for use in (stream.sync, owned.sync, owned.__dlpack__, lambda: owned.fill(0)):
        with pytest.raises(interop.CUDAError, match="destroyed"):
            use()
    with pytest.warns(interop.CleanupWarning, match="context .* destroyed"):
        owned.close(), wrapped.close(), stream.close()
    mr.trim()
    assert not mr.freed and alive() is None
    assert interop.empty(SIZE, "uint8").size == SIZE


def test_per_thread_streams_are_told_apart():
    buffer, producer = interop.empty(SIZE, "uint8", stream=interop.Stream()), interop.Stream()
    buffer.fill(0)
    with Latch(PER_THREAD):
        with buffer.use(PER_THREAD, write=True) as pointer:
            cuda.write(PER_THREAD, pointer, 1)
        buffer.set_deallocation_stream(producer)
        queued, finish = threading.Event(), threading.Event()
        seen = []

        def read():
            with cuda.inside(cuda.primary()), buffer.use(PER_THREAD):
                seen.append(cuda.read(PER_THREAD, pointer))
            queued.set()
            finish.wait(10)

        other = threading.Thread(target=read)
        other.start()
        queued.wait(10)
        buffer.close()
        interop.empty(SIZE, "uint8", stream=producer).fill(2)
        producer.sync()
    cuda.sync()
    finish.set()
    other.join()
    assert (seen[0] == 1).all()


def test_an_owners_finalizer_waits_for_users_even_in_garbage():
    class Owner(Cai):
        def __del__(self):
            finalized.append(True)

    finalized, reader = [], interop.Stream()
    owner = Owner(interop.empty(SIZE, "uint8"), stream=reader.handle)
    owner.cycle = interop.wrap(owner)
    with Latch(reader):
        del owner
        gc.collect()
        assert not finalized
    interop.drain()
    assert finalized


@pytest.mark.sim
@pytest.mark.parametrize("kind", [interop.Stream, RawStream])
def test_a_consumer_on_another_gpu(kind):
    producer = interop.Stream(0)
    buffer = interop.empty(SIZE, "uint8", stream=producer)
    buffer.fill(1)
    with cuda.inside(cuda.primary(1)):
        consumer = kind()
        with Latch(consumer), buffer.use(consumer) as pointer:
            seen = cuda.read(consumer, pointer)
    buffer.close()
    interop.drain()
    interop.empty(SIZE, "uint8", stream=producer).fill(2)
    assert (seen == 1).all()


@pytest.mark.sim
def test_the_device_follows_the_stream_the_context_or_the_argument():
    stream = interop.Stream(1)
    assert interop.empty(1, "uint8", stream=stream).device_id == 1
    with cuda.inside(cuda.primary(1)):
        assert interop.empty(1, "uint8").device_id == 1
    buffer = interop.empty(4, "uint8", device_id=1)
    buffer.fill(7)
    assert interop.wrap(Cai(buffer)).__dlpack_device__() == (2, 1)
    moved = interop.wrap(buffer.__dlpack__(dl_device=(2, 0)))
    assert moved.device_id == 0 and (np.array(moved) == 7).all()
    with pytest.raises(ValueError, match="stream is on GPU 1 but the resource on GPU 0"):
        interop.empty(1, "uint8", stream=stream, device_id=0)


def test_the_threads_capture_mode_is_restored():
    interop.empty(33 << 20, "uint8").sync()
    default = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert cuda.call("cuThreadExchangeStreamCaptureMode", default) == default
