"""Says how to end a race."""

import re

from interop._check import sources
from interop._check.findings import Entry, line_of

_CALLS = {"torch": r"\btorch\.", "cupy": r"\b(cupy|cp)\.", "jax": r"\b(jax|jnp)\."}
_COLLECTIVES = "torch/distributed/distributed_c10d.py"


def _line(site: Entry | None) -> str:
    """The one at which it happens, since no call around a package's function can mend that."""
    if not site or line_of(site) == line_of(site["inner"]):
        return sources.where(site)
    return f"{sources.where(site['inner'])} (from {sources.where(site)})"


def _export_for(hand_over: Entry) -> str:
    source = sources.text(hand_over["site"] and hand_over["site"]["inner"])
    named = [name for name, call in _CALLS.items() if re.search(call, source)]
    guesses = [name for name in named if name != hand_over["producer"]]
    consumer = hand_over["consumer"] or (guesses[0] if len(guesses) == 1 else None)
    stream = ["stream=stream"] * (consumer == "numba" or not hand_over["on_its_stream"])
    if consumer == "numba" or consumer in _CALLS:
        return f"to_{consumer}({''.join(stream)})"
    method, first = ("export", repr(consumer)) if consumer else ("to_like", "other")
    return f"{method}({', '.join([first, *stream])})"


def _by_protecting(finding: Entry) -> str | None:
    hand_over, is_reuse = finding["hand_over"], finding["kind"] == "early reuse"
    if not hand_over or not hand_over["producer"]:
        return None
    has_moved = not hand_over["on_its_stream"]
    would_wait = hand_over["after_earlier_use"] and hand_over["follows_earlier_use"]
    if not is_reuse and (has_moved or not would_wait):
        return None
    advice = f"use interop.wrap(array).{_export_for(hand_over)} at {_line(hand_over['site'])}"
    if has_moved:
        advice += f", with the stream of {_line(finding['earlier']['site'])}"
    # Only a consumer that names no stream has the memory kept for all of them.
    is_named = hand_over["protocol"] == "DLPack"
    return advice if has_moved and is_named else f"{advice}, or `interop run --safe`"


def _is_collective(use: Entry) -> bool:
    """Its stream is NCCL's own, which the program cannot name."""
    stack = use["site"]["stack"] if use["site"] else []
    return bool(stack) and stack[-1]["file"].endswith(_COLLECTIVES)


def _inherits_handle(earlier: Entry, later: Entry) -> bool:
    """One stream cannot race with itself, so these are two. Default streams go by a name."""
    is_same = earlier["stream"] == later["stream"] and earlier["stream"].startswith("0x")
    return is_same and not (earlier["in_graph"] or later["in_graph"])


def fix(finding: Entry) -> str:
    earlier, block = finding["earlier"], finding["earlier"]["block"]
    first, then = _line(earlier["site"]), _line(finding["later"]["site"])
    is_reuse = finding["kind"] == "early reuse"
    if finding["kind"] == "host access":
        return (
            f"before {then}, wait for the work of {first}: "
            "record an event after it, and call event.synchronize()"
        )
    if finding["kind"] == "stale graph":
        return (
            f"keep the array from {_line(block['allocated'])}, at that size, for as long as the "
            "graph is replayed, and copy new values into it"
        )
    if _inherits_handle(earlier, finding["later"]):
        return (
            f"keep the stream of {first} for the later work too, or call stream.synchronize() "
            "before you drop it: it was destroyed, and a new stream has its handle"
        )
    if _is_collective(earlier):
        before = _line(block["freed"]) if is_reuse and block["freed"] else then
        return f"before {before}, call work.wait() on what {first} returns with async_op=True"
    if advice := _by_protecting(finding):
        return advice
    if not is_reuse or earlier["access"] == "allocation":
        return (
            f"before {then}, have its stream wait for the other: "
            "stream.wait_stream(other) in torch, stream.wait_event(other.record()) in CuPy"
        )
    if finding["hand_over"] or block["pool"] == "interop":
        call = "buffer.record_stream(stream)"
    elif block["pool"] == "torch":
        call = "tensor.record_stream(stream)"
    else:
        call = "stream.synchronize()"
    return f"after {first}, call {call} with the stream of that line"
