"""The lines that a finding names, in the program and in its packages."""

import textwrap

import pytest
from support import checking
from support.checking import FIRST

pytestmark = [pytest.mark.children, pytest.mark.sim]

PACKAGE = """\
from cuda.bindings import driver
def generate(a, b, x):
    offload(a, x)
    prefetch(b, x)
def offload(stream, x):
    driver.cuMemsetD8Async(x, 1, 64, stream)
def prefetch(stream, x):
    driver.cuMemsetD8Async(x, 2, 64, stream)
def evict(stream, x):
    driver.cuMemsetD8Async(x, 3, 64, stream)
def churn(a, b, x):
    offload(a, x), prefetch(b, x), evict(a, x)
def later(event, stream, x):
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    event.wait(), prefetch(stream, x)
def compiled(graph, stream, x):
    return lambda *inputs: offload(stream, x) or graph(*inputs)
"""
FILL = "from cuda.bindings.driver import cuMemsetD8Async as put\n"


@pytest.fixture(autouse=True)
def package(tmp_path):
    checking.install(tmp_path, {"model/cache.py": PACKAGE, "model/__init__.py": ""})


def inner_lines(finding):
    return tuple(finding[use]["site"]["inner"]["line"] for use in ("earlier", "later"))


def test_a_race_in_a_package_has_its_line_there_and_the_programs(check):
    result = check("from model import cache\ncache.generate(a, b, x)")
    (found,) = result.findings
    site = found["later"]["site"]
    assert site["file"].endswith("script.py") and site["line"] == FIRST + 1
    assert [(each["function"], each["line"], each["origin"]) for each in site["stack"]] == [
        ("<module>", FIRST + 1, "program"),
        ("generate", 4, "package"),
        ("prefetch", 8, "package"),
    ]
    shown = f"""\
          first        model/cache.py:6  driver.cuMemsetD8Async(x, 1, 64, stream)
                         from script.py:{FIRST + 1}  cache.generate(a, b, x)
    """
    assert textwrap.indent(textwrap.dedent(shown), "  ") in result.stderr
    assert found["fix"].startswith(f"before model/cache.py:8 (from script.py:{FIRST + 1}), ")
    assert "in generate" not in result.stderr


def test_an_option_shows_whole_stacks(check):
    result = check("from model import cache\ncache.generate(a, b, x)", "--stacks", "script.py")
    assert "in prefetch, model/cache.py:8\n" in result.stderr
    assert "in generate, model/cache.py:4\n" in result.stderr


def test_repeats_are_told_apart_by_the_inner_lines(check):
    result = check("from model import cache\nfor _ in 'abc': cache.churn(a, b, device())")
    assert [(inner_lines(found), found["count"]) for found in result.findings] == [
        ((6, 8), 3),
        ((8, 10), 3),
    ]


@pytest.mark.parametrize(
    "start",
    [
        "done = pool.submit(cache.later, go, b, x).result",
        "(thread := Thread(target=cache.later, args=(go, b, x))).start(); done = thread.join",
    ],
)
def test_a_packages_thread_keeps_its_line_and_borrows_the_one_that_gave_it_work(check, start):
    result = check(f"""\
        from model import cache
        from concurrent.futures import ThreadPoolExecutor
        from threading import Event, Thread
        pool, go = ThreadPoolExecutor(1), Event()
        pool.submit(int).result()
        {start}
        cache.offload(a, x)
        go.set(), done()
    """)
    (found,) = result.findings
    site = found["later"]["site"]
    assert (site["inner"]["line"], site["line"], site["other_thread"]) == (8, FIRST + 5, True)


def test_a_compiled_function_is_blamed_on_its_call(check):
    pytest.importorskip("torch")
    result = check("""\
        import torch
        from model import cache
        def backend(graph, _):
            return cache.compiled(graph, a, x)
        @torch.compile(backend=backend)
        def double(t):
            return t * 2
        double(torch.ones(1))
        fill(b, x)
    """)
    assert [found["earlier"]["site"]["line"] for found in result.findings] == [FIRST + 7]


def test_a_program_that_is_all_in_a_package(check, tmp_path):
    main = checking.START + "from model import cache\ncache.generate(a, b, x)"
    checking.install(tmp_path, {"model/__main__.py": main})
    (found,) = check("", "-m", "model").findings
    assert inner_lines(found) == (6, 8) and found["later"]["site"]["line"] == 8


def test_generated_code_is_passed_over_but_a_command_is_not(check):
    program = FILL + (
        "made = {'put': put}\n"
        "exec('def launcher(*given): put(*given)', made)\n"
        "made['launcher'](x, 1, 64, a)\n"
        "made['launcher'](x, 1, 64, b)\n"
    )
    for words in (["script.py"], ["--", "-c", checking.START + program]):
        (found,) = check(program, *words).findings
        assert inner_lines(found) == (FIRST + 3, FIRST + 4)


def test_code_that_takes_the_address_of_freed_code_has_its_own_lines(check):
    program = """
        for turn in range(40):
            x = x if turn % 2 else device()
            source = "\\n" * turn + "def f(): put(x, 1, 64, [a, b][turn % 2])\\nf(); del f"
            exec(compile(source, f"cell{turn}", "exec"))
    """
    findings = check(FILL + textwrap.dedent(program)).findings
    sites = [found[use]["site"] for found in findings for use in ("earlier", "later")]
    assert [(site["file"], site["line"]) for site in sites] == [
        (f"cell{turn}", turn + 1) for turn in range(40)
    ]


def test_ever_new_stacks_take_no_more_than_a_limit(check):
    program = """
        def walk(depth):
            if not depth:
                return put(x, 1, 64, a)
            walk(depth - 1)
            walk(depth - 1)
        walk(17)
        from model import cache
        cache.prefetch(b, x)
    """
    result = check(FILL + textwrap.dedent(program))
    assert result.unseen == ["whole stacks, after 200,000 different frames"]
    (found,) = result.findings
    assert inner_lines(found) == (FIRST + 4, 8) and len(found["earlier"]["site"]["stack"]) == 1


RACE = "fill(a, x)\nfill(b, x)\nimport pathlib, shutil\n"
JOURNAL = "folder = pathlib.Path(os.environ['INTEROP_CHECK'])\n(journal,) = folder.iterdir()\n"


@pytest.mark.parametrize(
    ("damage", "races", "note"),
    [
        ("(folder / '1-x').write_bytes(b'\\xff{\\n')", 1, "process 1, which is damaged"),
        ("(folder / '1-x').write_text('{\"count\": 1, \"kind')", 1, "which is damaged"),
        ("(folder / '1-x').write_text('[]\\n{}\\n7\\n')", 1, "which is damaged"),
        ("(folder / '1-x').write_text(journal.read_text().replace('bytes', 'b'))", 1, "damaged"),
        ("(folder / '1-x').mkdir()", 1, "process 1: Is a directory"),
        ("journal.unlink()", 0, "a journal that was deleted"),
        ("shutil.rmtree(folder)", 0, "No such file or directory"),
    ],
)
def test_a_damaged_journal_gives_the_rest_and_a_note(check, damage, races, note):
    result = check(RACE + JOURNAL + damage, "--strict", "script.py")
    assert (len(result.findings), result.returncode) == (races, 1 if races else 3)
    (fault,) = result.faults
    assert note in fault and "Traceback" not in result.stderr


def test_the_json_keeps_the_keys_of_version_1(check):
    result = check("""
        buffer = interop.empty(64, "uint8")
        buffer.__dlpack__(stream=1), cuda.sync()
        fill(a, buffer.handle), fill(b, buffer.handle)
    """)
    assert result.version == 1
    assert {"status", "findings", "unseen", "launches", "processes"} <= vars(result).keys()
    (found,) = result.findings
    use, hand_over = found["earlier"], found["hand_over"]
    for entry, keys in [
        (found, "count kind certain earlier later hand_over fix"),
        (use, "site kernel operation in_graph stream access block"),
        (use["site"], "file line other_thread"),
        (use["block"], "pool address bytes allocated freed"),
        (hand_over, "site producer protocol consumer after_earlier_use"),
    ]:
        assert set(keys.split()) <= entry.keys()
