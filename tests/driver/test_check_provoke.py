"""`interop run --provoke` makes a race that the checker found go wrong."""

import functools
import json
import textwrap

import pytest
from support import checking, process

pytestmark = [pytest.mark.children, pytest.mark.sim]

START = """\
fixed = "fixed" in sys.argv
y, h = device(), pinned()
def value(address):
    return int(cuda.fetch(address, 64)[0])
fill(a, x, value=1), fill(a, y, value=1), cuda.sync()
"""
# Each prints 1 if its two accesses are made in the order of its lines.
PROGRAMS = {
    "read too soon": """
        fill(a, x, value=0), cuda.sync()
        fill(a, x, value=1)
        if fixed: wait(b, a)
        copy(b, y, x)
        print(value(y))
    """,
    "overwritten under a reader": """
        copy(a, y, x)
        if fixed: cuda.sync(a)
        fill(b, x, value=7)
        print(value(y))
    """,
    "downloaded too soon, by a call that blocks": """
        seen = np.zeros(64, "u1")
        fill(a, x, value=0), cuda.sync()
        fill(a, x, value=1)
        copy(a if fixed else b, seen, x)
        print(seen[0])
    """,
    "one line on two streams": """
        for stream, byte in ((a, 7), (a if fixed else b, 1)):
            fill(stream, x, value=byte)
        print(value(x))
    """,
    "a double buffer, two turns later": """
        slots, done = [x, x + 64], {}
        for turn in range(3):
            if fixed and turn == 2: call("cuStreamWaitEvent", a, done[0], 0)
            fill(a, slots[turn % 2], value=turn + 1)
            wait(b, a)
            copy(b, y + 64 * turn, slots[turn % 2])
            done[turn] = record(b)
        print(value(y))
    """,
    "the host reads too soon": """
        copy(a, h, x)
        if fixed: call("cuEventSynchronize", record(a))
        print(h[0])
    """,
    "the host refills too soon": """
        h[:] = 1
        copy(a, y, h)
        if fixed: cuda.sync()
        h[:] = 7
        print(value(y))
    """,
    "a graph reads too late": """
        with cuda.Graph(a) as graph:
            copy(a, y, x)
        graph.replay()
        if fixed: wait(b, a)
        fill(b, x, value=7)
        print(value(y))
    """,
    "a kernel on our pool's memory": """
        buffer = interop.empty(64, "u1")
        buffer.fill(1), buffer.__dlpack__(stream=1), cuda.sync()
        seen = cuda.read(a, buffer.handle, 64)
        if fixed: buffer.record_stream(a)
        del buffer
        again = interop.empty(64, "u1")
        again.fill(7)
        cuda.sync(), print(seen[0])
    """,
}


@pytest.fixture
def python(tmp_path, env):
    return functools.partial(process.python, cwd=tmp_path, **env)


@pytest.fixture
def provoke(tmp_path, python):
    """Checks a program, and gives a function that runs it provoked."""

    def prepare(program):
        (tmp_path / "it.py").write_text(checking.START + START + textwrap.dedent(program))
        checked = python("-m", "interop", "check", "--strict", "--json", "races.json", "it.py")
        assert checked.returncode == 1 and "Traceback" not in checked.stderr, checked.stderr
        return lambda *words: python(
            "-m", "interop", "run", "--provoke", "races.json", "it.py", *words
        )

    return prepare


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_race_bites_and_its_twin_is_not_held_up(provoke, python, name):
    provoked = provoke(PROGRAMS[name])
    assert python("it.py").stdout == "1\n"
    racy, twin = provoked(), provoked("fixed")
    assert not racy.returncode and racy.stdout != "1\n" and ": provoked 1 time" in racy.stderr
    assert twin.stdout == "1\n" and "not provoked, since the program waited" in twin.stderr


def test_every_turn_of_a_loop_is_provoked(provoke):
    result = provoke("""
        wrong = 0
        for _ in range(20):
            fill(a, x, value=1), cuda.sync()
            copy(a, y, x)
            fill(b, x, value=7)
            wrong += value(y) == 7
        print(wrong)
    """)()
    assert result.stdout == "20\n" and "provoked 20 times" in result.stderr


def test_a_hold_times_out_and_then_a_loop_is_left_alone(provoke):
    result = provoke("""
        stalls = 0
        for _ in range(6 if fixed else 1):
            copy(a, y, x)
            if fixed:
                stalls += not cuda.is_idle(a)
                while not cuda.is_idle(a): pass
            fill(b, x)
            cuda.sync()
        print(stalls)
    """)("fixed")
    assert result.stdout == "3\n" and "timed out, since the second line" in result.stderr


def test_it_says_when_the_lines_have_moved(provoke, tmp_path):
    provoked = provoke(PROGRAMS["read too soon"])
    script = tmp_path / "it.py"
    script.write_text("\n" * 50 + script.read_text())
    result = provoked()
    assert result.stdout == "1\n" and "not reached. If the lines have moved" in result.stderr


def test_a_report_with_no_inner_lines_serves_too(provoke, tmp_path):
    provoked = provoke(PROGRAMS["read too soon"])
    report = json.loads((tmp_path / "races.json").read_text())
    for use in ("earlier", "later"):
        site = report["findings"][0][use]["site"]
        report["findings"][0][use]["site"] = {key: site[key] for key in ("file", "line")}
    (tmp_path / "races.json").write_text(json.dumps(report), "utf-16")
    assert provoked().stdout == "0\n"


def test_a_child_is_provoked_and_a_block_still_checks(provoke):
    result = provoke("""
        import contextlib, subprocess
        if "child" not in sys.argv:
            sys.exit(subprocess.call([sys.executable, __file__, "child"], cwd="/"))
        with contextlib.suppress(interop.RaceError), interop.check() as result:
            copy(a, y, x)
            fill(b, x, value=7)
        print(value(y), len(result.findings))
    """)()
    assert result.stdout == "7 1\n" and "provoked 1 time" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ("", "is not from `interop check --json`: Expecting value"),
        ("[]", "is not from `interop check --json`"),
        ('{"version": 2}', "its version is 2"),
        ('{"version": 1, "findings": [{}]}', "it has no 'kind'"),
        ('{"version": 1, "findings": []}', "lists no race"),
    ],
)
def test_a_bad_file_is_an_error_before_the_program_runs(python, tmp_path, text, message):
    if text is not None:
        (tmp_path / "races.json").write_text(text)
    result = python("-m", "interop", "run", "--provoke", "races.json", "--", "-c", "print('ran')")
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_so_is_a_missing_cupti(provoke, python):
    provoke(PROGRAMS["read too soon"])
    words = ["-m", "interop", "run", "--provoke", "races.json", "it.py"]
    result = python(*words, INTEROP_CUPTI="/nowhere.so")
    assert (result.returncode, result.stdout) == (2, "") and "CUPTI cannot be used" in result.stderr
