"""install(), the allocator hooks and `interop run`, as far as they go without the libraries."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

import pytest
from support import cuda, process
from support.cuda import SIZE, Graph, Latch
from support.resources import Cai, Recording
from support.threads import eventually

import interop
from interop import _native


def tracked(device=0):
    return interop.TrackingResource(interop.DeviceMemoryResource(device))


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    interop.uninstall()


def test_the_installed_resource_is_the_default():
    interop.empty(1, "uint8")
    interop.install(mr := tracked(), libraries=[])
    assert interop.default_resource() is interop.empty(1, "uint8").memory_resource is mr
    interop.uninstall()
    assert interop.empty(1, "uint8").memory_resource is not mr


@pytest.mark.sim
def test_one_resource_for_each_device():
    resources = {0: tracked(0), 1: tracked(1)}
    interop.install(resources, libraries=[])
    assert all(interop.empty(1, "u1", device_id=d).memory_resource is resources[d] for d in (0, 1))
    with pytest.raises(ValueError, match="resource for GPU 0 serves GPU 1"):
        interop.install({0: tracked(1)}, libraries=[])
    assert interop.default_resource(0) is resources[0]


@pytest.mark.parametrize(
    ("mr", "libraries", "cause"),
    [
        (interop.HostMemoryResource(), [], "serves no GPU"),
        ({99: "torch?"}, [], "not 'torch\\?'"),
        (None, ["tensorflow"], "libraries takes a list"),
    ],
)
def test_bad_arguments(mr, libraries, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        interop.install(mr, libraries=libraries)


def test_the_report_of_held_cached_and_cai_memory():
    def on_gpu(report):
        shares = [share for share in report.shares if share.place == "GPU 0"]
        return sum(share.held for share in shares), report.cached.get("GPU 0", 0)

    reader, read, cached = (
        interop.Stream(),
        interop.empty((2, 3), "int16"),
        interop.empty(SIZE, "u1"),
    )
    pointer = read.__cuda_array_interface__["data"][0]
    assert not interop.report().kept_for_cai
    read.close()
    with Latch(reader):
        interop.empty(SIZE, "uint8").record_stream(reader)
        before = on_gpu(interop.report())
        cached.close()
        report = interop.report()
    assert on_gpu(report) == (SIZE, before[1] + SIZE)
    assert report.kept_for_cai == [(pointer, 12, "int16", (2, 3))] and hex(pointer) in str(report)
    del read
    assert not interop.report().kept_for_cai


class TorchHooks:
    """Calls them as torch does, without the GIL."""

    def __init__(self, mr):
        self._mr, addresses = mr, _native.torch_hooks()
        signatures = {
            "allocate_scoped": (c_void_p, c_size_t, c_int, c_void_p),
            "deallocate": (None, c_void_p, c_size_t, c_int, c_void_p),
            "record_stream": (None, c_void_p, c_void_p),
            "empty_cache": (None,),
        }
        for name, signature in signatures.items():
            setattr(self, name, ctypes.CFUNCTYPE(*signature)(addresses[name]))

    def allocate(self, size, stream):
        _native.swap_scoped_resource(self._mr)
        pointer = self.allocate_scoped(size, 0, stream.handle)
        _native.swap_scoped_resource(None)
        return pointer

    def free(self, pointer):
        self.deallocate(pointer, 0, 0, None)


@pytest.mark.parametrize("layer", [lambda upstream: upstream, Recording])
def test_torchs_hooks(layer):
    mr = interop.LimitResource(layer(interop.DeviceMemoryResource()), 2 * SIZE)
    hooks, stream, reader = TorchHooks(mr), interop.Stream(), interop.Stream()
    assert hooks.allocate(0, stream) is hooks.allocate(3 * SIZE, stream) is None
    pointer = hooks.allocate(SIZE, stream)
    assert ("GPU 0", "torch", SIZE, 0) in interop.report().shares
    hooks.record_stream(pointer + 1, reader.handle)  # not ours
    hooks.record_stream(pointer, reader.handle)
    with Latch(reader):
        hooks.free(pointer)
        assert mr.live_bytes == SIZE
    cuda.sync()
    pointer = hooks.allocate(2 * SIZE, stream)
    assert mr.live_bytes == 2 * SIZE
    hooks.free(pointer)


def test_a_hook_that_runs_out_gets_the_memory_of_owners_that_are_only_queued():
    mr, stream = interop.LimitResource(interop.DeviceMemoryResource(), SIZE), interop.Stream()
    hooks, buffer = TorchHooks(mr), interop.wrap(Cai(mr.allocate(SIZE), stream=stream.handle))
    Latch(stream, patience=0.1)
    del buffer
    pointer = hooks.allocate(SIZE, stream)
    assert pointer
    hooks.free(pointer)


def test_a_capture_reuses_its_own_temporaries_and_keeps_them():
    hooks, stream = TorchHooks(mr := tracked()), interop.Stream()
    older = hooks.allocate(SIZE, stream)
    with Graph(stream) as graph:
        hooks.free(older)
        pointers = set()
        for _ in range(10):
            pointers.add(pointer := hooks.allocate(SIZE, stream))
            hooks.free(pointer)
    afterwards = hooks.allocate(SIZE, stream)
    assert len(pointers) == 1 and not pointers & {older, afterwards}
    hooks.free(afterwards)
    graph.destroy()
    assert eventually(lambda: mr.live_bytes == 0, hooks.empty_cache)


SCRIPT = """
import subprocess, sys, interop
try:
    interop.empty(2048, "uint8")
except MemoryError:
    kept = interop.empty(1000, "uint8")
    print(sys.argv[1:], getattr(sys, "customized", False), flush=True)
if sys.argv[1] != "child":
    subprocess.run([sys.executable, __file__, "child"])
sys.exit(5)
"""


@pytest.mark.children
def test_run_covers_children_and_keeps_arguments_and_status(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    options = ["--limit", "1 kb", "--track", "--ordering", "context"]
    arguments = [tmp_path / "script.py", "--track", "a b", "--", "-h"]
    path = f"{tmp_path}:{process.environment()['PYTHONPATH']}"
    result = process.python("-m", "interop", "run", *options, *arguments, PYTHONPATH=path)
    assert result.stdout == "['--track', 'a b', '--', '-h'] True\n['child'] True\n", result.stderr
    assert result.returncode == 5 and result.stderr.count("script.py:6  interop") == 4


@pytest.mark.children
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "needs a script"),
        (["--limit", "lots", "x.py"], "like 20GiB"),
        (["--libraries", "tensorflow", "x.py"], "choose among"),
        (["missing.py"], "No such file"),
    ],
)
def test_run_explains_mistakes(arguments, cause):
    result = process.python("-m", "interop", "run", *arguments)
    assert result.returncode == 2 and cause in result.stderr
