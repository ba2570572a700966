"""Each fix that the checker suggests ends its race, here between two small libraries."""

import textwrap

import pytest
from support import checking

pytestmark = [pytest.mark.children, pytest.mark.sim]

LIBRARIES = """
import numpy, threading
from concurrent.futures import ThreadPoolExecutor
from support import dlpack
from support.checked import *
from interop._check import _engine
import interop

c = int(call("cuStreamCreate", 1))
free, kept = [device(), device()], []

class Current(threading.local):
    stream = a

current = Current()

def on_a_thread(work):
    def start():
        cuda.prepare()
        current.stream = c
    return ThreadPoolExecutor(1, initializer=start).submit(work).result()

class Array:
    "Its pool reuses a block at once, and its exports order nothing."
    def __init__(self):
        self.ptr = free.pop()
        _engine.allocated(self.ptr, SIZE, "pooled", a)
    def __del__(self, give_back=free.append, tell=_engine.freed):
        tell(self.ptr, "pooled"), give_back(self.ptr)
    @property
    def __cuda_array_interface__(self):
        return {"version": 2, "shape": (SIZE,), "typestr": "|u1", "data": (self.ptr, False)}
    def __dlpack_device__(self):
        return 2, 0
    def __dlpack__(self, stream=None, **_):
        producer = dlpack.Producer(numpy.empty(1), (SIZE // 4,), data=self.ptr, device_type=2)
        producer._array, producer._delete = self, lambda _: vars(producer).pop("_array")
        producer._managed.deleter = dlpack.Deleter(producer._delete)
        kept.append(producer)
        return producer.capsule()

interop.register_adapter("pooled", arrays=Array, export=print, stream_of=lambda _: current.stream)

"""
READER = """
import weakref, interop
from support import dlpack
from support.checked import b

class View:
    def __init__(self, array, stream=None):
        consumer = dlpack.Consumer(array.__dlpack__(stream=stream or b))
        weakref.finalize(self, consumer.delete)

class Described:
    def __init__(self, array):
        self.array, self.description = array, getattr(array, "__cuda_" + "array_interface__")

def export(buffer, stream):
    return View(buffer, stream and int(getattr(stream, "handle", stream)))

interop.register_adapter("reader", arrays=View, export=export, current_stream=lambda _: b)
"""
START = "from pooled import *\nimport reader\narray = Array()\nat = array.ptr\n"
REUSE = "del array, view\nagain = Array()\nfill(a, again.ptr)\ncuda.sync()\n"
WAIT = "have its stream wait for the other"
# The racy program; what its fix says; and the change that this asks for.
CASES = {
    "a reader outlives the array": (
        "view = reader.View(array)\nfill(b, at)\n" + REUSE,
        "use interop.wrap(array).export('reader') at",
        ("reader.View(array)", "interop.wrap(array).export('reader')"),
    ),
    "it has moved to another stream": (
        "view = reader.View(array)\nfill(c, at)\n" + REUSE,
        "use interop.wrap(array).export('reader', stream=stream) at",
        ("reader.View(array)", "interop.wrap(array).export('reader', stream=c)"),
    ),
    "it has moved, and named no stream": (
        "view = reader.Described(array)\nfill(c, at)\n" + REUSE,
        "use interop.wrap(array).export('reader', stream=stream) at",
        ("reader.Described(array)", "interop.wrap(array).export('reader', stream=c)"),
    ),
    "a reader does not wait": (
        "fill(a, at)\nview = reader.View(array)\nfill(b, at)",
        "use interop.wrap(array).export('reader') at",
        ("reader.View(array)", "interop.wrap(array).export('reader')"),
    ),
    "the producer had waited for the writer": (
        "fill(c, at), wait(a, c)\nview = reader.View(array)\nfill(b, at)",
        "use interop.wrap(array).export('reader') at",
        ("reader.View(array)", "interop.wrap(array).export('reader')"),
    ),
    "written on one stream, and handed over under another": (
        "fill(c, at)\nview = reader.View(array)\nfill(b, at)",
        WAIT,
        ("fill(b, at)", "wait(b, c), fill(b, at)"),
    ),
    "read on another stream than the hand-over's": (
        "fill(a, at)\nview = reader.View(array)\nfill(c, at)",
        WAIT,
        ("fill(c, at)", "wait(c, a), fill(c, at)"),
    ),
    "no hand-over": (
        "view = None\nfill(b, at)\n" + REUSE,
        "call stream.synchronize()",
        ("fill(b, at)", "fill(b, at), cuda.sync(b)"),
    ),
    "the next owner is on another stream than the block's": (
        "view = None\nfill(a, at)\n" + REUSE.replace("fill(a", "fill(b"),
        WAIT,
        ("fill(b, again.ptr)", "wait(b, a), fill(b, again.ptr)"),
    ),
    "the second line calls the first": (
        "def hook():\n    fill(c, at)\ncuda.driver.cuMemsetD8Async(hook() or at, 1, 64, b)",
        "have the stream of script.py",
        ("fill(c, at)", "fill(c, at), wait(b, c)"),
    ),
    "another thread wrote it": (
        "on_a_thread(lambda: fill(c, at))\nfill(b, at)",
        "call stream.synchronize()",
        ("fill(c, at)", "(fill(c, at), cuda.sync(c))"),
    ),
    "another thread wrote it, and this one hands it over": (
        "made = on_a_thread(lambda: (fill(c, at), array)[1])\n"
        "view = reader.View(made)\nfill(b, at)",
        "on that thread, make buffer = interop.wrap(array)",
        (
            "array)[1])\nview = reader.View(made)",
            "interop.wrap(array))[1])\nview = made.export('reader')",
        ),
    ),
    "our own pool": (
        "own = interop.empty(64, 'u1')\nown.__dlpack__(stream=1)\n"
        "cuda.sync(), fill(b, own.handle)\ndel own\n"
        "own = interop.empty(64, 'u1')\nfill(0, own.handle), cuda.sync()",
        "call buffer.record_stream(stream)",
        ("fill(b, own.handle)", "fill(b, own.handle), own.record_stream(b)"),
    ),
    "the host": (
        "h = pinned()\ncopy(a, h, at)\nh[0]",
        "record an event after it, and call event.synchronize()",
        ("h[0]", "call('cuEventSynchronize', record(a)), h[0]"),
    ),
}


@pytest.fixture
def findings(tmp_path, check):
    checking.install(tmp_path, {"pooled.py": LIBRARIES, "reader.py": READER})

    def of_program(program, *words):
        result = check(START + textwrap.dedent(program), *words)
        assert not result.status and not result.faults, result.stderr
        return result.findings

    return of_program


@pytest.mark.parametrize("name", CASES)
def test_the_fix_ends_the_race(findings, name):
    program, advice, change = CASES[name]
    (found,) = findings(program)
    assert advice in found["fix"]
    assert findings(program.replace(*change)) == []
    if "--safe" in found["fix"]:
        assert findings(program, "-m", "interop", "run", "--safe", "script.py") == []


def test_a_look_at_the_interface_is_not_taken_for_the_hand_over(findings):
    program = """\
        view = reader.Described(array)
        array.__cuda_array_interface__["shape"]
        fill(b, at)
        hasattr(array, "__cuda_array_interface__"), reader.View(array)
    """
    (found,) = findings(textwrap.dedent(program) + REUSE)
    assert found["hand_over"]["site"]["line"] == checking.FIRST + START.count("\n")


def test_a_collective_is_mended_by_waiting_for_its_work(findings, tmp_path):
    module = (
        "from cuda.bindings import driver\ndef all_reduce(*given): driver.cuMemsetD8Async(*given)"
    )
    checking.install(tmp_path, {"torch/distributed/distributed_c10d.py": module})
    (found,) = findings("""\
        import runpy
        runpy.run_path("site-packages/torch/distributed/distributed_c10d.py")["all_reduce"](
            at, 1, 64, c
        )
        fill(a, at)
    """)
    assert "call work.wait() on what" in found["fix"]
