"""`interop check` and its pytest plugin, from the command line to the report."""

import json
import signal
import sys
import textwrap

import pytest
from cuda import pathfinder
from support import checking, process
from support.checking import FIRST, START

pytestmark = pytest.mark.sim

RACE = "fill(a, x)\nfill(b, x)\n"


@pytest.mark.children
def test_a_finding_names_its_lines_and_a_fix(check):
    result = check(RACE + "sys.exit(7)")
    assert (result.returncode, result.status, result.launches) == (1, 7, 2)
    (found,) = result.findings
    assert [found[use]["site"]["line"] for use in ("earlier", "later")] == [FIRST, FIRST + 1]
    for text in (
        "Unordered access: two streams",
        f"script.py:{FIRST - 1}  x = device()",
        "64.0 KiB from the driver",
        f"script.py:{FIRST}  fill(a, x)",
        "written by cuMemsetD8Async on stream 0x",
        f"(from script.py:{FIRST + 1}), have its stream wait",
        "interop check: 1 race, in 2 launches by 1 process",
    ):
        assert text in result.stderr


@pytest.mark.children
def test_a_call_that_cupti_refuses_is_unseen_if_the_driver_has_it(check):
    assert check(RACE).unseen == []
    result = check(RACE, SIM_REFUSED_CALL="cuEventQuery")
    assert len(result.findings) == 1 and result.unseen == ["the calls of cuEventQuery"]


@pytest.mark.children
def test_cupti_12_beside_a_library_for_cuda_13(check):
    load = """
        import glob, nvidia
        ctypes.CDLL(glob.glob(f"{nvidia.__path__[0]}/cu13/lib/libcudart.so.13")[0])
    """
    assert check("", SIM_CUPTI_12="1").unseen == check(load).unseen == []
    assert "a finding may be false" in check(load, SIM_CUPTI_12="1").unseen[0]


@pytest.mark.children
def test_our_own_pool_is_seen(check):
    result = check("""
        buffer = interop.empty(64, "uint8")
        buffer.__dlpack__(stream=1), cuda.sync()
        fill(a, buffer.handle)
        del buffer
        buffer = interop.empty(64, "uint8")
        fill(0, buffer.handle)
    """)
    (found,) = result.findings
    assert (found["kind"], found["earlier"]["block"]["pool"]) == ("early reuse", "interop")
    assert found["hand_over"]["site"]["line"] == FIRST + 2 and "record_stream" in found["fix"]


@pytest.mark.children
def test_repeats_are_counted_across_threads_and_processes_however_they_end(check):
    result = check("""
        import subprocess, threading
        def race():
            cuda.prepare()
            for _ in range(3):
                x = device()
                fill(a, x)
                fill(b, x)
        thread = threading.Thread(target=race)
        thread.start(), thread.join()
        if sys.argv[1:]:
            os._exit(0)
        subprocess.run([sys.executable, __file__, "child"])
        os.kill(os.getpid(), 9)
    """)
    assert ([found["count"] for found in result.findings], result.processes) == ([6], 2)
    assert result.status == 128 + signal.SIGKILL and result.stderr.count("(6 times)") == 1


@pytest.mark.children
def test_a_signal_reaches_the_program_and_there_is_still_a_report(check):
    result = check(RACE + "os.kill(os.getppid(), 15)\nimport time; time.sleep(60)")
    assert (result.status, len(result.findings)) == (128 + signal.SIGTERM, 1)


@pytest.mark.children
@pytest.mark.parametrize("name", ["SIGKILL", "SIGSEGV", "SIGINT"])
def test_a_run_that_ends_by_a_signal_is_not_called_clean(check, name):
    result = check(f"import signal\nfill(a, x)\nsignal.raise_signal(signal.{name})")
    assert result.returncode == 128 + getattr(signal, name) and "no races" not in result.stderr
    assert f"was ended by signal {getattr(signal, name):d}" in result.stderr


@pytest.mark.children
def test_a_report_replaces_only_an_earlier_report_and_only_at_the_end(env, tmp_path):
    def check_into(name, program=""):
        (tmp_path / "x.py").write_text(program)
        return process.python("-m", "interop", "check", "--json", name, "x.py", cwd=tmp_path, **env)

    for text in ("print(1)", '{"lr": 1}', "{broken"):
        (tmp_path / "mine").write_text(text)
        result = check_into("mine", "print('ran')")
        assert (result.returncode, result.stdout) == (2, "") and "is no report" in result.stderr
        assert (tmp_path / "mine").read_text() == text
    assert not check_into("report", "import os; assert not os.path.exists('report')").returncode
    assert not check_into("report", "assert 'findings' in open('report').read()").returncode
    assert check_into("made", "open('made', 'w').write('weights')").returncode == 2
    assert (tmp_path / "made").read_text() == "weights"


@pytest.mark.children
def test_modules_and_commands(check, tmp_path):
    shown = RACE + "print(sys.argv[1:])"
    for words in (["-m", "script"], ["--", "-m", "script"], ["tool"], ["./tool"]):
        (tmp_path / "tool").write_text(f'#!/bin/sh\nexec {sys.executable} script.py "$@"')
        (tmp_path / "tool").chmod(0o755)
        result = check(shown, *words, "--strict", "-m", "--", "x")
        assert (result.stdout, len(result.findings)) == ("['--strict', '-m', '--', 'x']\n", 1)


@pytest.mark.children
def test_it_says_what_it_could_not_see(check):
    start = "from support import cupti\ncupti.emit('cuMemcpyHtoA_v2')\n"
    result = check(start + "cupti.library().take_over()\n" + RACE)
    assert not result.returncode and "no GPU work was seen" in result.stderr
    assert "not seen: the work of cuMemcpyHtoA" in result.stderr
    assert "not seen: the work after a profiler" in result.stderr


@pytest.mark.children
def test_the_programs_text_stays_text(check):
    name = 'é"\x1b[2J\U0001f600.py'
    result = check(RACE.replace("\n", "  # \x1b[31m\n"), name=name)
    assert result.findings[0]["later"]["site"]["file"].endswith(name)
    assert "\x1b" not in result.stderr and "\\x1b[31m" in result.stderr


@pytest.mark.children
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

    def find_nothing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", find_nothing)
    with pytest.raises(checked.CannotCheckError, match=r"pip install '.\[check\]'"):
        checked.start("unused")


@pytest.mark.children
def test_a_child_that_cannot_be_checked_is_named(check):
    result = check("""
        import subprocess
        subprocess.run([sys.executable, "-c", ""], env=os.environ | {"SIM_PROFILER": "1"})
    """)
    assert "a process in which CUPTI cannot be used" in result.unseen[0]


@pytest.mark.children
def test_the_plugin_fails_the_guilty_tests(env, tmp_path):
    (tmp_path / "child.py").write_text(START + RACE)
    tests = """
        import pytest, subprocess
        @pytest.mark.parametrize("racy", [True, False, 1.0])
        def test_fills(racy):
            x = device()
            fill(a, x)
            fill(b if racy else a, x)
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


@pytest.mark.children
def test_torchs_operations_are_understood(env):
    """Fails when a new torch has moved what the checker reads."""
    pytest.importorskip("torch")
    program = "import torch; print(torch.nn.Linear(2, 3)(torch.cat([torch.ones(1)] * 2)).shape)"
    result = checking.check("--", "-c", program, **env)
    assert (result.stdout, result.unseen) == ("torch.Size([3])\n", [])


@pytest.mark.children
@pytest.mark.parametrize("profiler", ["profiler", "profiler_legacy"])
def test_torchs_other_observers_see_every_operation(env, profiler):
    pytest.importorskip("torch")
    program = f"""
import torch, torch.autograd.profiler_legacy
with torch.autograd.{profiler}.profile() as profile:
    torch.ones(2, 3).t().contiguous()
print(*sorted(each.name for each in profile.function_events))"""
    plain = process.python("-c", program).stdout
    assert "aten::t " in plain and checking.check("--", "-c", program, **env).stdout == plain


@pytest.mark.children
def test_safe_alone_replaces_no_allocator(tmp_path):
    program = """
import json, os
from interop._intercept import exports
print(json.dumps([len(exports.listeners), "NUMBA_CUDA_MEMORY_MANAGER" in os.environ]))"""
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


@pytest.mark.children
@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"SIM_CUDA_12": "1"}, "the arguments of kernels"),
        ({"SIM_REFUSED_CALL": "cuEventQuery"}, "the calls of cuEventQuery"),
    ],
)
def test_a_strict_check_that_could_not_see_fails_in_its_own_way(
    check, env, tmp_path, variables, cause
):
    program = "opaque('k', 1)(a, x)\ndef test_nothing(): assert a"
    assert (
        check(program, **variables).returncode
        == check(program, "--strict", "script.py").returncode
        == 0
    )
    result = check(program, "--strict", "script.py", **variables)
    message = f"a strict check fails, since it could not see {cause}"
    assert (result.returncode, result.faults) == (3, result.unseen) and message in result.stderr

    command = ["-m", "pytest", "-p", "interop_pytest", "--interop-strict", "script.py"]
    result = process.python(*command, cwd=tmp_path, **env | variables)
    assert result.returncode == 1 and message in result.stdout


@pytest.mark.children
def test_a_limit_of_the_checker_does_not_fail_a_strict_check(check):
    result = check("opaque('k', 1)(a, pinned().ctypes.data)", "--strict", "script.py")
    assert (result.returncode, result.faults) == (0, []) and result.unseen
