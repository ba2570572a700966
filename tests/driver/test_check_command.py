"""`interop check` and its pytest plugin, from the command line to the report."""

import json
import os
import signal
import sys
import textwrap

import pytest
from support import checking, cupti, process

pytestmark = pytest.mark.sim

START = """\
import ctypes, os, sys
import interop
from support import cuda, cupti
from support.cupti import call
emit = cupti.library().emit
cuda.prepare()
a, b = cuda.RawStream(), cuda.RawStream()
address = ctypes.c_uint64(1 << 40)
def allocate(): emit(*call("cuMemAlloc_v2", ctypes.addressof(address), 4096))
def fill(stream, at=address.value, name="cuMemsetD8Async"): return call(name, at, 0, 64, stream)
allocate()
"""
FIRST = START.count("\n") + 1
RACE = "emit(*fill(a.handle))\nemit(*fill(b.handle))\n"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"INTEROP_CUPTI": cupti.build(tmp_path_factory.mktemp("cupti"))}


@pytest.fixture
def check(env, tmp_path):
    def run(body, *words, name="script.py", **options):
        (tmp_path / name).write_text(START + textwrap.dedent(body))
        return checking.check(*(words or [name]), cwd=tmp_path, **env, **options)

    return run


def test_a_finding_names_its_lines_and_a_fix(check):
    result = check(RACE + "sys.exit(7)")
    assert (result.returncode, result.status, result.launches) == (1, 7, 2)
    (found,) = result.findings
    assert [found[use]["site"]["line"] for use in ("earlier", "later")] == [FIRST, FIRST + 1]
    for text in (
        "Unordered access: two streams",
        f"script.py:{FIRST - 3}  def allocate()",
        "4.0 KiB from the driver",
        f"script.py:{FIRST}  emit(*fill(a.handle))",
        "written by cuMemsetD8Async on stream 0x",
        f"before script.py:{FIRST + 1}, have its stream wait",
        "interop check: 1 race, in 2 launches by 1 process",
    ):
        assert text in result.stderr


BETWEEN = {
    "an event": ('call("cuEventRecord", 8, a.handle)', 'call("cuStreamWaitEvent", b.handle, 8, 0)'),
    "a sync": ('call("cuStreamSynchronize", a.handle)',),
    "a query": ('call("cuEventRecord", 8, a.handle)', 'call("cuEventQuery", 8)'),
    "a download": ('call("cuMemcpyDtoHAsync_v2", id(a), address.value + 64, 8, a.handle)',),
    "not ready": ('call("cuEventRecord", 8, a.handle)', 'call("cuEventQuery", 8, result=600)'),
    "not a wait": (
        'call("cuMemcpyDtoDAsync_v2", address.value + 128, address.value + 64, 8, a.handle)',
    ),
}


@pytest.mark.parametrize("between", BETWEEN)
def test_what_orders_two_streams(check, between):
    calls = "".join(f"emit(*{each})\n" for each in BETWEEN[between])
    result = check(f"emit(*fill(a.handle))\n{calls}emit(*fill(b.handle))\nsys.exit(3)")
    assert result.returncode == (1 if between.startswith("not") else 3), result.stderr


def test_stream_0_is_the_per_thread_one_in_those_calls(check):
    result = check('emit(*fill(a.handle))\nemit(*fill(0, name="cuMemsetD8Async_ptsz"))')
    assert result.findings[0]["later"]["stream"] == "per-thread"


def test_our_own_pool_is_seen(check):
    result = check("""
        buffer = interop.empty(64, "uint8")
        buffer.__dlpack__(stream=1)
        emit(*fill(a.handle, buffer.handle))
        del buffer
        buffer = interop.empty(64, "uint8")
        emit(*fill(0, buffer.handle))
    """)
    (found,) = result.findings
    assert (found["kind"], found["earlier"]["block"]["pool"]) == ("early reuse", "interop")
    assert found["hand_over"]["site"]["line"] == FIRST + 2 and "record_stream" in found["fix"]


def test_repeats_are_counted_across_threads_and_processes_however_they_end(check):
    result = check("""
        import subprocess, threading
        def race():
            for _ in range(3):
                allocate()
                emit(*fill(a.handle))
                emit(*fill(b.handle))
        thread = threading.Thread(target=race)
        thread.start(), thread.join()
        if sys.argv[1:]:
            os._exit(0)
        subprocess.run([sys.executable, __file__, "child"])
        os.kill(os.getpid(), 9)
    """)
    assert ([found["count"] for found in result.findings], result.processes) == ([6], 2)
    assert result.status == 128 + signal.SIGKILL and result.stderr.count("(6 times)") == 1


def test_a_signal_reaches_the_program_and_there_is_still_a_report(check):
    result = check(RACE + "os.kill(os.getppid(), 15)\nimport time; time.sleep(60)")
    assert (result.status, len(result.findings)) == (128 + signal.SIGTERM, 1)


def test_modules_and_commands(check, tmp_path):
    shown = RACE + "print(sys.argv[1:])"
    for words in (["-m", "script"], ["--", "-m", "script"], ["tool"], ["./tool"]):
        (tmp_path / "tool").write_text(f'#!/bin/sh\nexec {sys.executable} script.py "$@"')
        (tmp_path / "tool").chmod(0o755)
        result = check(shown, *words, "--strict", "-m", "--", "x")
        assert (result.stdout, len(result.findings)) == ("['--strict', '-m', '--', 'x']\n", 1)


def test_it_says_what_it_could_not_see(check):
    result = check('emit(*call("cuMemcpyHtoA_v2"))\ncupti.library().take_over()\n' + RACE)
    assert not result.returncode and "no GPU work was seen" in result.stderr
    assert "not seen: the work of cuMemcpyHtoA" in result.stderr
    assert "not seen: the work after a profiler" in result.stderr


def test_the_programs_text_stays_text(check):
    name = 'é"\x1b[2J\U0001f600.py'
    result = check(RACE.replace("\n", "  # \x1b[31m\n"), name=name)
    assert result.findings[0]["later"]["site"]["file"].endswith(name)
    assert "\x1b" not in result.stderr and "\\x1b[31m" in result.stderr


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        (["x.py"], {"SIM_PROFILER": "1"}, "a profiler already has it"),
        (["x.py"], {"INTEROP_CUPTI": "/nowhere.so"}, "/nowhere.so: cannot open"),
        (["--json", "/nowhere/x", "x.py"], {}, "--json: "),
        (["no-such-command"], {}, "neither a script nor a command"),
        ([], {}, "check needs a script"),
    ],
)
def test_it_stops_before_the_program_with_the_reason(env, tmp_path, words, variables, message):
    (tmp_path / "x.py").write_text("print('ran')")
    result = process.python("-m", "interop", "check", *words, cwd=tmp_path, **env | variables)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_it_says_how_to_get_cupti(monkeypatch):
    from interop._check import process as checked

    monkeypatch.setattr(os.path, "exists", lambda _: False)
    with pytest.raises(checked.CannotCheckError, match=r"pip install '.\[check\]'"):
        checked.start("unused")


def test_a_child_that_cannot_be_checked_is_named(check):
    result = check("""
        import subprocess
        subprocess.run([sys.executable, "-c", ""], env=os.environ | {"SIM_PROFILER": "1"})
    """)
    assert "a process in which CUPTI cannot be used" in result.unseen[0]


def test_the_plugin_fails_the_guilty_tests(env, tmp_path):
    (tmp_path / "child.py").write_text(START + RACE)
    tests = """
        import pytest, subprocess
        @pytest.mark.parametrize("racy", [True, False, 1.0])
        def test_fills(racy):
            allocate()
            emit(*fill(a.handle))
            emit(*fill(b.handle if racy else a.handle))
        def test_child():
            subprocess.run([sys.executable, "child.py"], check=True)
    """
    (tmp_path / "test_it.py").write_text(START + textwrap.dedent(tests))
    command = ["-m", "pytest", "-p", "interop_pytest", "-v", "test_it.py"]
    assert not process.python(*command, cwd=tmp_path, **env).returncode
    output = process.python(*command, "--interop-check", cwd=tmp_path, **env).stdout
    assert "3 failed, 1 passed" in output and "test_fills[False] PASSED" in output
    assert "interop check: Unordered access" in output and "child.py:" in output

    (tmp_path / "test_it.py").write_text(START + RACE + "def test_nothing(): assert a")
    result = process.python(*command, "--interop-check", cwd=tmp_path, **env)
    assert result.returncode == 1 and "outside any test: Unordered" in result.stdout


def test_torchs_operations_are_understood(env):
    """Fails when a new torch has moved what the checker reads."""
    pytest.importorskip("torch")
    program = "import torch; print(torch.nn.Linear(2, 3)(torch.cat([torch.ones(1)] * 2)).shape)"
    result = checking.check("--", "-c", program, **env)
    assert (result.stdout, result.unseen) == ("torch.Size([3])\n", [])


def test_torch_is_spared_telling_of_views_until_a_profiler_asks(env):
    """Fails when a new torch has moved the flag, which would make checking slower."""
    pytest.importorskip("torch")
    program = """
import torch
from interop._check import _engine
def profiled():
    with torch.autograd.profiler.profile() as profile:
        torch.ones(2, 3).t().contiguous()
    return {"aten::t", "aten::empty", "aten::copy_"} & {e.name for e in profile.function_events}
stop, _engine.stop_ignoring_torch_operations = _engine.stop_ignoring_torch_operations, int
print(len(profiled()))
_engine.stop_ignoring_torch_operations = stop
print(len(profiled()))"""
    assert checking.check("--", "-c", program, **env).stdout.split() == ["1", "3"]


def test_safe_alone_replaces_no_allocator(tmp_path):
    program = """
import json, os
from interop.adapters import exports
print(json.dumps([len(exports._listeners), "NUMBA_CUDA_MEMORY_MANAGER" in os.environ]))"""
    (tmp_path / "script.py").write_text(program)
    for options, expected in (
        ("", [0, True]),
        ("--safe", [1, False]),
        ("--safe --track", [1, True]),
    ):
        result = process.python(
            "-m", "interop", "run", *options.split(), "-m", "script", cwd=tmp_path
        )
        assert json.loads(result.stdout) == expected
