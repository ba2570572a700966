"""Says how to end a race."""

import re

from interop._check import sources
from interop._check.findings import Entry, is_between_processes, line_of
from interop._registry.libraries import LIBRARIES, WITH_OPERATIONS

_CALLS = {name: rf"\b({name}|{LIBRARIES[name].alias or name})\." for name in WITH_OPERATIONS}
_MAKES_BUFFER = re.compile(r"= *interop\.(empty|zeros)\([^()]*(\([^()]*\))?[^()]*\) *(#|$)")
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
    stream = ["stream=stream"] if consumer == "numba" or not hand_over["on_its_stream"] else []
    if consumer == "numba" or consumer in _CALLS:
        return f"to_{consumer}({''.join(stream)})"
    method, first = ("export", repr(consumer)) if consumer else ("to_like", "other")
    return f"{method}({', '.join([first, *stream])})"


def _is_across_threads(first: Entry | None, second: Entry | None) -> bool:
    return bool(first and second and first["thread"] != second["thread"])


def _may_be_inside(first: Entry | None, then: Entry | None) -> bool:
    """Whether the second line may have run the first, as backward() runs a hook."""
    if not first or not then:
        return False
    inner, outer = ([*map(line_of, site["stack"])] for site in (first, then))
    return inner != outer and (then["other_thread"] or inner[: len(outer)] == outer)


def _by_protecting(finding: Entry) -> str | None:
    hand_over, is_reuse = finding["hand_over"], finding["kind"] == "early reuse"
    if not hand_over or not hand_over["producer"]:
        return None
    earlier, at = finding["earlier"]["site"], _line(hand_over["site"])
    has_moved = not hand_over["on_its_stream"]
    if not is_reuse and (has_moved or not hand_over["after_earlier_use"]):
        return None
    if not is_reuse and not hand_over["follows_earlier_use"]:
        if not _is_across_threads(earlier, hand_over["site"]):
            return None
        return (
            f"after {_line(earlier)}, on that thread, make buffer = interop.wrap(array). "
            f"Pass that on, and use buffer.{_export_for(hand_over)} at {at}"
        )
    advice = f"use interop.wrap(array).{_export_for(hand_over)} at {at}"
    if has_moved:
        advice += f", with the stream of {_line(earlier)}"
    # Only a consumer that names no stream has the memory kept for all of them.
    is_named = hand_over["protocol"] == "DLPack"
    return advice if has_moved and is_named else f"{advice}, or `interop run --safe`"


def _would_be_ended_by_safe(hand_over: Entry | None) -> bool:
    needs = ("producer", "after_earlier_use", "on_its_stream", "follows_if_all_are_protected")
    return bool(hand_over and all(hand_over[each] for each in needs))


def _is_collective(use: Entry) -> bool:
    """Whether the use is on NCCL's own stream, which the program cannot name."""
    stack = use["site"]["stack"] if use["site"] else []
    return bool(stack) and stack[-1]["file"].endswith(_COLLECTIVES)


def _inherits_handle(earlier: Entry, later: Entry) -> bool:
    """Whether the later stream has the earlier one's handle.

    One stream cannot race with itself, so these are two. Default streams go by a name.
    """
    is_same = earlier["stream"] == later["stream"] and earlier["stream"].startswith("0x")
    return is_same and not (earlier["in_graph"] or later["in_graph"])


def _is_jaxs(use: Entry) -> bool:
    stack = use["site"]["stack"] if use["site"] else []
    is_copy = use["kernel"].startswith("cuMem") and stack and "/jax/" in stack[-1]["file"]
    return bool(use["on_jaxs_stream"] or is_copy)


def _for_the_host(finding: Entry) -> str:
    first, site = _line(finding["earlier"]["site"]), finding["later"]["site"]
    then = _line(site) if site else "the host changes that memory again"
    if _is_jaxs(finding["earlier"]):
        return f"before {then}, call jax.block_until_ready() on the result of {first}"
    return (
        f"before {then}, wait for the work of {first}: "
        "record an event after it, and call event.synchronize()"
    )


def _for_processes(earlier: Entry) -> str:
    wait = "stream.synchronize() with the stream of that line"
    wait = "jax.block_until_ready() on its result" if _is_jaxs(earlier) else wait
    return (
        f"after {_line(earlier['site'])}, call {wait}, and only then let the other process go on. "
        "Or send the arrays through an interop.Channel"
    )


def _for_a_graph(finding: Entry) -> str:
    block, owner = finding["earlier"]["block"], finding["later"]["block"]
    if owner["in_capture"] and owner != block:
        return (
            f"make the array of {_line(owner['allocated'])} before the capture: "
            "it got the memory of a temporary, which each replay writes again"
        )
    if block["for_cublas"]:
        return (
            f"do not clear cuBLAS's workspaces, as {_line(block['freed'])} does, "
            "for as long as the graph is replayed"
        )
    return (
        f"keep the array from {_line(block['allocated'])}, at that size, for as long as the "
        "graph is replayed, and copy new values into it"
    )


def _by_recording(finding: Entry) -> str | None:
    """The call that keeps the block from its next owner, if the program has something to call."""
    earlier, hand_over = finding["earlier"], finding["hand_over"]
    block = earlier["block"]
    is_ours = block["pool"] == "interop" or (hand_over and not hand_over["producer"])
    is_tensor = (earlier["operation"] or "").startswith("aten::")
    if block["pool"] == "torch" or (is_ours and is_tensor):
        return "tensor.record_stream(stream)"
    source = sources.text(block["allocated"] and block["allocated"]["inner"])
    return "buffer.record_stream(stream)" if _MAKES_BUFFER.search(source) else None


def fix(finding: Entry) -> str:
    earlier, later, block = finding["earlier"], finding["later"], finding["earlier"]["block"]
    first, then = _line(earlier["site"]), _line(later["site"])
    is_reuse = finding["kind"] == "early reuse"
    until = _line(block["freed"]) if is_reuse and block["freed"] else then
    if finding["kind"] == "host access":
        return _for_the_host(finding)
    if finding["kind"] == "stale graph":
        return _for_a_graph(finding)
    if is_between_processes(finding):
        return _for_processes(earlier)
    if _inherits_handle(earlier, later):
        return (
            f"keep the stream of {first} for the later work too, or call stream.synchronize() "
            "before you drop it: it was destroyed, and a new stream has its handle"
        )
    if _is_collective(earlier):
        return f"before {until}, call work.wait() on what {first} returns with async_op=True"
    # A pool holds a block back for other streams, and never for the block's own.
    needs_wait = not is_reuse or earlier["access"] == "allocation" or earlier["on_blocks_stream"]
    if not (is_reuse and needs_wait) and (advice := _by_protecting(finding)):
        return advice
    if _is_jaxs(earlier):
        return f"before {until}, call jax.block_until_ready() on the result of {first}"
    if not needs_wait and (call := _by_recording(finding)):
        return f"after {first}, call {call} with the stream of that line"
    # A program can name neither JAX's streams nor, as a rule, another thread's.
    is_apart = _is_jaxs(later) or _is_across_threads(earlier["site"], later["site"])
    if not needs_wait or (is_apart and not earlier["in_graph"]):
        return f"after {first}, call stream.synchronize() with the stream of that line"
    what = f"before {then}, have its stream wait for the other"
    if _may_be_inside(earlier["site"], later["site"]):
        what = f"after {first}, have the stream of {then} wait for this one"
    wait = (
        f"{what}: "
        "stream.wait_stream(other) in torch, stream.wait_event(other.record()) in CuPy. "
        "If a library hides either stream, synchronize the device there"
    )
    is_safe_enough = not is_reuse and _would_be_ended_by_safe(finding["hand_over"])
    return f"{wait}. `interop run --safe` ends it too" if is_safe_enough else wait
