"""Who is leaking: stacks, the peak, differences, and wrapped memory."""

import pickle

import numpy
from hypothesis import given
from hypothesis import strategies as st

import interop

JOB = """\
def helper(size):
    return mr.allocate(size)
def load(size):
    return helper(size)
def train(size):
    return helper(size)
def wrap(array):
    return interop.wrap(array)
"""


def job(name="job.py"):
    names = {"mr": interop.TrackingResource(interop.HostMemoryResource()), "interop": interop}
    exec(compile(JOB, name, "exec"), names)
    return [names[each] for each in ("mr", "load", "train", "wrap")]


def rows(sources):
    return [(*s.stack[:2], s.blocks, s.live) for s in sources if s.source.startswith("job")]


def test_two_callers_of_one_helper_stay_apart():
    mr, load, train, _ = job()
    kept = [load(100) for _ in range(2)] + [train(50)]
    report = interop.report()
    assert rows(report.sources) == [
        ("job.py:2", "job.py:4", 2, 200),
        ("job.py:2", "job.py:6", 1, 50),
    ]
    assert "job.py:2 < job.py:6 < " in repr(report) and kept
    ptr, size, library, source = block = mr.live()[-1]
    assert (size, library, source) == (50, "interop", "job.py:2") and ptr
    assert pickle.loads(pickle.dumps(block)).stack == block.stack


def test_the_difference_between_two_reports():
    _, load, train, _ = job()
    steady, dropped = load(7), load(100)
    before = interop.report()
    del dropped
    leaked = [train(300) for _ in range(3)]
    change = interop.report() - before
    assert rows(change.sources) == [
        ("job.py:2", "job.py:6", 3, 900),
        ("job.py:2", "job.py:4", -1, -100),
    ]
    assert change.shares == [("host", "interop", 800, 0)] and "-100 B" in repr(change)
    assert repr(before - before) == "the live bytes changed by 0 B" and steady and leaked


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 9)), max_size=30))
def test_the_breakdown_at_the_peak(steps):
    mr, load, train, _ = job()
    live, peak = [], {}
    for is_training, size in steps:
        if size > 0:
            live.append(
                (f"job.py:{6 if is_training else 4}", (train if is_training else load)(size))
            )
        else:
            del live[-size : 1 - size]
        now = {}
        for caller, buffer in live:
            now[caller] = now.get(caller, 0) + buffer.nbytes
        buffer = None
        peak = now if sum(now.values()) > sum(peak.values()) else peak
    assert {source.stack[1]: source.live for source in mr.at_peak()} == peak


def test_wrapped_memory_has_lines_and_counts_once():
    _, load, _, wrap = job()
    array, ours = numpy.zeros(1000, "u1"), load(64)
    kept = [wrap(each) for each in (array[:600], array[400:], array[:10], ours.to_numpy()[8:])]
    wrapped = [s for s in interop.report().sources if s.library == "wrapped"]
    assert [(s.source, s.live) for s in wrapped] == [("job.py:8", 1000)] and kept


def test_a_file_name_stays_text():
    mr, load, *_ = job("<b>\x1b.py")
    load(1)
    assert "&lt;b&gt;\\x1b.py:2" in mr.at_peak()._repr_html_() and "\x1b" not in repr(mr.at_peak())
