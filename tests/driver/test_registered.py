"""protect() for libraries that come by register_adapter(), on a small one with a pool."""

import functools

import pytest
from support import process

pytestmark = pytest.mark.children

PRELUDE = """
import sys, types, warnings, weakref, numpy, pytest, interop
from support import cuda, dlpack, sim
from support.cuda import SIZE, Latch
from support.threads import eventually
warnings.simplefilter("error")
cuda.prepare()
home, other = cuda.independent_streams()
free, producers = [int(cuda.call("cuMemAlloc", SIZE)) for _ in range(2)], []

class Array:
    "Its pool reuses a block at once, and its exports order nothing."
    def __init__(self):
        self.ptr = free.pop()
    def __del__(self, give_back=free.append):
        give_back(self.ptr)
    @property
    def __cuda_array_interface__(self):
        return {"version": 2, "shape": (SIZE,), "typestr": "|u1", "data": (self.ptr, False)}
    def __dlpack_device__(self):
        return 2, 0
    def __dlpack__(self, stream=None):
        producer = dlpack.Producer(numpy.empty(1), (SIZE // 4,), data=self.ptr, device_type=2)
        producer._array, producer._delete = self, lambda _: vars(producer).pop("_array")
        producer._managed.deleter = dlpack.Deleter(producer._delete)
        producers.append(producer)
        return producer.capsule()

reader = types.ModuleType("reader")
exec("def interface(array): return array.__cuda_array_interface__", vars(reader))

def take(protocol, array):
    "What a consumer on the other stream holds."
    if protocol == "CAI":
        return array, reader.interface(array)
    consumer = dlpack.Consumer(array.__dlpack__(stream=other.handle))
    weakref.finalize(held := set(), consumer.delete)
    return held

def register(**options):
    interop.register_adapter("pooled", arrays=Array, export=print, stream_of=lambda _: home)
    interop.register_adapter("reader", arrays=type("Unused", (), {}), export=print, **options)
"""
WAYS = {
    "control": "register()",
    "registered first": "register(current_stream=lambda _: other); interop.protect()",
    "protected first": "interop.protect(); register(current_stream=lambda _: other)",
}


run = functools.partial(process.run, PRELUDE, quiet=False)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("protocol", ["DLPack", "CAI"])
def test_a_consumer_waits_for_the_write_and_keeps_the_memory(protocol, way):
    seen = run(f"""
        {WAYS[way]}
        array = Array()
        address = array.ptr
        cuda.write(home, address, 0), cuda.sync()
        with Latch(home):
            cuda.write(home, address, 1)
            held = take({protocol!r}, array)
            early = cuda.read(other, address)
            cuda.becomes_idle(other, 0.2)
        cuda.sync()
        with Latch(other):
            late = cuda.read(other, address)
            del array, held
            again = Array()
            cuda.write(home, again.ptr, 2), cuda.sync(home)
        cuda.sync()
        del again
        assert eventually(lambda: len(set(free)) == len(free) == 2)
        print(early[0], late[0])
    """)
    assert seen.split() == (["0", "2"] if way == "control" else ["1", "1"])


def test_a_consumer_that_shows_no_stream_waits_on_the_host():
    run("""
        register(), interop.protect()
        array = Array()
        Latch(home, patience=0.3)
        take("CAI", array)
        assert cuda.is_idle(home)
    """)


def test_an_array_that_a_weak_reference_could_bring_back_ends_at_once():
    run("""
        register(current_stream=lambda _: other), interop.protect()
        array = Array()
        take("CAI", array)
        alive = weakref.ref(array)
        Latch(other, patience=0.3)
        del array
        assert alive() is None and len(free) == 2 and cuda.is_idle(other)
    """)


def test_a_graph_keeps_an_array_that_was_handed_over_in_its_capture():
    run("""
        register(current_stream=lambda _: home), interop.protect()
        array = Array()
        with cuda.Graph(home) as graph:
            take("CAI", array)
            cuda.write(home, array.ptr, 3)
        del array
        interop.drain()
        assert len(free) == 1
        graph.destroy()
        assert eventually(lambda: interop.drain() or len(free) == 2)
    """)


def test_an_adapters_own_wrap_may_use_the_protocols():
    run("""
        interop.protect()
        interop.register_adapter("pooled", arrays=Array, export=print,
            wrap=lambda array, stream: interop.wrap(array.__dlpack__(stream=1), stream=stream))
        array = Array()
        assert interop.wrap(array).handle == array.ptr
        take("DLPack", array), take("CAI", array)
        del array
        assert eventually(lambda: len(free) == 2)
    """)
