"""Puts findings into words."""

import linecache
import os
import re

from interop import _native
from interop._check.findings import Entry, Outcome
from interop._runtime.tables import printable

_POSSIBLE_SHOWN = 10
_POOLS = {"cupy": "CuPy's pool", "torch": "torch's pool", "jax": "JAX's pool"}
_VERBS = {"read": "read", "write": "written", "unknown": "used", "allocation": "allocated"}
_CALLS = {"torch": r"\btorch\.", "cupy": r"\b(cupy|cp)\.", "jax": r"\b(jax|jnp)\."}
_HEADLINES = {
    "early reuse": "memory went to a new owner while earlier work on it could still be running",
    "unordered access": "two streams use the same memory, and neither waits for the other",
}


def _where(site: Entry | None) -> str:
    if not site:
        return "an unknown line"
    inside = os.path.join(os.getcwd(), "")
    return f"{site['file'].removeprefix(inside)}:{site['line']}"


def _source(site: Entry | None) -> str:
    text = linecache.getline(site["file"], site["line"]).strip() if site else ""
    return text if len(text) <= 100 else text[:97] + "..."


def _stream(use: Entry) -> str:
    name = use["stream"]
    return f"stream {name}" if name.startswith("0x") else f"the {name} stream"


def _work(use: Entry) -> str:
    kernel = use["kernel"] if len(use["kernel"]) <= 60 else use["kernel"][:57] + "..."
    what = f"{use['operation']} ({kernel})" if use["operation"] else kernel
    graph = " in a graph" * use["in_graph"]
    thread = ", from another thread" if use["site"] and use["site"]["other_thread"] else ""
    return f"{_VERBS[use['access']]} by {what}{graph} on {_stream(use)}{thread}"


def _block(block: Entry) -> str:
    return f"{_native.format_bytes(block['bytes'])} from {_POOLS.get(block['pool'], block['pool'])}"


def _export_for(hand_over: Entry) -> str:
    source = _source(hand_over["site"])
    named = [name for name, call in _CALLS.items() if re.search(call, source)]
    guesses = [name for name in named if name != hand_over["producer"]]
    consumer = hand_over["consumer"] or (guesses[0] if len(guesses) == 1 else None)
    if consumer == "numba":
        return "to_numba(stream=stream)"
    return f"to_{consumer}()" if consumer else "to_like(other)"


def fix(finding: Entry) -> str:
    earlier, later, hand_over = finding["earlier"], finding["later"], finding["hand_over"]
    is_reuse, block = finding["kind"] == "early reuse", earlier["block"]
    if hand_over and hand_over["producer"] and (is_reuse or hand_over["after_earlier_use"]):
        return (
            f"use interop.wrap(array).{_export_for(hand_over)} at {_where(hand_over['site'])}, "
            "or `interop run --safe`"
        )
    if not is_reuse or earlier["access"] == "allocation":
        return (
            f"before {_where(later['site'])}, have its stream wait for the other: "
            "stream.wait_stream(other) in torch, stream.wait_event(other.record()) in CuPy"
        )
    if hand_over or block["pool"] == "interop":
        call = "buffer.record_stream(stream)"
    elif block["pool"] == "torch":
        call = "tensor.record_stream(stream)"
    else:
        call = "stream.synchronize()"
    return f"after {_where(earlier['site'])}, call {call} with the stream of that line"


def _steps(finding: Entry) -> list[tuple[str, Entry | None, str]]:
    earlier, later, hand_over = finding["earlier"], finding["later"], finding["hand_over"]
    block = earlier["block"]
    steps = [("allocated", block["allocated"], _block(block))]
    steps.append(("first", earlier["site"], _work(earlier)))
    if hand_over:
        step = ("handed over", hand_over["site"], f"through {hand_over['protocol']}")
        steps.insert(1 + hand_over["after_earlier_use"], step)
    if finding["kind"] == "early reuse":
        if block["freed"]:
            steps.append(("freed", block["freed"], ""))
        if later["block"]["allocated"] not in (None, later["site"]):
            steps.append(("reused", later["block"]["allocated"], ""))
    return [*steps, ("then", later["site"], _work(later))]


def describe(finding: Entry) -> str:
    kind, count = finding["kind"], finding["count"]
    title = kind.capitalize() if finding["certain"] else f"Possible {kind}"
    lines = [f"{title}{f' ({count} times)' * (count > 1)}: {_HEADLINES[kind]}"]
    for label, site, detail in _steps(finding):
        place = f"{_where(site)}  {_source(site)}".rstrip() if site else detail
        lines.append(f"  {label:<12} {place}")
        if site and detail:
            lines.append(f"  {'':<12}   {detail}")
    lines.append(f"  {'fix':<12} {fix(finding)}")
    return "\n".join(map(printable, lines))


def _count(number: int, one: str, many: str) -> str:
    return f"{number or 'no':{',' if number else ''}} {one if number == 1 else many}"


def summary(outcome: Outcome, strict: bool) -> str:
    certain = len(outcome.failing(False))
    possible = len(outcome.findings) - certain
    text = _count(certain, "race", "races")
    if possible:
        text += f", and {possible} possible" + " (--strict fails on those too)" * (not strict)
    if outcome.launches:
        text += f", in {_count(outcome.launches, 'launch', 'launches')}"
        text += f" by {_count(outcome.processes, 'process', 'processes')}"
    else:
        text += ", but no GPU work was seen"
    lines = [f"interop check: {text}", *(f"  not seen: {what}" for what in outcome.unseen)]
    return "\n".join(map(printable, lines))


def report(outcome: Outcome, strict: bool) -> str:
    shown = outcome.findings[: len(outcome.failing(strict)) + _POSSIBLE_SHOWN]
    parts = [describe(finding) for finding in shown]
    if rest := len(outcome.findings) - len(shown):
        parts.append(f"{rest} more are possible. --strict or --json lists them all.")
    return "\n\n".join([*parts, summary(outcome, strict)])
