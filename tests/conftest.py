"""Chooses the driver, and checks after every test that nothing was leaked or raced.

tests/host needs no driver. tests/driver needs no array library, and runs on the GPU if there is
one and on the simulated driver if not. tests/anywhere uses the libraries, on the GPU if there is
one and on the host if not. tests/gpu needs a GPU and the libraries.
"""

import gc
import os
import signal
import subprocess
import sys
import time

import pytest
from support import cuda, process, sim

import interop
from interop import _native

# Streams that share a hardware queue would wait for each other's latches.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# A script's background job ignores Ctrl-C, and so would its children. Some tests send it.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--no-latches",
        action="store_true",
        help="for compute-sanitizer, which runs one kernel at a time: latches hold nothing, so a "
        "test that used one is not held to its assertions",
    )
    parser.addoption("--sanitize", action="store_true", help="also run the core under sanitizers")
    parser.addoption(
        "--require-gpu", action="store_true", help="need a real GPU, and fail any test that skips"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitize: left out without --sanitize")
    config.addinivalue_line("markers", "sim: needs the simulated driver, so is left out on a GPU")
    config.addinivalue_line("markers", "control: corrupts memory on purpose, without interop")
    config.addinivalue_line("markers", "whole_card: fills the GPU, so must run with nothing else")
    config.addinivalue_line("markers", "leaks: leaks on purpose")
    config.addinivalue_line(
        "markers", "children: starts other processes, so is slow, and left out by --no-latches"
    )
    if config.getoption("--no-latches"):
        cuda.Latch.disabled = True
        process.python = lambda *_, **__: pytest.xfail("compute-sanitizer does not follow a child")
    # In a child, because a process can load only one driver.
    probe = "from interop import _native; raise SystemExit(not _native.device_count())"
    if subprocess.run([sys.executable, "-P", "-c", probe]).returncode:
        if config.getoption("--require-gpu"):
            raise pytest.UsageError("--require-gpu: there is no usable GPU; see `interop info`")
        os.environ["JAX_PLATFORMS"] = "cpu"
        sim.load()
    cuda.prepare()
    # Loading interop's kernels would wait for a latch too.
    interop.empty((2, 2, 2), "uint8").T.copy().sync()
    # The driver makes room for more streams now and then, which would wait for a latch.
    [cuda.RawStream() for _ in range(512)]


def pytest_report_header():
    name = cuda.call("cuDeviceGetName", 64, 0).split(b"\0")[0].decode()
    return f"driver: {name}" + (", so tests/gpu is left out" if sim.library else "")


def pytest_ignore_collect(collection_path):
    return True if sim.library and collection_path.name == "gpu" else None


def pytest_collection_modifyitems(config, items):
    wanted = {"sim": sim.library, "sanitize": config.getoption("--sanitize")}
    wanted["children"] = not cuda.Latch.disabled
    for marker in (marker for marker, runs in wanted.items() if not runs):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(marker)])
        items[:] = [item for item in items if not item.get_closest_marker(marker)]


def _fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--require-gpu"):
        report.outcome, report.longrepr = (
            "failed",
            f"skipped under --require-gpu: {report.longrepr}",
        )
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


def pytest_collection_finish():
    gc.freeze()  # collections then skip the libraries' own objects


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture
def tracker():
    mr = interop.TrackingResource(interop.DeviceMemoryResource())
    interop.install(mr, libraries=[])
    yield mr
    interop.uninstall()


def _settle(expected):
    """Libraries drop arrays from their own threads, and the driver its graphs, a little later."""
    deadline = time.monotonic() + 2
    interop.drain()
    while _native.unreturned() > expected and time.monotonic() < deadline:
        gc.collect()
        if "jax" in sys.modules:
            sys.modules["jax"].live_arrays()
        interop.drain()
    return _native.unreturned()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    gc.collect(0)
    interop.drain()
    before = _native.unreturned()
    latches, processes = cuda.Latch.made, process.started
    try:
        result = yield
    except AssertionError:
        if cuda.Latch.disabled and cuda.Latch.made > latches:
            pytest.xfail("its latch was open")
        raise
    finally:
        interop.configure(ordering="auto", max_held_bytes=1 << 30, max_copy_threads="auto")
        violations = sim.take_violations()
    if not item.get_closest_marker("leaks"):
        assert _settle(before) <= before, "the test left memory alive"
    if sim.library and process.started > processes:
        assert item.get_closest_marker("children"), "it starts a process, so mark it `children`"
    assert not violations + sim.take_violations()
    assert cuda.current_context() == int(cuda.primary())
    return result
