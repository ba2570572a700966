"""What the checker makes of the driver's ways to order work."""

import re

import pytest
from support import cupti
from support.checking import verdicts

pytestmark = [pytest.mark.children, pytest.mark.sim]
RACE = [("unordered access", "first", "then", True)]

BETWEEN = {
    "an event": "wait(b, a)",
    "a sync": "cuda.sync(a)",
    "a query": "call('cuEventQuery', record(a))",
    "a download": "copy(a, np.empty(8), x + 64)",
    "not ready": "latch = cuda.Latch(a); cuda.is_idle(a)",
    "not a wait": "copy(a, x + 128, x + 64)",
}


@pytest.mark.parametrize("between", BETWEEN)
def test_what_orders_two_streams(between):
    races, _ = verdicts(f"fill(a, x)  # first\n{BETWEEN[between]}\nfill(b, x)  # then")
    assert races == (RACE if between.startswith("not") else [])


@pytest.mark.parametrize(
    ("thread", "reuse", "races"),
    [
        (b"pt_nccl_watchdg", "", RACE),
        (b"pt_nccl_watchdg", "_engine.allocated(x, 64, 'torch', 0)", []),
        (b"any other", "", []),
    ],
)
def test_what_the_nccl_watchdog_sees_finish_may_be_reused_but_not_read(thread, reuse, races):
    program = f"""
        import ctypes, threading
        from interop._check import _engine
        def poll():
            ctypes.CDLL(None).prctl(15, {thread})  # PR_SET_NAME
            cuda.prepare()
            call("cuEventQuery", end)
        fill(a, x)  # first
        end, watchdog = record(a), threading.Thread(target=poll)
        watchdog.start(), watchdog.join()
        {reuse}
        fill(b, x)  # then
    """
    assert verdicts(program)[0] == races


def test_stream_0_is_the_per_thread_one_in_those_calls():
    _, result = verdicts("""
        from support import cupti
        fill(a, x)
        cupti.emit("cuMemsetD8Async_ptsz", x, 0, 64, 0)
    """)
    assert result.findings[0]["later"]["stream"] == "per-thread"


@pytest.mark.parametrize("driver", [{}, {"SIM_CUDA_12": "1"}], ids=["13", "12"])
@pytest.mark.parametrize(
    ("between", "orders"),
    [
        ("cuda.sync()", True),
        ("call('cuCtxRecordEvent', cuda.primary(), e); call('cuStreamWaitEvent', b, e, 0)", True),
        ("call('cuGreenCtxRecordEvent', green, e); call('cuStreamWaitEvent', b, e, 0)", True),
        ("call('cuGreenCtxRecordEvent', other, e); call('cuStreamWaitEvent', b, e, 0)", False),
    ],
)
def test_a_primary_context_covers_its_green_ones(between, orders, driver):
    program = f"""
        green, other = (call("cuGreenCtxCreate", 0, 0, 1) for _ in "ab")
        inside, e = call("cuGreenCtxStreamCreate", green, 1, 0), call("cuEventCreate", 0)
        fill(inside, x)  # first
        {between}
        fill(b, x)  # then
    """
    assert verdicts(program, **driver)[0] == ([] if orders else RACE)


WAIT, WRITE = (
    "call('cuStreamWaitValue32', b, flag, 2, 0)",
    "call('cuStreamWriteValue32', a, flag, {}, 0)",
)
FIRST, THEN = "fill(a, x)  # first", "fill(b, x)  # then"
COUNTERS = {
    "write, wait": ([FIRST, WRITE.format(2), WAIT, THEN], []),
    "wait, write": ([WAIT, THEN, FIRST, WRITE.format(2)], []),
    "the wait between": ([FIRST, WAIT, THEN, WRITE.format(3)], []),
    "an earlier turn's write": ([WRITE.format(1), WAIT, THEN, FIRST, WRITE.format(2)], []),
    "a word that was reset": (
        [WRITE.format(2), "fill(a, flag, 4, 0), cuda.sync()", WAIT, THEN, FIRST, WRITE.format(2)],
        [],
    ),
    "through an event": (
        [WAIT, "wait(0, b)", "fill(0, x)", FIRST, WRITE.format(2), "cuda.sync(0)", "fill(a, x)"],
        [],
    ),
    "work after the write": ([WRITE.format(2), FIRST, WRITE.format(3), WAIT, THEN], RACE),
    "work before the wait": ([FIRST, THEN, WAIT, WRITE.format(2)], RACE),
    "another stream writes": (
        [FIRST, WAIT, THEN, "call('cuStreamWriteValue32', 0, flag, 2, 0)"],
        RACE,
    ),
    "the host writes": (
        [FIRST, WAIT, THEN, "ctypes.memset(flag, 2, 1)", "cuda.sync()"],
        [(*RACE[0][:3], False)],
    ),
    "in a batch": (
        [
            "op = cuda.driver.CUstreamBatchMemOpParams()",
            "op.operation = cuda.driver.CUstreamBatchMemOpType.CU_STREAM_MEM_OP_WRITE_VALUE_32",
            "op.writeValue.address, op.writeValue.value = flag, 2",
            *(WAIT, THEN, FIRST, "call('cuStreamBatchMemOp', a, 1, [op], 0)"),
        ],
        [],
    ),
}


@pytest.mark.parametrize("case", COUNTERS)
def test_a_word_in_memory_orders_streams_whichever_call_comes_first(case):
    lines, expected = COUNTERS[case]
    assert verdicts("\n".join(["flag = device(4)", *lines]))[0] == expected


@pytest.mark.parametrize(("target", "waits"), [("pinned().ctypes.data", True), ("device()", False)])
def test_a_fill_with_no_stream_waits_if_the_memory_is_pinned(target, waits):
    races, _ = verdicts(f"""
        y = {target}
        fill(0, x)  # first
        call("cuMemsetD8", y, 0, 8)
        fill(b, x)  # then
    """)
    assert races == ([] if waits else RACE)


@pytest.mark.parametrize(("source", "is_over"), [("pinned()", True), ("np.ones(64, 'u1')", False)])
def test_an_upload_with_no_stream_may_return_before_its_bytes_arrive(source, is_over):
    races, _ = verdicts(f"""
        source, y = {source}, device()
        fill(0, y)
        call("cuMemcpyHtoD", x, source.ctypes.data, 64)  # first
        copy(b, y, x)  # then
    """)
    assert races == ([] if is_over else RACE)


@pytest.mark.parametrize(
    ("attribute", "member", "expected"),
    [
        ("PROGRAMMATIC_EVENT", "programmaticEvent", []),
        ("LAUNCH_COMPLETION_EVENT", "launchCompletionEvent", RACE),
    ],
)
def test_the_events_of_a_launch(attribute, member, expected):
    races, _ = verdicts(f"""
        kernel, y, event = opaque("k", 1), device(), call("cuEventCreate", 0)
        config, attribute = cuda.driver.CUlaunchConfig(), cuda.driver.CUlaunchAttribute()
        attribute.id = cuda.driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_{attribute}
        attribute.value.{member}.event = event
        config.hStream, config.attrs, config.numAttrs = a, [attribute], 1
        fill(a, y)
        call("cuLaunchKernelEx", config, kernel.function, ((x,), (ctypes.c_uint64,)), 0)  # first
        call("cuStreamWaitEvent", b, event, 0)
        copy(b, y, x)  # then
    """)
    assert races == expected


def test_every_call_that_takes_a_stream_or_an_event_is_watched_or_harmless():
    harmless = re.compile(
        r"cu(Stream|Graph\w*)(Get|Is|Set|Copy|Update|Attach|Upload|Add(?!Callback))|cuGraph\w*Node"
        r"[GS]etEvent|cuMemPrefetch|cuOccupancy|cuEventCreate|cuIpcGet|cuStream\w*CaptureToCig"
        r"|cuEventDestroy$|cuStreamDestroy$|cuGraphExecUpdate$|cuStreamBeginCapture(_pt|$)"
    )
    taking = re.compile(r"(CUstream|CUevent|CUgraphExec|const CUlaunchConfig) ")
    calls = [name for name, each in cupti.parameters().items() if any(map(taking.match, each))]
    _, result = verdicts(f"""
        from support import cupti
        is_watched = cupti.library().is_watched
        is_watched.restype = ctypes.c_bool
        print(*(name for name in {calls} if not is_watched(name.encode())))
    """)
    assert len(calls) > 150
    assert [name for name in result.stdout.split() if not harmless.match(name)] == []
