"""What the checker finds in captured graphs."""

import textwrap

import pytest
from support.checking import verdicts

pytestmark = [pytest.mark.children, pytest.mark.sim]

# A pool that the checker is told of, as torch's and CuPy's are.
POOL = """\
from interop._check import _engine
def take(place, pool="torch"):
    _engine.allocated(x + 1024 * place, 1024, pool, 0)
    return x + 1024 * place
def give(block, pool="torch"):
    _engine.freed(block, pool)
"""
STALE = [("stale graph", "captured", "replayed", True)]
RACE = [("unordered access", "first", "then", True)]


def test_an_input_that_was_freed_names_the_capture_the_free_and_the_replay():
    races, result = verdicts(
        POOL,
        """
        source, target = take(0), take(1)
        fill(a, source, value=2)
        with cuda.Graph(a) as graph:
            copy(a, target, source)  # captured
        graph.replay()
        give(source)
        fill(a, take(0), value=7)
        graph.replay()  # replayed
        print(cuda.fetch(target, 1))
    """,
    )
    assert (races, result.stdout) == (STALE, "[7]\n")
    labels = [line.split()[0] for line in result.stderr.splitlines() if line[2:3].isalpha()]
    assert labels[:7] == ["Stale", "allocated", "captured", "freed", "reused", "replayed", "fix"]


def test_a_block_that_went_back_to_the_driver():
    races, result = verdicts(
        POOL,
        """
        kernel, y = opaque("k", 1), device()
        with cuda.Graph(a) as graph:
            kernel(a, y)  # captured
        call("cuMemFree", y)  # freed
        graph.replay()  # replayed
    """,
    )
    assert races == STALE
    assert result.mark(result.findings[0]["earlier"]["block"]["freed"]) == "freed"


@pytest.mark.parametrize("is_reused", [True, False])
def test_a_temporary_from_another_pool_is_certain_once_someone_else_has_it(is_reused):
    races, _ = verdicts(
        POOL,
        f"""
        with cuda.Graph(a) as graph:
            temporary = take(0, "cupy")
            fill(a, temporary)  # captured
            give(temporary, "cupy")
        {is_reused} and take(0, "cupy")
        graph.replay()  # replayed
    """,
    )
    assert races == [(*STALE[0][:3], is_reused)]


def test_graphs_that_share_a_private_pool():
    races, _ = verdicts(
        POOL,
        """
        static = take(2)
        graphs = [cuda.Graph(a), cuda.Graph(a)]
        for graph in graphs:
            with graph:
                temporary = take(0)
                copy(a, temporary, static)
                give(temporary)
        _engine.reserve_for_graphs(x + 2048, 1024)
        give(static), take(2), take(0)
        [graph.replay() for graph in graphs * 2]
    """,
    )
    assert races == []


OVER_A_TEMPORARY = """
    with cuda.Graph(a) as graph:
        temporary = take(0)
        fill(a, temporary)  # captured
        give(temporary)
        lasting = take(0)
        {}
    fill(a, lasting, value=5)
    graph.replay()  # replayed
    {}
"""


@pytest.mark.parametrize(
    ("inside", "after", "expected"),
    [
        ("copy(a, x + 2048, lasting)", "", STALE),
        ("", "copy(a, x + 2048, lasting)", STALE),
        ("fill(a, lasting)", "copy(a, x + 2048, lasting)", []),
        ("", "fill(a, lasting), copy(a, x + 2048, lasting)", []),
    ],
)
def test_an_array_on_a_temporarys_bytes_is_stale_if_its_old_values_are_read(
    inside, after, expected
):
    races, result = verdicts(POOL, OVER_A_TEMPORARY.format(inside, after))
    assert races == expected
    assert all("before the capture" in found["fix"] for found in result.findings)


def test_an_input_whose_address_the_library_checks_may_be_a_new_array():
    races, _ = verdicts(
        POOL,
        """
        source, workspace = take(0), take(1)
        _engine.vouch_for_inputs([source])
        with cuda.Graph(a) as graph:
            copy(a, x + 2048, source)
            fill(a, workspace)  # captured
        _engine.vouch_for_inputs(None)
        give(source), take(0), give(workspace)
        graph.replay()  # replayed
    """,
    )
    assert races == STALE


@pytest.mark.parametrize(
    ("branches", "expected"),
    [
        (["wait(b, a)", "fill(a, x)  # first", "copy(b, y, x)  # then"], RACE),
        (["fill(a, x)", "wait(b, a)", "copy(b, y, x)", "copy(a, y + 64, x)"], []),
        (["wait(b, a)", "fill(a, x)", "fill(b, y)", "wait(a, b)", "copy(a, x, y)"], []),
        (["wait(b, a)", "fill(a, x)", "fill(b, y)", "wait(b, a)", "copy(b, y, x)"], []),
        (
            [
                "t = take(1)",
                "wait(b, a)",
                "copy(b, y, t)  # first",
                "give(t)",
                "copy(a, y + 64, take(1))  # then",
            ],
            [("early reuse", "first", "then", True)],
        ),
    ],
)
def test_branches(branches, expected):
    body = textwrap.indent("\n".join([*branches, "wait(a, b)"]), "    ")
    races, result = verdicts(
        POOL, f"y = device()\nwith cuda.Graph(a) as graph:\n{body}\ngraph.replay()"
    )
    assert (races, result.unseen) == (expected, [])


def test_replays_of_one_graph_follow_each_other_and_no_other_work():
    races, _ = verdicts(
        POOL,
        """
        with cuda.Graph(a) as graph:
            fill(a, x)
        graph.replay()
        call("cuGraphLaunch", graph._executable, b)  # first
        fill(a, x)  # then
    """,
    )
    assert races == RACE


def test_every_copy_of_a_captured_batch():
    races, _ = verdicts(
        POOL,
        """
        y, attributes = device(), cuda.driver.CUmemcpyAttributes()
        attributes.srcAccessOrder = cuda.driver.CUmemcpySrcAccessOrder(1)
        to, source = ([*map(cuda.driver.CUdeviceptr, each)] for each in ([x, x + 64], [y, y]))
        with cuda.Graph(a) as graph:
            call("cuMemcpyBatchAsync", to, source, [64, 64], 2, [attributes], [0], 1, a)
        graph.replay()  # first
        fill(b, x)  # then
    """,
    )
    assert races == RACE


@pytest.mark.parametrize("waits", [True, False])
def test_a_word_that_a_graph_writes(waits):
    races, result = verdicts(
        POOL,
        f"""
        flag = device(4)
        with cuda.Graph(a) as graph:
            fill(a, x), call("cuStreamWriteValue32", a, flag, 1, 0)
        graph.replay()  # first
        {waits} and call("cuStreamWaitValue32", b, flag, 1, 0)
        fill(b, x)  # then
    """,
    )
    assert (races, result.unseen) == ([] if waits else RACE, [])


def test_the_host_reads_what_a_replay_downloads():
    races, _ = verdicts(
        POOL,
        """
        h = pinned()
        with cuda.Graph(a) as graph:
            copy(a, h, x)
        h[0]
        graph.replay()  # first
        h[0]  # then
    """,
    )
    assert races == [("host access", "first", "then", True)]


def test_what_torch_fills_around_a_replay_is_its_own_affair():
    pytest.importorskip("torch")
    races, _ = verdicts(
        POOL,
        """
        import contextlib, torch
        from interop.adapters.torch import check
        with cuda.Graph(a) as graph:
            fill(a, x)
        def replay(stream):
            fill(stream, x + 64)  # as torch does its random state
            call("cuGraphLaunch", graph._executable, stream)  # first
        cls = torch.cuda.CUDAGraph
        cls.replay = replay
        check._watch_graphs(contextlib.ExitStack())
        cls.replay(a), cls.replay(b)
        fill(0, x)  # then
    """,
    )
    assert races == RACE
