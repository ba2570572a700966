"""Promise 6 at exit and in child processes."""

import pytest
from support import process

pytestmark = pytest.mark.children

SETUP = """
import gc, multiprocessing, os, signal, sys, threading, time
import numpy, interop
from support.dlpack import Consumer
from support.resources import Cai, Recording

def holdings():
    stream = interop.Stream()
    pool, pinned = interop.DeviceMemoryResource(), interop.PinnedMemoryResource()
    buffers = [mr.allocate(64, stream=stream) for mr in (pool, pinned, Recording(pool))]
    buffers += [interop.wrap(Cai(buffers[0])), interop.wrap(numpy.zeros(4))]
    buffers.append(Recording().allocate(8))
    pool.allocate(64).__dlpack__(stream=-1)  # left waiting for a fence
    kept = [stream, buffers, [buffer.__dlpack__(stream=-1) for buffer in buffers]]
    return kept + [numpy.from_dlpack(buffers[-1]), buffers[1].to_numpy()]

def churn(started):
    while True:
        kept = holdings()
        Consumer(kept[2][2]).delete()
        interop.drain()
        started.set()
"""


@pytest.mark.sim
def test_exit_is_clean_200_times():
    program = """
def main():
    global kept
    kept = holdings()
    cycle = holdings()
    cycle.append(cycle)
    sys.late = holdings()
    started = threading.Event()
    for _ in range(2):
        threading.Thread(target=churn, args=(started,), daemon=True).start()
    started.wait()

import cuda.bindings.driver
from support.process import run_in_forks
run_in_forks(main, times=200, at_once=4)
"""
    assert process.run(SETUP + program, OPENBLAS_NUM_THREADS="1") == "200 clean exits\n"


def test_deleters_that_run_after_the_interpreter_has_gone():
    process.run(
        SETUP
        + """
import ctypes
for capsule in holdings()[2]:
    consumer = Consumer(capsule)
    at_exit = ctypes.CDLL(None)["__cxa_atexit"]
    at_exit(consumer.managed.deleter, ctypes.c_void_p(consumer.address), None)
"""
    )


def test_a_forked_child_drops_its_inheritance_without_the_driver():
    """The simulated driver ends a child that calls it. A real one fails the call, which warns."""
    program = """
import warnings, pytest
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
kept, probe = holdings(), interop.empty(4, "uint8")
probe.fill(9)
if not (child := os.fork()):
    with pytest.raises(interop.CUDAError, match="forked.*spawn"):
        probe.fill(0)
    del kept, probe
    gc.collect()
    interop.drain()
    mr = Recording()
    interop.wrap(mr.allocate(8).to_numpy()).fill(1)
    sys.exit(len(mr.freed) - 1)
print(os.waitpid(child, 0)[1], numpy.array(probe))
"""
    assert process.run(SETUP + program) == "0 [9 9 9 9]\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(("handled", "status"), [(False, -15), (True, 3)])
def test_a_terminated_child(tmp_path, method, handled, status):
    script = tmp_path / "terminate.py"
    script.write_text(
        SETUP
        + f"""
def child(started):
    if {handled}:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    inherited = globals().pop("kept", None)
    own = holdings() if inherited is None else Recording().allocate(8)
    started.set()
    time.sleep(60)

if __name__ == "__main__":
    kept = holdings()
    context = multiprocessing.get_context("{method}")
    started = context.Event()
    worker = context.Process(target=child, args=(started,))
    worker.start()
    started.wait(60)
    worker.terminate()
    worker.join()
    print(worker.exitcode)
"""
    )
    result = process.python("-W", "ignore::DeprecationWarning", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{status}\n", "")


def test_the_collector_may_run_inside_any_call_on_any_thread():
    """Reading other threads' frames deadlocked here, on Python 3.11."""
    pytest.importorskip("torch")
    program = """
import torch
gc.set_threshold(1), gc.freeze()

def work():
    for _ in range(150):
        garbage = [threading.local()]
        garbage.append(garbage)
        assert interop.empty(8, "uint8").__cuda_array_interface__
        interop.drain()

threads = [threading.Thread(target=work) for _ in range(8)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
"""
    process.run(SETUP + program, timeout=120)


RECEIVER = """
import atexit, multiprocessing, os, sys, time, types, weakref, torch
from torch.multiprocessing import reductions

latches = []

@atexit.register  # so it runs after interop's handlers, and before multiprocessing's
def open_latches():
    [latch.open() for latch in latches]
    time.sleep = lambda _: os.write(1, b"waits again")

import interop
from interop.adapters.torch import received
from support import cuda
from support.resources import Cai

def receive(case):
    cuda.prepare(), interop.wrap(torch.ones(1))
    memory = types.SimpleNamespace(handle=int(cuda.call("cuMemAlloc", 64)), nbytes=64)
    owner, stream = Cai(memory), interop.Stream()
    owner.storage = torch.UntypedStorage(8)  # which stands for one that torch has received
    key = (1, 2) if case == "on the host" else (b"a handle", 0)
    reductions.shared_cache[key] = reductions.StorageWeakRef(owner.storage)
    weakref.finalize(owner, os.write, 1, b"given back").atexit = False
    buffer = interop.wrap(owner, stream=stream)
    latches.append(cuda.Latch(stream, patience=0.5 if case == "busy" else 20))
    received.PATIENCE = 0.1 if case == "stuck" else 60

if __name__ == "__main__":
    if (method := sys.argv[1]) == "main":
        receive(sys.argv[2])
    else:
        multiprocessing.get_context(method).Process(target=receive, args=sys.argv[2:]).start()
"""


@pytest.mark.parametrize(
    "case", ["main/busy", "fork/busy", "spawn/busy", "main/on the host", "main/stuck"]
)
def test_exit_waits_briefly_and_only_for_a_gpu_tensor_from_torchs_queue(case, torch, tmp_path):
    (program := tmp_path / "program.py").write_text(RECEIVER)
    result = process.python(program, *case.split("/"), CUDA_DEVICE_MAX_CONNECTIONS="8")
    printed = "given back" if case.endswith("busy") else ""
    assert (result.returncode, result.stdout, result.stderr) == (0, printed, "")
