"""Takes each wait, fence and capture check out of the core in turn, and names a test that fails.

Run `python tests/mutants.py [WORD...]` with the test extra, nanobind, cmake and ninja installed.
It works on a copy of the checkout, and exits with 1 if a mutant survives.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

ORDERING, WAITS = "core/block/ordering.cpp", "core/cuda/waits.cpp"
STEPS, PROGRESS = "core/release/steps.cpp", "core/release/progress.cpp"
ARRAYS, BLOCK = "core/release/arrays.cpp", "core/block/allocation.cpp"
POLICY, REJOIN = "core/release/policy.cpp", "core/release/rejoin.cpp"
VIEWS, READINESS = "core/block/view_ordering.cpp", "core/block/readiness.cpp"
COPIES = "bindings/buffer/copies.cpp"
CALLBACKS = "bindings/resources/callback_resource.cpp"

# What is taken out: (file under cpp/, its code, the replacement).
MUTANTS = {
    "an export's wait": (ORDERING, "follow(consumer, source);", ";"),
    "an export's fence": (ORDERING, "follow(consumer, where);", ";"),
    "the host's wait": (ORDERING, "!source.sync_unless_capturing()", "bool(source.capture())"),
    "the host's fence": (ORDERING, "fence.wait_on_host();", ";"),
    "the recorded stream's wait for a write": (ORDERING, "follow(*recorded, writer);", ""),
    "a write's wait for readers": (VIEWS, "write ? Access::read : Access::write", "Access::write"),
    "release()'s wait": (ORDERING, "order(*stream(), Access::keep);", ""),
    "the old stream as a user": (BLOCK, "note_user(*other, Access::write);", ""),
    "wrap's wait for the producer": ("bindings/buffer/wrap.cpp", "follow(*recorded, *source);", ";"),
    "wrap's unknown producer": ("bindings/buffer/wrap.cpp", "view.block->add_user(*recorded->context.anyone, Access::write);", ";"),
    "CAI's join": ("bindings/protocols/cai.cpp", "view.block->order(*join, view.awaited_access(), true);", ""),
    "CAI's readers": ("bindings/protocols/cai.cpp", "view.add_user(*block.context->cai_readers, view.lent_access());", ""),
    "a release's events": (STEPS, "marks.push_back(Mark::behind(stream));", "(void)0;"),
    "a release's look at the stream": (STEPS, "if (!stream.is_idle()) marks", "if (false) marks"),
    "the check for users before caching": (STEPS, "!block.users_.empty() ||", ""),
    "ordering='context' before caching": (STEPS, "|| ordering == Ordering::context)", ")"),
    "a release's fence": (STEPS, "marks.push_back(fence);", "(void)0;"),
    "an owner's wait for its stream": (STEPS, "users.push_back({&recorded, Access::keep});", "(void)0;"),
    "ordering='context'": (STEPS, "if (ordering == Ordering::context)", "if (false)"),
    "the budget's stream wait": (PROGRESS, "stream.wait(mark->event)", "void()"),
    "drain's wait": (PROGRESS, "wait_for_marks(marks) != Outcome::passed", "false"),
    "a host copy's wait": (COPIES, "Kind::pinned) return wait_on_host();", "Kind::pinned) return;"),
    "a settled block's wait": ("core/resources/allocate.cpp", "quiet.sync();", "(void)0;"),
    "the capture check before a record": (STEPS, "if (stream.capture())", "if (false)"),
    "the capture check before a free": (STEPS, "|| stream->capture()", ""),
    "the capture check before foreign code": (STEPS, "!granted.emplace(*block.context)", "false"),
    "the capture check before a budget wait": (PROGRESS, "|| stream.capture()", ""),
    "the capture check before a fence": ("core/cuda/fence.cpp", "|| Stream::any_tied_is_capturing(context)", ""),
    "the deferral check before a fence": ("core/cuda/fence.cpp", "deferring() ||", ""),
    "the capture check before an export's wait": (WAITS, "own == theirs && own.state != Capture::blocked", "true"),
    "the capture check before a write's wait": (ORDERING, "!(capture == real)", "false"),
    "the capture check before an allocation": ("core/resources/allocate.cpp", "!stream->capture()", "true"),
    "the capture check before a flush": ("core/resources/pool.cpp", "if (stream->capture())", "if (false)"),
    "the capture check before a stream id": ("core/cuda/stream.cpp", "if (!is_capturing(handle)) { Relaxed", "{ Relaxed"),
    "the graph's share": (BLOCK, "capture.state != Capture::active ||", "true ||"),
    "relaxed capture mode": ("core/cuda/driver.h", "CU(cuThreadExchangeStreamCaptureMode, &mode_);", "mode_ = CU_STREAM_CAPTURE_MODE_GLOBAL;"),
    "share()'s wait for other writers": ("core/block/signals.cpp", "block.order(*stream, Access::write);", ""),
    "open()'s wait": ("core/block/signals.cpp", "if (is_given(theirs.get(), signal))", "if (true)"),
    "the context switch": ("core/cuda/context.cpp", "pushed_ = current != handle;", "pushed_ = false;"),
    "an old driver's fence": ("core/cuda/fence.cpp", "CU_BLOCKING(cuCtxSynchronize);", ""),
    "a green context's fence": ("core/cuda/fence.cpp", "context.relay().wait(behind_all);", ""),
    # Memory
    "the notice of a capture before a fence": ("core/cuda/fence.cpp", "|| Exclusion::any(Exclusion::capture)", ""),
    "a capture's wait for cleanup": ("core/cuda/exclusion.cpp", "if (kind == capture ||", "if (true ||"),
    "cleanup's wait for a capture to begin": ("core/cuda/exclusion.cpp", "!Exclusion::any(Exclusion::opening) ||", "true ||"),
    "relaxed mode for finalizers": ("bindings/runtime/interpreter.cpp", "const RelaxedIfStarted relaxed;", ""),
    "drain's wait for other threads": (PROGRESS, "again |= wait_for_other_threads(last_ticket);", ""),
    "wrap's wait for dropped arrays": (POLICY, "if (is_crowded(&ledger))", "if (false)"),
    "wrap's wait for an array on its way back": (POLICY, "wait_until(is_back, std::chrono::seconds(1));", ""),
    "an allocation's wait for dropped arrays": ("core/release/policy.h", "bytes >= large / 16", "false"),
    "the end of a wait that only saves memory": (POLICY, "wait_for_marks(marks, std::chrono::seconds(1))", "wait_for_marks(marks)"),
    "the end of a wait on Ctrl-C": (WAITS, "if (embedder->is_interrupted())", "if (false)"),
    "a batch dropped at once": ("core/block/batches.cpp", "std::max(run_, replaced)", "std::max(bytes, replaced)"),
    "a batch replaced one by one": ("core/block/batches.cpp", "std::max(run_, replaced)", "run_"),
    "a large array's fence": (STEPS, "fences.take(); return true;", "return true;"),
    "a pinning tensor's wait for a fence": ("core/release/unpin.cpp", "streams[i]->wait(marks[i]->event);", "(void)0;"),
    "a stream's wait for a pinning tensor's end": ("core/release/unpin.cpp", "finished.wait_for(std::chrono::milliseconds(20));", "if (!finished.valid()) return;"),
    "the host's wait for a large free": ("core/release/large_frees.cpp", "mark->event.wait_on_host();", "(void)0;"),
    "the fence for a scarce block in a deleter": (STEPS, "&& !may_be_scarce", ""),
    "the wait for a scarce block's users": (STEPS, "(is_scarce && are_recorded(marks)", "(false && are_recorded(marks)"),
    "the default stream's wait for a consumer": (REJOIN, "follow(home, consumer);", "(void)0;"),
    "the default stream's fence for a consumer": (REJOIN, "follow(home, fence_now(consumer.context, granted));", "(void)0;"),
    "the check that the program has the source": (REJOIN, "|| !is_in_use(block.owner)", ""),
    "the look at a CuPy block's stream": ("core/release/hand_back.cpp", "&& block_.owner.pool()->reuses_only_on(block_.owner, stream)", ""),
    "the driver's word of a capture": ("core/cuda/driver.cpp", "hook_captures(library);", ""),
    "a consumer's hand-back": (ARRAYS, "all &= hand_back.add(*user.stream);", "(void)user;"),
    "our block's new user": (BLOCK, "note_user(stream, Access::keep);", ""),
    "a name's wait for its user": (CALLBACKS, "home.name->wait(*stream);", "(void)0;"),
    "a user's wait for its name": (CALLBACKS, "stream.wait(*name);", "(void)0;"),
    "the look at an abandoned stream": (CALLBACKS, "&& user->is_idle()", ""),
    # One history
    "the users of other blocks": (ORDERING, "history_->gather(at_least, users);", "(void)0;"),
    "a new user's entry": (BLOCK, "history_->add(users_.back());", "(void)0;"),
    "a mapping's identity": ("core/block/history.cpp", "if (start < mapping.end)", "if (false)"),
    "a grown block's range": (BLOCK, "if (!history_ || !more)", "if (true)"),
    "wrap's wait for other blocks": ("bindings/buffer/wrap.cpp", "view.block->order_after_others(*recorded);", "(void)0;"),
    "a writable export's wait for readers": ("core/block/view.h", "readonly ? Access::write : Access::read", "Access::write"),
    "a source's wait for a copy": ("core/copy/transfer.cpp", "from.block->join_on_recorded(stream);", "(void)0;"),
    "an untied stream's wait for a copy": (COPIES, "follow(*producer.stream, worker)", "void()"),
    "the host's wait for a copy with no stream": (COPIES, "else { wait_on_host();", "else {"),
    "the host's wait for a copy through DLPack": (COPIES, "!array.readonly) return wait_on_host();", "false) return;"),
    "the wait for a blocked legacy stream": (WAITS, "Mark::behind(source.context.bridge())", "Mark::behind(source.context.quiet())"),
    "a blocked legacy stream's wait": (WAITS, "return consumer.context.bridge().wait(mark->event);", "return;"),
    "a graph's wait": (WAITS, "if (mark->passes_soon())", "if (true)"),
    "the fence before a capture": ("core/cuda/capture_notice.cpp", "fence_now(context, granted)", "Mark::behind(context.quiet())"),
    # Readiness
    "a stream's wait for ready writes": (VIEWS, "follow(stream, mark);", "(void)mark;"),
    "the host's wait for ready writes": (VIEWS, "mark->event.wait_on_host();", "(void)0;"),
    "a writer's wait for readers of ready bytes": (VIEWS, "wait_for(known->readers, stream);", "(void)0;"),
    "a reader of ready bytes": (BLOCK, "readiness::note_reader(touched, stream);", "(void)0;"),
    "the end of readiness at a new writer": (BLOCK, "readiness::end(touched);", "(void)0;"),
    "the end of readiness at a new block": (BLOCK, "if (with_users && context)", "if (false)"),
    "the end of readiness at our own write": ("core/copy/writing.h", "readiness::end(to.bytes());", "(void)0;"),
    "the end of readiness when the address is taken": (BLOCK, "if (!has_readiness_) return;", "return;"),
    "the check that a copy's target is private": ("core/copy/transfer.cpp", "!to.block->is_private() ||", ""),
    "the check for gaps in ready bytes": (READINESS, "if (!record.elements)", "if (true)"),
    "the end of a summary of users": ("core/base/interval_tree.cpp", "if (!has_summaries_) return;", "return;"),
    # Copies
    "contiguous()'s wait": (COPIES, "view.lend(*stream_for(view, stream));", "(void)0;"),
    "a copy's wait for its source": ("core/copy/transfer.cpp", "Queue queue) { from.begin_use(stream, false);", "Queue queue) {"),
    "a staged batch's wait for its sources": ("core/copy/transfer.cpp", "each->from.begin_use(stream, false);", ""),
    "a graph's share of a host array": ("core/copy/transfer.cpp", "from.block->outlive_capture(stream);", "(void)0;"),
    "a piece's wait for its chunk": ("core/copy/staging.cpp", "&& chunks_->for_piece(handed_out).is_quiet()", ""),
    "the check that a chunk is not another stream's": ("core/copy/chunks.cpp", "will_last && suits(*spare)", "will_last && (suits(*spare) || true)"),
    "the capture check before staging": ("core/copy/staging.cpp", "|| stream_.capture()", ""),
    "the temporary for an overlap": ("core/copy/transfer.cpp", "if (overlap(to, from))", "if (false)"),
    "an op's wait for its input": ("bindings/buffer/body.cpp", "begin_work(source_, stream_, writes);", ""),
    "an input's wait for an op": ("bindings/buffer/body.cpp", "source_.block->join_on_recorded(*stream_);", ""),
    "an op's wait for its body": (ORDERING, "if (!others.empty()) wait_for(others, *stream);", ""),
    "an op's wait on the host": ("bindings/buffer/body.cpp", "source_.lend_to_host();", ""),
    "a C tensor's wait": ("bindings/protocols/c_api.cpp", "begin_work(view, worker.get(), writes);", ""),
    "a C release's wait": ("bindings/protocols/c_api.cpp", "block.join_on_recorded(*taken->worker);", ""),
}  # fmt: skip

# Quickest to fail first. The tests of load and exit guard no wait of their own.
SUITES = ["freshness", "release", "capture", "waits_and_captures", "history", "contexts"]
SUITES += ["resource_contract", "memory", "cupy_model", "sharing", "copies", "staging"]
SUITES += ["readiness", "policy", "op_ordering", "c_api", "machines", "state_machine"]


def mutated(source, code, replacement):
    pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", code)))
    result, count = re.subn(pattern, lambda _: replacement, source)
    if count != 1:
        sys.exit(f"`{code}` stands {count} times; update {__file__}")
    return result


def first_failure(copy):
    """Builds the copy and tests it."""
    subprocess.run(
        ["cmake", "--build", copy / "cmake", "-t", "_native"], check=True, stdout=subprocess.DEVNULL
    )
    shutil.copy(next((copy / "cmake/cpp").glob("_native*.so")), copy / "src/interop")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--tb=no", "--timeout=30", "-m", "not control"]
        + [f"tests/driver/test_{suite}.py" for suite in SUITES],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy / "src")},
        capture_output=True,
        text=True,
    )
    failed = re.search(r"^(?:FAILED|ERROR) tests/driver/(.*?)(?: - .*)?$", result.stdout, re.M)
    return failed[1] if failed else result.returncode and f"a crash ({result.returncode})"


def main(words):
    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "__pycache__"))
        for file, code, replacement in MUTANTS.values():
            mutated((copy / "cpp" / file).read_text(), code, replacement)
        configure = ["cmake", "-S", copy, "-B", copy / "cmake", "-GNinja", "-DCMAKE_CXX_FLAGS=-w"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=None"]
        subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
        if failure := first_failure(copy):
            sys.exit(f"the unchanged code fails: {failure}")
        for name, (file, code, replacement) in MUTANTS.items():
            if words and not any(word in name for word in words):
                continue
            path = copy / "cpp" / file
            original = path.read_text()
            path.write_text(mutated(original, code, replacement))
            failure = first_failure(copy)
            path.write_text(original)
            survivors += not failure
            print(f"{name}: {failure or 'SURVIVED'}", flush=True)
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
