"""`with interop.check():` and `%%interop_check`, in a process that is running already."""

import functools
import os
import textwrap
from xml.etree import ElementTree

import pytest
from support import checking, cupti, process

pytestmark = [pytest.mark.children, pytest.mark.sim]

START = (
    checking.START
    + """\
import contextlib, pytest
from support import cupti
def race():
    fill(a, x)
    fill(b, x)
def races(work, **options):
    with contextlib.suppress(interop.RaceError), interop.check(**options) as result:
        work()
    cuda.sync()
    return [(found["kind"], found["certain"], found["count"]) for found in result.findings]
ONE = [("unordered access", True, 1)]
"""
)


@pytest.fixture
def run(tmp_path, env):
    yield functools.partial(script, tmp_path, **env, TMPDIR=str(tmp_path))
    assert not list(tmp_path.glob("interop-check-*"))


def script(folder, program, **variables):
    """Runs it from a file, so that a finding can quote its lines."""
    (folder / "script.py").write_text(START + textwrap.dedent(program))
    result = process.python("script.py", cwd=folder, **variables)
    assert not result.returncode and "interop" not in result.stderr, result.stderr


def test_it_raises_at_its_end_with_the_findings(run):
    run("""
        import pickle
        with pytest.raises(interop.RaceError, match="(?s)Unordered.*fill.b, x..*1 race") as raised:
            with interop.check() as result:
                race()
                reached_its_end = True
        assert reached_its_end and raised.value.findings == result.findings
        assert "wait for the other" in result.findings[0]["fix"]
        assert str(result) == str(raised.value)
        assert pickle.loads(pickle.dumps(raised.value)).findings == result.findings
    """)


def test_each_block_has_its_own_races_and_none_from_outside(run):
    run("""
        for _ in range(3):
            race()
            assert races(lambda: fill(a, x)) == []
            assert races(race) == ONE
        with interop.check():
            fill(a, x)
        cuda.sync()  # which no block sees
        assert races(lambda: fill(b, x)) == []
    """)


def test_blocks_nest_and_overlap(run):
    run("""
        def outer():
            assert races(race) == ONE
            assert races(lambda: None) == []
            race()
        assert [found[0] for found in races(outer)] == ["unordered access"]
        first, second = interop.check(), interop.check()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        race()
        with pytest.raises(interop.RaceError):
            second.__exit__(None, None, None)
        assert not interop._check.process.folder
    """)


def test_inside_a_checked_program_the_check_goes_on(tmp_path):
    program = "assert races(race) == ONE\nfill(a, x)\nfill(b, x)"
    result = checking.simulated(tmp_path, START.removeprefix(checking.START) + program)
    assert (result.status, len(result.findings)) == (0, 2)


def test_memory_from_before_the_block(run):
    run("""
        from interop._check import _engine
        h, pooled = pinned(), cuda.RawBlock(a)
        cuda.sync()
        assert races(lambda: (copy(a, h, x), h[0])) == [("host access", True, 1)]
        assert races(lambda: (copy(a, h, x), cuda.sync(a), h[0])) == []
        assert races(lambda: (fill(a, x), fill(b, x + 64))) == []
        assert races(lambda: (fill(b, pooled.handle), pooled.close())) == [("early reuse", True, 1)]

        with pytest.raises(interop.RaceError, match="512 B from CuPy's pool"), interop.check():
            fill(b, x + 512)
            _engine.found(x + 512, 512, "cupy"), _engine.freed(x + 512, "cupy")
            _engine.allocated(x + 512, 512, "cupy", a)
            fill(a, x + 512)
    """)


def test_a_segment_from_before_takes_nothing_from_a_newer_block(run):
    run("""
        from interop._check import _engine
        def work():
            _engine.allocated(x + 512, 512, "cupy", a)
            fill(a, x), fill(a, x + 512), fill(b, x + 1024), fill(b, x + 512)
        assert races(work) == ONE
    """)


def test_the_first_use_in_a_block_is_not_taken_for_a_write(run):
    run("""
        kernel = opaque("k", 1)
        def work():
            kernel(a, x), kernel(b, x)
        assert races(work) == [("unordered access", False, 1)]
        with interop.check():
            work()
        with pytest.raises(interop.RaceError), interop.check(strict=True):
            work()
    """)


def test_a_ufunc_from_before_the_block_is_known_by_its_name(run):
    run("""
        parameters = (f".param .align 8 .b8 p[{size}]" for size in (32, 4, 32, 24))
        name = "cupy_add__float32_float_float32"
        kernel = Kernel(name, f".entry {name}({', '.join(parameters)})")
        def add(stream, source, target):
            kernel(stream, [source, 16, 16, 4], 0, [target, 16, 16, 4], [16, 16, 0])
        assert races(lambda: (add(a, x, x + 64), add(b, x, x + 128))) == []
        assert races(lambda: (add(a, x, x + 64), add(b, x + 120, x + 256))) == ONE
    """)


def test_it_says_that_a_graph_from_before_is_unseen(run):
    run("""
        with cuda.Graph(a) as graph:
            fill(a, x)
        with interop.check() as result:
            graph.replay()
        assert result.unseen == ["the work of graphs that were made before the check"]
    """)


def test_ignores_and_bad_patterns(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.interop.check]\nignore = ["op:none"]')
    run("""
        with interop.check(ignore="function:race") as result:
            race()
        assert len(result.ignored) == 1 and "nothing matched the pattern op:none" in str(result)
        with pytest.raises(ValueError, match="must start with"), interop.check(ignore=["race"]):
            sys.exit("it ran")
    """)


def test_the_blocks_own_error_goes_on_with_the_races(run):
    run("""
        with pytest.raises(KeyError) as raised, interop.check(stacks=True):
            race()
            {}[0]
        assert "in race, script.py" in raised.value.__notes__[0]
        assert not interop._check.process.folder
    """)


def test_a_strict_block_raises_if_it_could_not_see(run):
    program = """
        with pytest.raises(interop.RaceError, match="could not see the calls of cuEventQuery"):
            with interop.check(strict=True):
                pass
    """
    run(program, SIM_REFUSED_CALL="cuEventQuery")


def test_it_refuses_while_a_profiler_has_cupti_and_works_afterwards(run):
    run("""
        os.environ["SIM_PROFILER"] = "1"
        with pytest.raises(RuntimeError, match="a profiler already has it"), interop.check():
            sys.exit("it ran")
        del os.environ["SIM_PROFILER"]
        assert races(race) == ONE
    """)


def test_it_attaches_once_and_makes_way_for_a_later_tool(run):
    run("""
        library = cupti.library()
        assert [races(race) for _ in "abc"] == [ONE] * 3 and library.count_subscriptions() == 1
        handle, callback = ctypes.c_void_p(), ctypes.CFUNCTYPE(None)(print)
        with interop.check():
            assert library.cuptiSubscribe(ctypes.byref(handle), callback, None)
        assert not library.cuptiSubscribe(ctypes.byref(handle), callback, None)
        library.cuptiUnsubscribe(handle)
        assert races(race) == ONE
    """)


def test_a_small_pinned_block_from_before_the_block(run):
    run("""
        import mmap, numpy
        h = numpy.frombuffer(mmap.mmap(-1, 4), "u1")  # a shared mapping, as the driver's are
        call("cuMemHostRegister", h.ctypes.data, 4, 0)
        assert races(lambda: (copy(a, h, x), h[0])) == [("host access", True, 1)]
    """)


def test_a_thread_that_has_blocked_signals_since_before_the_block(run):
    run("""
        import signal
        from concurrent.futures import ThreadPoolExecutor
        h, older = pinned(), ThreadPoolExecutor(1)
        older.submit(signal.pthread_sigmask, signal.SIG_BLOCK, signal.valid_signals()).result()
        assert races(lambda: (copy(a, h[:64], x), older.submit(h[64:].fill, 7).result())) == []
        assert races(lambda: (copy(a, x, h[:64]), h[:8].fill(7))) == [("host access", True, 1)]
    """)


def test_no_page_is_protected_after_the_block(run):
    run("""
        h = pinned()
        with interop.check():
            copy(a, h, x)
        assert ctypes.CDLL(None).getcwd(ctypes.c_void_p(h.ctypes.data), 4096)
    """)


def test_the_libraries_are_as_they_were_after_the_block(run):
    for library in ("torch", "jax", "numba.cuda"):
        pytest.importorskip(library)
    run("""
        import jax, torch
        from numba.cuda.cudadrv.devicearray import DeviceNDArrayBase
        from interop._intercept import exports
        owners = torch, torch.Tensor, torch.utils.dlpack, torch.cuda.CUDAGraph, DeviceNDArrayBase
        owners += torch.autograd.profiler.profile, type(jax.numpy.ones(1))
        def state():
            values = [value for owner in owners for value in vars(owner).values()]
            return [value.fget if type(value) is property else value for value in values]
        def changes(before):
            return sum(old is not new for old, new in zip(before, state(), strict=True))
        has_callbacks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")[
            "_ZN2at18hasGlobalCallbacksEv"
        ]
        has_callbacks.restype = ctypes.c_bool
        races(race)  # which loads the adapters
        before = state()
        for _ in range(2):
            with interop.check() as result:
                assert changes(before) >= 10 and has_callbacks()
                torch.from_dlpack(torch.ones(2) * 2)
            assert not changes(before) and not has_callbacks() and not exports.listeners
            assert all("JAX's pool" in what for what in result.unseen)

        with interop.check():
            interop.protect()
        assert len(exports.listeners) == 1
        assert isinstance(torch.Tensor.__dlpack__, exports.Replacement)
    """)


def test_a_library_that_is_imported_between_blocks(run):
    pytest.importorskip("torch")
    run("""
        from interop._intercept import exports
        races(race)
        import torch
        replay = torch.cuda.CUDAGraph.replay
        assert not isinstance(torch.Tensor.__dlpack__, exports.Replacement)
        with interop.check():
            assert torch.cuda.CUDAGraph.replay.__wrapped__ is replay
        assert torch.cuda.CUDAGraph.replay is replay
    """)


def test_the_magic_in_a_kernel(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    cells = [
        checking.START,
        "%%interop_check\nfill(a, x)  # <script>alert($1$)</script>\nfill(b, x)\ny = 6\ny * 7",
        "%%interop_check --strict --ignore op:none\ncuda.sync(), fill(a, x);",
        "%%interop_check\nfill(a, x), fill(b, x)\n{}[y]",
        "%%interop_check --ignore bad\nprint('ran')",
        "%load_ext interop\nwith interop.check():\n    fill(a, x), fill(b, x)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    client = nbclient.NotebookClient(notebook, timeout=120, allow_errors=True)
    client.execute(cwd=os.fspath(tmp_path), env=process.environment(**cupti.build()))
    _, racy, clean, failed, refused, plain = (
        {output.get("name", output.output_type): output for output in cell.outputs}
        for cell in notebook.cells
    )

    assert racy["execute_result"].data["text/plain"] == "42"
    text, page = (racy["display_data"].data[f"text/{kind}"] for kind in ("plain", "html"))
    assert "In[2]:2  fill(a, x)" in text and "In[2]:3  fill(b, x)" in text
    tree = ElementTree.fromstring(page)
    assert "<script>alert($1$)</script>" in "".join(tree.itertext()) and "<script" not in page
    (picture,) = tree.iter("{http://www.w3.org/2000/svg}svg")
    labels = list(picture.itertext())
    assert "missing wait" in labels and sum(each.startswith("stream 0x") for each in labels) == 2

    assert "no races" in clean["display_data"].data["text/plain"]
    assert (
        failed["error"].ename == "KeyError" and "1 race" in failed["display_data"].data["text/html"]
    )
    assert "must start with" in refused["stderr"].text and "stdout" not in refused
    assert plain["error"].ename == "RaceError" and "In[6]:3" in plain["error"].evalue


def test_a_call_that_outlasts_one_block_is_no_race_in_the_next(run):
    run("""
        import threading
        def work():
            cuda.prepare()
            memory, first, second = device(), *(int(call("cuStreamCreate", 1)) for _ in range(2))
            while not is_over:
                for stream in (first, second):
                    fill(stream, memory)
                    cuda.sync(stream)
        is_over, threads = False, [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        try:
            for _ in range(200):
                with interop.check():
                    fill(a, x)
        finally:
            is_over = True
    """)


def test_a_thread_that_waits_as_a_block_ends_has_its_waits_seen_in_the_next(run):
    run("""
        import time
        from concurrent.futures import ThreadPoolExecutor
        def in_order():
            fill(a, x), cuda.sync(a), fill(b, x), cuda.sync(b)
        with ThreadPoolExecutor(1, initializer=cuda.prepare) as thread:
            with cuda.Latch(a), interop.check():
                waiting = thread.submit(cuda.sync, a)
                time.sleep(0.3)  # for it to get there
            waiting.result()
            assert races(lambda: thread.submit(in_order).result()) == []
    """)
