"""Promises 1 and 2, on host memory."""

import array
import gc
import sys
import weakref

import numpy as np
import pytest
from support.dlpack import Consumer
from support.resources import Recording

import interop
from interop import Buffer

HOLDERS = {
    "view": lambda buffer: buffer.view("float32"),
    "wrap": interop.wrap,
    "legacy capsule": lambda buffer: buffer.__dlpack__(),
    "versioned capsule": lambda buffer: buffer.__dlpack__(max_version=(1, 0)),
    "from_dlpack": np.from_dlpack,
    "asarray": np.asarray,
    "slice of to_numpy": lambda buffer: buffer.to_numpy()[8:],
}


def test_close_frees_once():
    mr = Recording()
    buffer = mr.allocate(64)
    pointer = buffer.handle
    buffer.close()
    assert mr.freed == [(pointer, 64, None)]
    buffer.close()
    del buffer
    assert len(mr.freed) == 1


def test_with_block_frees():
    mr = Recording()
    with mr.allocate(64) as buffer:
        assert not mr.freed
    assert buffer.is_closed and len(mr.freed) == 1


def test_collection_frees():
    mr = Recording()
    cycle = [mr.allocate(64)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert len(mr.freed) == 1
    assert not gc.garbage


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_last_holder_frees_the_original_block(holder):
    mr = Recording()
    buffer = mr.allocate(64)
    pointer = buffer.handle
    held = HOLDERS[holder](buffer.view(offset=16))
    buffer.close()
    assert not mr.freed
    del held
    assert mr.freed == [(pointer, 64, None)]


def test_a_consumers_deleter_frees_without_the_gil():
    mr = Recording()
    consumer = Consumer(mr.allocate(64).__dlpack__())
    assert not mr.freed
    consumer.delete()
    assert len(mr.freed) == 1


def test_a_buffer_keeps_its_resource_alive():
    buffer = Recording().allocate(8)
    resource = weakref.ref(buffer.memory_resource)
    gc.collect()
    assert resource() is not None
    buffer.close()
    assert resource() is None


def test_from_handle_keeps_its_owner_alive():
    owner = np.arange(4, dtype=np.uint8)
    alive = weakref.ref(owner)
    exported = Buffer.from_handle(owner.ctypes.data, 4, owner=owner).to_numpy()
    del owner
    assert exported.tolist() == [0, 1, 2, 3] and alive() is not None
    del exported
    assert alive() is None


def test_a_refused_from_handle_leaves_the_memory_to_the_caller():
    mr, memory = Recording(), np.zeros(8, np.uint8)
    with pytest.raises(ValueError, match="not both"):
        Buffer.from_handle(memory.ctypes.data, 8, mr, memory)
    with pytest.raises(ValueError, match="no stream"):
        Buffer.from_handle(memory.ctypes.data, 8, mr, stream=1)
    with pytest.raises(ValueError, match="null"):
        Buffer.from_handle(0, 8, mr)
    with pytest.raises(ValueError, match="size must not be negative"):
        Buffer.from_handle(memory.ctypes.data, -8, mr)
    with pytest.raises(TypeError, match="MemoryResource, not str"):
        Buffer.from_handle(memory.ctypes.data, 8, "pool")
    assert not mr.freed


def test_release_gives_up_the_block():
    mr = Recording()
    buffer = mr.allocate(64)
    expected = (buffer.handle, 64, None)
    assert buffer.release() == expected
    assert buffer.is_closed and not mr.freed
    Buffer.from_handle(*expected[:2], mr=mr)
    assert mr.freed == [expected]


@pytest.mark.parametrize("holder", HOLDERS)
def test_release_refuses_shared_memory(holder):
    mr = Recording()
    buffer = mr.allocate(64)
    held = HOLDERS[holder](buffer)
    with pytest.raises(BufferError, match="shared"):
        buffer.release()
    del held
    mr.deallocate(*buffer.release()[:2])
    assert len(mr.freed) == 1


def test_release_refuses_wrapped_memory():
    with pytest.raises(BufferError, match="wrapped"):
        interop.wrap(np.zeros(3)).release()


@pytest.mark.parametrize(
    "use",
    [
        *(f"b.{name}" for name in ("handle", "shape", "dtype", "memory_resource", "device_id")),
        *(f"b.{name}()" for name in ("view", "to_numpy", "to_torch", "to_cupy", "use", "sync")),
        *(f"b.{name}()" for name in ("release", "__dlpack__", "__dlpack_device__", "__enter__")),
        "b.__cuda_array_interface__",
        "b.fill(0)",
        "b.copy_from(np.zeros(8, 'u1'))",
        "interop.wrap(b)",
        "np.asarray(b)",
    ],
)
def test_a_closed_buffer_raises(use):
    b = interop.HostMemoryResource().allocate(8)
    b.close()
    with pytest.raises(ValueError, match="closed"):
        eval(use)
    assert "closed" in repr(b)


def test_use_keeps_the_memory_through_close():
    mr = Recording()
    buffer = mr.allocate(8)
    with buffer.use(write=True) as pointer:
        assert pointer == buffer.handle
        buffer.close()
        assert not mr.freed
    assert len(mr.freed) == 1


def test_properties_are_read_only_and_there_is_no_buffer_protocol():
    buffer = interop.HostMemoryResource().allocate(8)
    with pytest.raises(AttributeError):
        buffer.shape = (4, 2)
    with pytest.raises(TypeError):
        memoryview(buffer)
    assert not hasattr(buffer, "__cuda_array_interface__")


def test_the_buffer_protocol_is_wrapped_and_locked():
    source = array.array("i", [1, 2, 3])
    with interop.wrap(source) as buffer:
        assert (buffer.dtype, buffer.shape, buffer.readonly) == (np.int32, (3,), False)
        buffer.fill(7)
        with pytest.raises(BufferError):
            source.append(4)
    source.append(4)
    assert source.tolist() == [7, 7, 7, 4]
    assert interop.wrap(b"abc").readonly


@pytest.mark.parametrize("thing", [[1, 2], 3, None, "text"])
def test_wrap_says_what_it_takes(thing):
    with pytest.raises(TypeError, match=f"cannot wrap this {type(thing).__name__}.*asarray"):
        interop.wrap(thing)


def test_a_resource_that_says_nothing_of_itself_works():
    class Bare(interop.MemoryResource):
        blocks = {}  # noqa: RUF012

        def allocate(self, size, *, stream=None):
            block = np.empty(size, np.uint8)
            self.blocks[block.ctypes.data] = block
            return Buffer.from_handle(block.ctypes.data, size, mr=self, stream=stream)

        def deallocate(self, ptr, size, *, stream=None):
            del self.blocks[ptr]

    with interop.empty((2, 3), "int16", mr=interop.TrackingResource(Bare())) as buffer:
        assert buffer.is_host_accessible and len(Bare.blocks) == 1
    assert not Bare.blocks and not Bare().is_stream_ordered


@pytest.mark.parametrize(
    ("result", "error", "cause"),
    [
        (lambda: 1234, TypeError, "must return a Buffer, not int"),
        (lambda: Recording().allocate(2), ValueError, "must return 8 contiguous"),
        (lambda: interop.wrap(bytearray(8)), TypeError, "owns its memory"),
    ],
)
def test_a_bad_allocate_is_named(result, error, cause):
    class Bad(interop.MemoryResource):
        def allocate(self, size, *, stream=None):
            return result()

    with pytest.raises(error, match=cause):
        interop.empty(8, "uint8", mr=Bad())


def test_the_base_class_says_what_is_missing():
    with pytest.raises(NotImplementedError, match="does not define allocate"):
        interop.MemoryResource().allocate(8)


def test_a_profiler_may_keep_the_frame_of_a_resources_allocate():
    frames = []

    class Sampled(Recording):
        def allocate(self, size, *, stream=None):
            buffer = super().allocate(size, stream=stream)
            frames.append(sys._getframe())
            return buffer

    mr = Sampled()
    interop.empty(8, "uint8", mr=mr).close()
    assert frames and len(mr.freed) == 1


def test_a_resource_may_not_hand_out_views_of_memory_that_it_keeps():
    class Arena(interop.MemoryResource):
        is_host_accessible = True

        def allocate(self, size, *, stream=None):
            return whole.view(shape=size)

    with interop.HostMemoryResource().allocate(64) as whole:
        with pytest.raises(TypeError, match="nothing else shares"):
            interop.empty(8, "uint8", mr=Arena())
        whole.fill(1)
