"""What every resource must do."""

import numpy as np
import pytest
from support import cuda
from support.cuda import SIZE, Latch
from support.resources import Recording, StreamKeyedPool

import interop
from interop import TrackingResource


class Counting(interop.DeviceMemoryResource):
    frees = 0

    def deallocate(self, ptr, size, *, stream=None):
        self.frees += 1
        super().deallocate(ptr, size, stream=stream)


ON_HOST = {
    "host": interop.HostMemoryResource,
    "python on host": Recording,
    "tracking on host": lambda: TrackingResource(interop.HostMemoryResource()),
}
ON_GPU = {
    "device": interop.DeviceMemoryResource,
    "pinned": interop.PinnedMemoryResource,
    "managed": interop.ManagedMemoryResource,
    "shareable": lambda: interop.DeviceMemoryResource(ipc_enabled=True),
    "callbacks": lambda: StreamKeyedPool().resource(),
    "virtual": interop.VirtualMemoryResource,
    "subclass of device": Counting,
    "python on device": lambda: Recording(interop.DeviceMemoryResource()),
    "python, unordered": lambda: Recording(interop.DeviceMemoryResource(), stream_ordered=False),
    "python on pinned": lambda: Recording(interop.PinnedMemoryResource()),
    "limit on device": lambda: interop.LimitResource(interop.DeviceMemoryResource(), "1GiB"),
    "tracking on device": lambda: TrackingResource(interop.DeviceMemoryResource()),
    "tracking on python": lambda: TrackingResource(Recording(interop.DeviceMemoryResource())),
}


@pytest.fixture(params=[*ON_HOST, *ON_GPU])
def mr(request):
    return (ON_HOST | ON_GPU)[request.param]()


@pytest.fixture(params=ON_GPU)
def gpu_mr(request):
    return ON_GPU[request.param]()


@pytest.mark.parametrize("size", [0, 1, 513, 1 << 20, (32 << 20) + 1])
def test_allocate(mr, size):
    buffer = mr.allocate(size)
    assert (buffer.shape, buffer.size, buffer.dtype) == ((size,), size, np.uint8)
    assert buffer.memory_resource is mr
    assert buffer.handle % 256 == 0 and bool(buffer.handle) == bool(size)
    assert buffer.is_host_accessible == mr.is_host_accessible
    assert buffer.is_device_accessible == mr.is_device_accessible
    if mr.is_device_accessible:
        assert (buffer.device_id, buffer.deallocation_stream.handle) == (0, 1)
    else:
        assert buffer.device_id is buffer.deallocation_stream is None


def test_live_blocks_do_not_overlap(mr):
    sizes = [1, 511, 512, 513, 8191, 8192, 8193, 9217, 70000] * 2
    for _ in range(2):  # the second round comes from the caches
        buffers = [mr.allocate(size) for size in sizes]
        for value, buffer in enumerate(buffers):
            buffer.fill(value)
        assert all((np.array(buffer) == value).all() for value, buffer in enumerate(buffers))
        buffers.clear()
        sizes.reverse()


def test_empty(mr):
    buffer = interop.empty((3, 5), "float64", mr=mr)
    assert (buffer.shape, buffer.strides, buffer.memory_resource) == ((3, 5), (40, 8), mr)
    buffer.fill(1.5)
    assert (np.array(buffer) == 1.5).all()


@pytest.mark.parametrize("again", [False, True])
def test_release_and_give_back(mr, again):
    tracker = TrackingResource(mr)
    pointer, size, stream = tracker.allocate(100).release()
    assert [block[:2] for block in tracker.live()] == [(pointer, 100)]
    if again:
        interop.Buffer.from_handle(pointer, size, mr=tracker, stream=stream).close()
    else:
        tracker.deallocate(pointer, size, stream=stream)
    interop.drain()
    assert (tracker.live_bytes, tracker.peak_bytes) == (0, 100)


def test_giving_back_twice_is_refused(mr):
    pointer, size, stream = mr.allocate(100).release()
    with pytest.raises(ValueError, match="not a block of this"):
        mr.deallocate(pointer, size + 1, stream=stream)
    mr.deallocate(pointer, size, stream=stream)
    with pytest.raises(ValueError, match="given back already"):
        mr.deallocate(pointer, size, stream=stream)


def test_bad_sizes(mr):
    with pytest.raises(ValueError, match="negative"):
        mr.allocate(-1)
    with pytest.raises(TypeError, match="size: expected an integer, not float"):
        mr.allocate(1.0)
    assert mr.allocate(np.int64(3)).size == 3


@pytest.mark.parametrize(
    "name", ["host", "device", "virtual", "callbacks", "python on device", "tracking on python"]
)
def test_exhaustion_is_an_error_to_recover_from(name):
    mr = (ON_HOST | ON_GPU)[name]()
    with pytest.raises(interop.OutOfMemoryError, match=str(1 << 50)) as caught:
        interop.empty(1 << 50, "uint8", mr=mr)
    assert isinstance(caught.value, MemoryError)
    assert mr.allocate(100).size == 100


def test_trim_leaves_live_blocks_alone(mr):
    kept = mr.allocate(SIZE)
    kept.fill(3)
    mr.allocate(SIZE).close()
    mr.trim()
    assert (np.array(kept) == 3).all()


def test_the_stream_is_recorded(gpu_mr):
    stream = interop.Stream()
    assert gpu_mr.allocate(8, stream=stream).deallocation_stream == stream
    assert interop.empty(8, "int8", stream=stream.handle, mr=gpu_mr).deallocation_stream == stream


def test_no_reuse_under_a_late_reader(gpu_mr):
    producer, consumer = interop.Stream(), interop.Stream()
    [gpu_mr.allocate(SIZE, stream=producer) for _ in range(2)]  # growing may wait for a latch
    interop.drain()
    buffer = gpu_mr.allocate(SIZE, stream=producer)
    buffer.fill(1)
    with Latch(consumer):
        with buffer.use(consumer) as pointer:
            seen = cuda.read(consumer, pointer)
        buffer.close()
        gpu_mr.allocate(SIZE, stream=producer).fill(2)
        producer.sync()
    consumer.sync()
    assert (seen == 1).all()


def test_no_reuse_on_the_first_stream_after_a_move(gpu_mr):
    first, second = interop.Stream(), interop.Stream()
    [gpu_mr.allocate(SIZE, stream=first) for _ in range(2)]
    interop.drain()
    buffer = gpu_mr.allocate(SIZE, stream=first)
    buffer.fill(1), buffer.sync()
    with Latch(second):
        seen = cuda.read(second, buffer.handle)
        buffer.close(second)
        gpu_mr.allocate(SIZE, stream=first).fill(2)
        first.sync()
    second.sync()
    assert (seen == 1).all()


def test_a_subclass_of_a_built_in_sees_its_frees():
    mr = Counting()
    mr.allocate(8)
    interop.empty(8, "int8", mr=TrackingResource(mr))
    interop.drain()
    assert mr.frees == 2


def test_the_pool_reuses_a_block_on_its_own_stream_only():
    mr, first, second = interop.DeviceMemoryResource(), interop.Stream(), interop.Stream()
    pointer = mr.allocate(SIZE, stream=first).handle
    assert mr.allocate(SIZE, stream=second).handle != pointer
    assert mr.allocate(SIZE, stream=first).handle == pointer


def test_defaults():
    assert isinstance(interop.default_resource(), interop.DeviceMemoryResource)
    assert interop.empty(1, "int8", device_id=0).memory_resource is interop.default_resource(0)
    with pytest.raises(ValueError, match="no GPU 99"):
        interop.empty(1, "int8", device_id=99)
    with pytest.raises(ValueError, match="the resource's is None"):
        interop.empty(1, "int8", device_id=0, mr=interop.HostMemoryResource())
    with pytest.raises(ValueError, match="no stream"):
        interop.HostMemoryResource().allocate(1, stream=interop.Stream())
