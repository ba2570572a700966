"""The race checker's engine, on traces."""

import itertools
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interop._check import fixes, journals, wording
from interop._check._engine import Effect, StreamKind, Trace

LEGACY, BLOCKING, A, B, ELSEWHERE = STREAMS = range(11, 16)
KINDS = [StreamKind.legacy, StreamKind.blocking, *[StreamKind.non_blocking] * 3]
AT, SIZE = 4096, 256
READS, WRITES, UNKNOWN = Effect.reads, Effect.writes, Effect.unknown
REUSE, ACCESS = "early reuse", "unordered access"


class Program(Trace):
    """Its work is numbered from line 1."""

    def __init__(self, folder, **block):
        super().__init__(str(folder))
        self.journals, self.lines = journals.Journals(str(folder)), itertools.count(1)
        for stream, kind in zip(STREAMS, KINDS, strict=True):
            self.open(stream, 1 + (stream == ELSEWHERE), kind)
        self.allocate(AT, SIZE, 100, **block)

    def touch(self, stream, effect, start=0, size=SIZE, dense=True, sure=True, line=None):
        line = line or next(self.lines)
        self.run(stream, "kernel", line, [(AT + start, AT + start + size, effect, dense, sure)])
        return line

    def point(self, stream, start=0, sure=True):
        self.touch(stream, UNKNOWN, start, 0, False, sure)

    def races(self):
        return [
            (f["kind"], f["earlier"]["site"]["line"], f["later"]["site"]["line"], f["certain"])
            for f in self.journals.read().findings
        ]


@pytest.fixture
def program(tmp_path):
    return Program(tmp_path)


@pytest.fixture
def filled(program):
    program.touch(A, WRITES, line=99)
    program.sync_stream(A)
    return program


ORDERINGS = {
    "event": lambda p: (p.record(1, A), p.wait(B, 1)),
    "through a third stream": lambda p: (
        p.record(1, A),
        p.wait(ELSEWHERE, 1),
        p.record(1, ELSEWHERE),
        p.wait(B, 1),
    ),
    "host, stream": lambda p: p.sync_stream(A),
    "host, event": lambda p: (p.record(1, A), p.sync_event(1)),
    "host, context": lambda p: p.sync_context(1),
    "fence": lambda p: (p.record_context(1, 1), p.wait(B, 1)),
    "whole context waits": lambda p: (p.record(1, A), p.wait_context(1, 1)),
    "destroyed": lambda p: (p.close(A), p.sync_context(1)),
}
NON_ORDERINGS = {
    "nothing": lambda p: None,
    "wait before the record": lambda p: (p.wait(B, 1), p.record(1, A)),
    "recorded again": lambda p: (p.record(1, A), p.record(1, BLOCKING), p.wait(B, 1)),
    "the wrong way": lambda p: (p.record(1, B), p.wait(A, 1)),
    "the legacy stream": lambda p: p.sync_stream(LEGACY),
    "another context": lambda p: p.sync_context(2),
    "a new stream at its address": lambda p: (p.close(A), p.open(A, 1, KINDS[2]), p.sync_stream(A)),
}


@pytest.mark.parametrize("way", ORDERINGS | NON_ORDERINGS)
@pytest.mark.parametrize("kind", [REUSE, ACCESS])
def test_orderings(program, way, kind):
    program.point(A)
    (ORDERINGS | NON_ORDERINGS)[way](program)
    if kind == REUSE:
        program.allocate(AT, SIZE, 101)
    program.point(B)
    assert program.races() == ([] if way in ORDERINGS else [(kind, 1, 2, True)])


@pytest.mark.parametrize("kind", [REUSE, ACCESS])
@pytest.mark.parametrize("is_mended", [False, True])
def test_a_new_stream_with_the_handle_of_a_destroyed_one(program, kind, is_mended):
    program.touch(A, WRITES)
    if is_mended:
        program.sync_stream(A)
    program.close(A), program.open(A, 1, StreamKind.non_blocking)
    if kind == REUSE:
        program.allocate(AT, SIZE, 101)
    program.touch(A, WRITES)
    assert program.races() == ([] if is_mended else [(kind, 1, 2, kind == ACCESS)])
    for finding in program.journals.read().findings:
        assert "a new stream has its handle" in fixes.fix(finding)


@pytest.mark.parametrize("kind", [StreamKind.per_thread, StreamKind.legacy])
def test_two_streams_that_share_only_a_name_are_not_called_destroyed(program, kind):
    for stream in (21, 22):
        program.open(stream, stream, kind)
        program.touch(stream, WRITES)
    (finding,) = program.journals.read().findings
    assert "have its stream wait for the other" in fixes.fix(finding)


@pytest.mark.parametrize(("first", "then"), list(itertools.permutations([LEGACY, BLOCKING, A], 2)))
def test_the_legacy_stream_orders_itself_against_blocking_ones(program, first, then):
    program.touch(first, WRITES), program.touch(then, WRITES)
    assert bool(program.races()) == (A in (first, then))


@pytest.mark.parametrize("effects", list(itertools.product([READS, WRITES, UNKNOWN], repeat=2)))
def test_live_memory_needs_a_known_write(filled, effects):
    filled.touch(A, effects[0]), filled.touch(B, effects[1])
    expected = [] if effects == (READS, READS) else [(ACCESS, 1, 2, WRITES in effects)]
    assert filled.races() == expected


@pytest.mark.parametrize("effects", list(itertools.product([READS, UNKNOWN], repeat=2)))
def test_early_reuse_needs_none(filled, effects):
    filled.touch(A, effects[0])
    filled.allocate(AT + 128, 64, 101)
    filled.touch(B, effects[1], 128, 64)
    assert filled.races() == [(REUSE, 1, 2, True)]


def test_reuse_is_seen_through_owners_that_touch_nothing_and_after_a_late_launch(filled):
    filled.free(AT, 50)
    filled.point(A)
    for size in (64, 512, 128):
        filled.allocate(AT, size, 101)
    filled.point(B)
    assert filled.races() == [(REUSE, 1, 2, True)]


@pytest.mark.parametrize(("rows", "certain"), [(7, True), (64, True), (100, False)])
def test_the_next_owner_races_with_the_oldest_of_many_readers(filled, rows, certain):
    for row in range(rows):
        filled.touch(A, READS, 2 * row, 2)
    filled.allocate(AT, SIZE, 200)
    filled.touch(B, WRITES, 0, 2, line=201)
    assert [race[::3] for race in filled.races()] == [(REUSE, certain)]


@pytest.mark.parametrize("calls", [(5, 5), (5, 6), (0, 0)])
def test_a_native_call_does_not_race_with_itself(filled, calls):
    for line, (stream, call) in enumerate(zip((A, B), calls, strict=True)):
        filled.run(stream, "kernel", line, [(AT, AT + SIZE, WRITES, True, True)], call)
    assert len(filled.races()) == (calls != (5, 5))


@pytest.mark.parametrize("kind", KINDS[1:3])
def test_many_streams_at_once(program, kind):
    """Their lanes lie deep in the clocks' trees."""
    streams = range(100, 3100)
    for stream in streams:
        program.open(stream, 1, kind), program.allocate(AT * stream, 1, 0)
        program.run(stream, "kernel", stream, [(AT * stream, AT * stream + 1, WRITES, True, True)])
        if stream % 700:
            program.record(1, stream), program.wait(A, 1)
        program.close(stream)
    program.run(A, "kernel", 1, [(AT * 100, AT * 3100, READS, True, True)])
    assert [race[1] for race in program.races()] == [700, 1400, 2100, 2800]


def test_a_first_use_on_host_memory_may_be_a_read(tmp_path):
    program = Program(tmp_path, is_pinned=True)
    program.allocate(AT, 64, 101)
    program.point(A), program.point(B)
    assert program.races() == [(ACCESS, 1, 2, False)]


def test_slices(filled):
    filled.touch(A, WRITES, 0, 128), filled.touch(B, WRITES, 128, 128)
    assert filled.races() == []
    filled.point(B, 130), filled.point(A, 0)
    assert {certain for *_, certain in filled.races()} == {False}
    filled.sync_context(1)
    filled.touch(A, WRITES, 0, 200, dense=False), filled.touch(B, WRITES, 4, 200, dense=False)
    assert filled.races() == [(ACCESS, 5, 6, False)]


def test_a_slice_can_only_have_been_written_by_the_first_use(program):
    program.point(A), program.touch(B, READS, 128, 64)
    assert program.races() == [(ACCESS, 1, 2, True)]


def test_arrays_in_a_pool_that_we_cannot_see(tmp_path):
    program = Program(tmp_path, maybe_divided=True)
    program.point(A), program.point(B, 64)
    assert program.adopt(AT + 64, 64) and not program.adopt(AT + 64, 64)
    assert program.races() == []
    program.free(AT + 64, 50)
    program.point(A, 64)
    assert program.races() == [(REUSE, 2, 3, True)]


@pytest.mark.parametrize("vouched", [None, "handed over", "home", "freed"])
def test_a_word_that_may_be_padding(tmp_path, vouched):
    program = Program(tmp_path, home=B * (vouched == "home"))
    program.touch(A, WRITES)
    if vouched in ("handed over", "freed"):
        program.hand_over(AT, SIZE, 40)
    if vouched == "freed":
        program.free(AT, 50)
    program.point(B, sure=False)
    assert program.races() == [(ACCESS, 1, 2, vouched in ("handed over", "home"))]


@pytest.mark.parametrize("stream", [A, B])
def test_a_free_to_the_drivers_pool(filled, stream):
    filled.point(A)
    filled.free_on_stream(AT, SIZE, stream, 50)
    filled.allocate(AT, SIZE, 101)
    filled.point(ELSEWHERE)
    assert filled.races() == [(REUSE, 1, 50, True)] * (stream == B)


def test_one_race_blames_one_line(program):
    program.touch(A, WRITES)
    program.touch(B, READS), program.touch(B, READS)
    assert program.races() == [(ACCESS, 1, 2, True)]


@pytest.mark.parametrize("handed_over_between", [True, False])
def test_the_fix_blames_a_hand_over_only_if_it_could_have_waited(program, handed_over_between):
    steps = [lambda: program.touch(A, WRITES), lambda: program.hand_over(AT, SIZE, 40)]
    [step() for step in steps[:: 1 if handed_over_between else -1]]
    program.touch(B, READS)
    fix = fixes.fix(program.journals.read().findings[0])
    assert ("wrap(array).to_torch() at trace:40" in fix) == handed_over_between


def test_possible_races_fail_only_when_strict_and_do_not_flood(filled):
    for _ in range(15):
        filled.point(A), filled.point(B)
    outcome = filled.journals.read()
    assert not outcome.failing(False) and len(outcome.failing(True)) == 29
    assert wording.report(outcome, False).count("Possible unordered") == 10
    assert wording.report(outcome, True).count("Possible unordered") == 29


def test_it_stays_small_with_no_sync_and_with_many_streams(program):
    def size_after(turns):
        for turn in range(turns):
            start = turn * 7919 % 64 * 4
            program.allocate(AT + start, 4 + turn % 40, 101)
            program.point(A, start)
            program.open(100, 1, KINDS[2]), program.record(1, 100), program.sync_event(1)
            program.close(100)
        return program.size()

    assert size_after(100_000) <= size_after(2000) + 16 < 400
    assert program.races() == []


def test_a_crowded_block_is_owned_up_to(program):
    for start in range(SIZE):
        program.touch(A, WRITES, start, 1)
    assert "over 128" in program.journals.read().unseen[0] and program.size() < 140


streams, spans = st.sampled_from(STREAMS), st.tuples(st.integers(0, 3), st.integers(1, 4))
STEPS = st.one_of(
    st.tuples(st.just("touch"), streams, st.sampled_from([READS, WRITES]), spans),
    st.tuples(st.sampled_from(["record", "wait"]), streams, st.integers(1, 2)),
    st.tuples(st.just("sync"), streams),
    st.tuples(st.just("allocate"), spans),
)


@settings(max_examples=1000, deadline=None)
@given(st.lists(STEPS, max_size=25))
def test_against_the_definition(steps):
    """Every finding is a race, and the first race is found."""
    before = {stream: set() for stream in STREAMS}
    host, events, owners, uses, races = set(), {}, [0] * 8, [], set()

    def queue(stream):
        partner = {LEGACY: BLOCKING, BLOCKING: LEGACY}.get(stream, stream)
        before[stream] |= host | before[partner]

    with tempfile.TemporaryDirectory() as folder:
        program = Program(folder)
        for number, (name, *values) in enumerate(steps, 1):
            if name == "touch":
                stream, effect, (start, size) = values
                queue(stream)
                line = program.touch(stream, effect, start, size)
                cells = {cell: owners[cell] for cell in range(start, start + size)}
                for other, other_effect, theirs in uses:
                    for cell in cells.keys() & theirs.keys() if other not in before[stream] else ():
                        if cells[cell] != theirs[cell]:
                            races.add((REUSE, other, line, True))
                        elif WRITES in (effect, other_effect):
                            races.add((ACCESS, other, line, True))
                uses.append((line, effect, cells))
                before[stream].add(line)
            elif name == "record":
                queue(values[0]), program.record(values[1], values[0])
                events[values[1]] = set(before[values[0]])
            elif name == "wait":
                queue(values[0]), program.wait(*values)
                before[values[0]] |= events.get(values[1], set())
            elif name == "sync":
                program.sync_stream(values[0])
                host |= before[values[0]] | (before[BLOCKING] if values[0] == LEGACY else set())
            else:
                start, size = values[0]
                program.allocate(AT + start, size, 101)
                owners[start : start + size] = [number] * size
        found = set(program.races())
    assert found <= races
    assert min((race[2] for race in found), default=0) == min(
        (race[2] for race in races), default=0
    )
