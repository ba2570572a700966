"""LimitResource, TrackingResource's timeline, and report()."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import interop
from interop import LimitResource, TrackingResource

HOST = interop.HostMemoryResource()
HOSTILE = '<script>"&\x1b[2J\n.py'


def allocate_in(file_name, mr, size):
    return eval(compile(f"\n\nmr.allocate({size})", file_name, "eval"), {"mr": mr})


def test_the_limit_holds_and_a_smaller_retry_succeeds():
    mr = LimitResource(HOST, 100)
    kept = mr.allocate(60)
    with pytest.raises(interop.OutOfMemoryError, match="60 B of the limit of 100 B") as caught:
        mr.allocate(41)
    assert interop.report().summary in str(caught.value)
    assert mr.allocate(40).size == 40
    kept.close()
    assert (mr.live_bytes, mr.peak_bytes, mr.max_bytes, mr.allocate(100).size) == (0, 100, 100, 100)


def test_a_failure_upstream_uses_none_of_the_limit():
    mr = LimitResource(LimitResource(HOST, 10), 20)
    for _ in range(3):
        with pytest.raises(interop.OutOfMemoryError, match="limit of 10 B"):
            mr.allocate(15)


def test_threads_cannot_pass_the_limit_together():
    mr = LimitResource(HOST, 1000)

    def take(_):
        try:
            return mr.allocate(300)
        except MemoryError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert sum(buffer is not None for buffer in list(pool.map(take, range(8)))) == 3


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("20GiB", 20 << 30),
        ("20 gb", 20 * 10**9),
        (" 1.5 MiB ", 3 << 19),
        ("8G", 8 * 10**9),
        ("512 B", 512),
        ("4096", 4096),
    ],
)
def test_sizes(typed, size):
    assert LimitResource(HOST, typed).max_bytes == size


@pytest.mark.parametrize(
    "typed", ["", "GiB", "-1", "1,5GB", "20 gigs", "9999999999T", -1, 1.5, None]
)
def test_bad_sizes(typed):
    with pytest.raises((ValueError, TypeError), match="max_bytes"):
        LimitResource(HOST, typed)


def test_the_report_by_library_and_line():
    mr = TrackingResource(TrackingResource(HOST))
    kept = [allocate_in("job.py", mr, 1024), allocate_in("job.py", mr, 1024)]
    kept += [allocate_in("small.py", mr, 8), interop.wrap(bytearray(5))]
    with interop.defer_cleanup():
        HOST.allocate(100)
        report = interop.report()
    assert [share for share in report.shares if share.place == "host"] == [
        ("host", "interop", 2056, 100),
        ("host", "wrapped", 5, 0),
    ]
    assert report.sources[:2] == [("job.py:3", "interop", 2, 2048), ("small.py:3", "interop", 1, 8)]
    assert "host: 2.0 KiB live (interop 2.0 KiB, wrapped 5 B), 100 B held" in report.summary
    assert "job.py:3" in str(report) and "<td" in report._repr_html_()


def test_file_names_stay_text(tmp_path):
    mr = TrackingResource(HOST)
    with allocate_in(HOSTILE, mr, 8):
        report = interop.report()
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report) and r"\x1b[2J\n.py:3" in str(report)
    mr.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["ph"] for event in events] == ["C", "b", "C", "e"]
    assert events[1]["args"]["source"] == f"{HOSTILE}:3" and events[1]["id"] == events[3]["id"]
    assert [event["args"]["live bytes"] for event in events[::2]] == [8, 0]


def test_the_timeline_and_its_plot():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    mr = TrackingResource(HOST)
    assert not mr.plot(figure.add_subplot()).collections
    with mr.allocate(2048), mr.allocate(1024):
        pass
    changes = mr.timeline()
    assert [change.live_bytes for change in changes] == [2048, 3072, 2048, 0]
    assert [change.seconds for change in changes] == sorted(change.seconds for change in changes)
    ax = mr.plot(figure.add_subplot())
    assert (ax.get_ylabel(), ax.dataLim.y1) == ("live KiB", 3)


def test_the_timeline_is_bounded():
    mr = TrackingResource(HOST)
    for _ in range(50_001):
        mr.allocate(1)
    assert len(mr.timeline()) == 100_000


def test_as_resource_says_what_it_takes():
    assert interop.as_resource(HOST) is HOST
    for wrong, named in (("jax", "'jax'"), (3, "a int"), (interop.HostMemoryResource, "class")):
        with pytest.raises(TypeError, match=f"CuPy memory pool or 'torch', not .*{named}"):
            interop.as_resource(wrong)


def test_lines_are_pythons_own_in_code_that_jumps_about():
    """Each form of CPython's table of locations: near and far lines, going back, wide columns."""
    call = "note(mr.allocate(1), sys._getframe().f_lineno)"
    gaps = [0, 1, 2, 3, 40, 70, 5000]
    body = "".join(
        "\n" * gap + f"    {'pad = 0; ' * wide}{call}\n" for gap in gaps for wide in (0, 9, 30)
    )
    source = f"while not {call} and next(turns):\n{body}else:\n    [{call} for _ in 'ab']"
    mr, kept, lines = TrackingResource(HOST), [], set()

    def note(block, line):
        kept.append(block)
        lines.add(f"far.py:{line}")

    exec(
        compile(source, "far.py", "exec"),
        {"mr": mr, "note": note, "sys": sys, "turns": iter([1, 0])},
    )
    assert {row.source for row in interop.report().sources} == lines and len(lines) == 23
