"""Races that a team passes over, on the command line and under pytest."""

import textwrap

import pytest
from support import checking, process
from support.checking import FIRST, START

pytestmark = [pytest.mark.children, pytest.mark.sim]

PACKAGE = """\
from cuda.bindings import driver
class Cache:
    def evict(stream, x):
        driver.cuMemsetD32Async(x, 3, 16, stream)
    def known(stream, x):
        driver.cuMemsetD32Async(x, 3, 16, stream)  # interop: ignore
"""
# One race in the package, and one of the program's own.
TWO = """\
from model.cache import Cache
def step():
    fill(a, x)
    Cache.evict(b, x)
def main():
    step()
    y = device()
    fill(a, y)
    fill(b, y)
main()
"""


@pytest.fixture(autouse=True)
def package(tmp_path):
    checking.install(tmp_path, {"model/cache.py": PACKAGE})


@pytest.mark.parametrize(
    ("program", "ignored"),
    [
        ("fill(a, x)  # interop: ignore\nfill(b, x)", 1),
        ("fill(a, x)\nfill(b, x)  # noqa #interop:ignore, as it is harmless", 1),
        ("fill(a, x)\nfill(\n    b,\n    x,\n)  # interop: ignore", 1),
        ("from model.cache import Cache\nfill(a, x)\nCache.known(b, x)", 1),
        ("fill(a, x)\n# interop: ignore\nfill(b, x)", 0),
        ("if a:  # interop: ignore\n    fill(a, x), fill(b, x)", 0),
        ("fill(a, x)\nfill(b, x)  # interop: ignored", 0),
    ],
)
def test_a_comment_on_either_line(check, program, ignored):
    result = check(program)
    assert (len(result.ignored), len(result.findings)) == (ignored, 1 - ignored)
    assert result.returncode == 1 - ignored and ("1 ignored" in result.stderr) == ignored


@pytest.mark.parametrize(
    ("pattern", "ignored"),
    [
        ("package:model", 1),
        ("package:model.cache", 1),
        ("package:mod", 0),
        ("package:cuda", 0),  # every launch passes through it
        ("file:model/*.py", 1),
        ("file:cache.py:4", 1),
        ("file:cache.py:6", 0),
        ("file:ache.py", 0),
        ("file:./script.py", 2),
        (f"file:script.py:{FIRST + 8}", 1),
        ("function:evict", 1),
        ("function:Cache.*", 1),
        ("function:step", 1),
        ("function:main", 1),  # it only called the function that has the other
        ("op:cuMemsetD32*", 1),
        ("op:aten::sum", 0),
    ],
)
def test_a_pattern(check, pattern, ignored):
    result = check(TWO, "--ignore", pattern, "script.py")
    assert (len(result.ignored), len(result.findings)) == (ignored, 2 - ignored)
    assert result.unmatched == [pattern] * (not ignored)
    assert (f"nothing matched the pattern {pattern}" in result.stderr) == (not ignored)


def test_a_pattern_tells_apart_races_that_are_shown_as_one(check):
    checking.install(check.args[0], {"outer.py": "def one(f, *x): f(*x)\ndef two(f, *x): f(*x)"})
    program = """
        import outer
        for way in (outer.one, outer.two):
            x = device()
            fill(a, x), way(fill, b, x)
    """
    assert [found["count"] for found in check(program).findings] == [2]
    result = check(program, "--ignore", "function:two", "script.py")
    assert [found["count"] for found in result.findings + result.ignored] == [1, 1]


def test_the_nearest_project_adds_its_patterns(env, tmp_path):
    table = '[tool.interop.check]\nignore = ["package:model", "op:none"]'
    (tmp_path / "pyproject.toml").write_text(table, "utf-8-sig", newline="\r\n")
    (inside := tmp_path / "inside").mkdir()
    (inside / "pyproject.toml").write_text("[tool.ruff]")
    result = checking.simulated(inside, TWO, "--ignore", "function:main", "script.py", **env)
    assert (result.returncode, len(result.ignored), result.unmatched) == (0, 2, ["op:none"])


@pytest.mark.parametrize(
    ("pattern", "project", "message"),
    [
        ("model", "", "must start with file:, function:, package: or op:"),
        ("file:", "", "needs a path"),
        ("package:torch-geometric", "", "needs a name that import takes"),
        ("function:step()", "", "needs a function's name"),
        ("op:x", "[tool.interop.check]\nignore = ['fil:x']", "pyproject.toml: the pattern 'fil:x'"),
        ("op:x", "[tool.interop.check]\nignore = [1]", "is a string, not 1"),
        ("op:x", "[tool.interop.check]\nignore = 'op:x'", "a list of patterns"),
        ("op:x", "[tool.interop.check]\nignores = []", "takes only `ignore`"),
        ("op:x", "[tool.interop", "pyproject.toml: Expected"),
    ],
)
def test_a_bad_pattern_is_an_error_before_the_program_runs(
    env, tmp_path, pattern, project, message
):
    (tmp_path / "pyproject.toml").write_text(project)
    words = ["-m", "interop", "check", "--ignore", pattern, "--", "-c", "print('ran')"]
    result = process.python(*words, cwd=tmp_path, **env)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


TESTS = """
import pytest, unittest
def race():
    x = device()
    fill(a, x)
    fill(b, x)
@pytest.mark.interop_ignore
def test_ignored(): race()
@pytest.mark.interop_ignore("function:race")
def test_ignored_by_a_pattern(): race()
@pytest.mark.interop_ignore("op:another")
def test_not_matched(): race()
@pytest.mark.xfail(strict=True, raises=interop.RaceError)
def test_known(): race()
@pytest.mark.xfail(strict=True)
def test_mended(): pass
@pytest.mark.xfail(raises=KeyError)
def test_expected_to_fail_in_another_way(): race()
def test_skipped_too_late():
    race()
    pytest.skip()
def test_wrong_as_well():
    race()
    assert 1 == 2
class Case(unittest.TestCase):
    def test_in_a_class(self): race()
"""


@pytest.fixture
def run_pytest(env, tmp_path):
    def run(tests, *words):
        (tmp_path / "test_it.py").write_text(START + textwrap.dedent(tests))
        command = ["-m", "pytest", "-p", "interop_pytest", "--strict-markers", "-rA", *words]
        return process.python(*command, "test_it.py", cwd=tmp_path, **env)

    return run


@pytest.mark.parametrize("workers", [[], ["-n", "2"]])
def test_markers(run_pytest, workers):
    if workers:
        pytest.importorskip("xdist")
    output = run_pytest(TESTS, "--interop-check", "--interop-stacks", *workers).stdout
    assert "6 failed, 2 passed, 1 xfailed" in output, output
    for text in (
        "XFAIL test_it.py::test_known",
        "PASSED test_it.py::test_ignored_by_a_pattern",
        "interop check: 2 races ignored",
        "nothing matched the pattern op:another",
        "assert 1 == 2",
        "in test_wrong_as_well, test_it.py",
    ):
        assert text in output
    assert "pattern function:race" not in output


def test_the_marker_is_known_without_the_check(run_pytest):
    assert "2 passed" in run_pytest(TESTS, "-k", "test_ignored").stdout


def test_pytest_takes_patterns_from_its_options_and_the_project(run_pytest, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.interop.check]\nignore = ["package:model"]')
    tests = TWO.replace("def main", "def test_main").removesuffix("main()\n")
    assert "1 failed" in run_pytest(tests, "--interop-check").stdout
    result = run_pytest(tests, "--interop-check", "--interop-ignore=function:test_main")
    assert not result.returncode and "2 races ignored" in result.stdout


@pytest.mark.parametrize(("given", "option"), [("'race'", "op:x"), ("why=1", "op:x"), ("", "x")])
def test_a_bad_pattern_stops_pytest(run_pytest, given, option):
    tests = f"import pytest\n@pytest.mark.interop_ignore({given})\ndef test_it(): print('ran')"
    result = run_pytest(tests, "--interop-check", f"--interop-ignore={option}")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "pattern" in result.stderr
    assert "passed" not in result.stdout
