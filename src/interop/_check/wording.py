"""Puts findings into words."""

import signal
from collections.abc import Iterator

from interop import _native
from interop._check import sources
from interop._check.findings import Entry, Outcome, is_between_processes, line_of
from interop._registry.libraries import LIBRARIES
from interop._util.tables import printable

_POSSIBLE_SHOWN = 10
_POOLS = {name: f"{library.title}'s pool" for name, library in LIBRARIES.items()}
_VERBS = {"read": "read", "write": "written", "unknown": "used", "allocation": "allocated"}
_HEADLINES = {
    "early reuse": "memory went to a new owner while earlier work on it could still be running",
    "unordered access": "two streams use the same memory, and neither waits for the other",
    "host access": "the host uses memory while a stream's work on it could still be running",
    "stale graph": "a graph is replayed after the free of memory that it captured",
}


def stream_of(use: Entry) -> str:
    name = use["stream"]
    if name == "host":
        return "the host"
    return f"stream {name}" if name.startswith("0x") else f"the {name} stream"


def _work(use: Entry) -> str:
    thread = ", from another thread" if use["site"] and use["site"]["other_thread"] else ""
    if use["stream"] == "host":
        return f"{_VERBS[use['access']]} by the host{thread}"
    kernel = use["kernel"] if len(use["kernel"]) <= 60 else use["kernel"][:57] + "..."
    what = f"{use['operation']} ({kernel})" if use["operation"] else kernel
    graph = " in a graph" if use["in_graph"] else ""
    return f"{_VERBS[use['access']]} by {what}{graph} on {stream_of(use)}{thread}"


def _block(block: Entry) -> str:
    return f"{_native.format_bytes(block['bytes'])} from {_POOLS.get(block['pool'], block['pool'])}"


def _lines(site: Entry | None) -> tuple[object, object]:
    return line_of(site), line_of(site and site["inner"])


def _steps(finding: Entry) -> list[tuple[str, Entry | None, str]]:
    earlier, later, hand_over = finding["earlier"], finding["later"], finding["hand_over"]
    block = earlier["block"]
    steps = [("allocated", block["allocated"], _block(block))]
    is_stale = finding["kind"] == "stale graph"
    steps.append(("captured" if is_stale else "first", earlier["site"], _work(earlier)))
    if hand_over:
        step = ("handed over", hand_over["site"], f"through {hand_over['protocol']}")
        steps.insert(1 + hand_over["after_earlier_use"], step)
    if is_stale or finding["kind"] == "early reuse":
        if block["freed"]:
            steps.append(("freed", block["freed"], ""))
        reused = later["block"]["allocated"]
        if later["block"] != block and reused and _lines(reused) != _lines(later["site"]):
            steps.append(("reused", reused, ""))
    steps.append(("replayed" if is_stale else "then", later["site"], _work(later)))
    if is_between_processes(finding):
        return [
            (label, site, f"{detail}, in process {use['process']}")
            for (label, site, detail), use in zip(steps, (earlier, earlier, later), strict=True)
        ]
    return steps


def _quoted(frame: Entry) -> str:
    return f"{sources.where(frame)}  {sources.text(frame)}".rstrip()


def _step(site: Entry | None, detail: str, stacks: bool) -> Iterator[str]:
    if not site:
        yield detail
        return
    yield _quoted(site["inner"])
    if line_of(site["inner"]) != line_of(site):
        yield f"  from {_quoted(site)}"
    if detail:
        yield f"  {detail}"
    for frame in reversed(site["stack"] if stacks else []):
        yield f"    in {frame['function']}, {sources.where(frame)}"


def headline(finding: Entry) -> str:
    kind, times = finding["kind"], finding["count"]
    title = kind.capitalize() if finding["certain"] else f"Possible {kind}"
    repeats = f" ({times} times)" if times > 1 else ""
    return f"{title}{repeats}: {_HEADLINES[kind]}"


def rows(finding: Entry, stacks: bool) -> list[tuple[str, list[str]]]:
    """Gives a finding's rows, each a label and its lines."""
    steps = [(label, list(_step(site, detail, stacks))) for label, site, detail in _steps(finding)]
    return [*steps, ("fix", [finding["fix"]])]


def describe(finding: Entry, stacks: bool = False) -> str:
    lines = [headline(finding)]
    for label, (first, *rest) in rows(finding, stacks):
        lines += [f"  {label:<12} {first}", *(f"  {'':<12} {line}" for line in rest)]
    return "\n".join(map(printable, lines))


def count(number: int, one: str, many: str) -> str:
    return f"{number or 'no':{',' if number else ''}} {one if number == 1 else many}"


def _early_end(status: int) -> str | None:
    number = status - 128
    if number not in signal.valid_signals():
        return None
    return f"the program was ended by signal {number} ({signal.strsignal(number)})"


def summary(outcome: Outcome, strict: bool) -> str:
    certain = len(outcome.failing(False))
    possible = len(outcome.findings) - certain
    text = count(certain, "race", "races")
    if end := _early_end(outcome.status):
        text = f"{end}, so the check is incomplete. Until then: {certain} certain"
    if possible:
        text += f", and {possible} possible" + ("" if strict else " (--strict fails on those too)")
    if outcome.ignored:
        text += f", and {len(outcome.ignored)} ignored"
    if outcome.launches:
        text += f", in {count(outcome.launches, 'launch', 'launches')}"
        text += f" by {count(outcome.processes, 'process', 'processes')}"
    else:
        text += ", but no GPU work was seen"
    lines = [f"interop check: {text}", *(f"  not seen: {what}" for what in outcome.unseen)]
    lines += [f"  {unmatched(pattern)}" for pattern in outcome.unmatched]
    if strict and outcome.faults:
        lines.append(f"interop check: {incomplete(outcome)}")
    return "\n".join(map(printable, lines))


def unmatched(pattern: str) -> str:
    return f"nothing matched the pattern {pattern}"


def incomplete(outcome: Outcome) -> str:
    return f"a strict check fails, since it could not see {'; nor '.join(outcome.faults)}"


def shown(outcome: Outcome, strict: bool) -> list[Entry]:
    return outcome.findings[: len(outcome.failing(strict)) + _POSSIBLE_SHOWN]


def ending(outcome: Outcome, strict: bool) -> str:
    rest = len(outcome.findings) - len(shown(outcome, strict))
    more = f"{rest} more are possible. --strict or --json lists them all.\n\n" if rest else ""
    return more + summary(outcome, strict)


def report(outcome: Outcome, strict: bool, stacks: bool = False) -> str:
    parts = [describe(finding, stacks) for finding in shown(outcome, strict)]
    return "\n\n".join([*parts, ending(outcome, strict)])
