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

# What is taken out: (file under interop/, its code, the replacement).
MUTANTS = {
    "an export's wait": ("_core/block/allocation.cpp", "consumer.wait(source);", ";"),
    "an export's fence": ("_core/block/allocation.cpp", "consumer.wait(fence);", ";"),
    "the host's wait": ("_core/block/allocation.cpp", "source.sync();", ";"),
    "the host's fence": ("_core/block/allocation.cpp", "fence.wait_on_host();", ";"),
    "the recorded stream's wait for a write": ("_core/block/allocation.cpp", "recorded->wait(writer);", ""),
    "a write's wait for readers": ("_core/block/view.cpp", "write ? Access::read : Access::write", "Access::write"),
    "release()'s wait": ("_core/block/allocation.cpp", "order(*stream(), Access::keep);", ""),
    "the old stream as a user": ("_core/block/allocation.cpp", "note_user(*other, Access::write);", ""),
    "wrap's wait for the producer": ("_bindings/buffer/wrap.cpp", "recorded->wait(*source);", ";"),
    "wrap's unknown producer": ("_bindings/buffer/wrap.cpp", "view.block->add_user(*context.anyone, Access::write);", ";"),
    "CAI's join": ("_bindings/protocols/cai.cpp", "view.block->order(*join, Access::write, true);", ""),
    "CAI's readers": ("_bindings/protocols/cai.cpp", "block.add_user(*block.context->cai_readers, view.lent_access());", ""),
    "a release's events": ("_core/release/release.cpp", "marks.push_back(found.mark);", "(void)0;"),
    "a release's look at the stream": ("_core/release/survey.h", "!stream.is_idle()", "false"),
    "the check for users before caching": ("_core/release/release.cpp", "!block->users_.empty() ||", ""),
    "ordering='context' before caching": ("_core/release/release.cpp", "|| ordering == Ordering::context)", ")"),
    "a release's fence": ("_core/release/release.cpp", "marks.push_back(fence);", "(void)0;"),
    "an owner's wait for its stream": ("_core/release/release.cpp", "block->note_user(recorded, Access::keep);", "(void)0;"),
    "ordering='context'": ("_core/release/release.cpp", "if (ordering == Ordering::context)", "if (false)"),
    "the budget's stream wait": ("_core/release/release.cpp", "stream.wait(mark->event)", "void()"),
    "drain's wait": ("_core/release/release.cpp", "mark->event.wait_on_host()", "void()"),
    "a host copy's wait": ("_bindings/buffer/operations.cpp", "stream->sync();", "(void)0;"),
    "a settled block's wait": ("_core/resources/resource.cpp", "quiet.sync();", "(void)0;"),
    "the capture check before a record": ("_core/release/survey.h", "bool(stream.capture())", "false"),
    "the capture check before a free": ("_core/release/release.cpp", "if (stream->capture())", "if (false)"),
    "the capture check before foreign code": ("_core/release/release.cpp", "capture_in_sight(*block->context)", "false"),
    "the capture check before a budget wait": ("_core/release/release.cpp", "!stream.capture()", "true"),
    "the capture check before a fence": ("_core/cuda/fence.h", "!capture_in_sight(context) &&", "(void)context,"),
    "the deferral check before a fence": ("_core/cuda/fence.h", "&& !deferrals", ""),
    "the capture check before an export's wait": ("_core/block/allocation.cpp", "source.capture() == capture", "true"),
    "the capture check before a write's wait": ("_core/block/allocation.cpp", "!(capture == recorded->capture())", "false"),
    "the capture check before an allocation": ("_core/resources/resource.cpp", "!stream->capture()", "true"),
    "the capture check before a flush": ("_core/resources/pool.cpp", "if (stream->capture())", "if (false)"),
    "the capture check before a stream id": ("_core/cuda/stream.cpp", "if (!is_capturing(handle)) { Relaxed", "{ Relaxed"),
    "the graph's share": ("_core/block/allocation.cpp", "capture.state != Capture::active ||", "true ||"),
    "relaxed capture mode": ("_core/cuda/driver.h", "CU_STREAM_CAPTURE_MODE_RELAXED", "CU_STREAM_CAPTURE_MODE_GLOBAL"),
    "a burst's look at a busy stream": ("_core/release/survey.h", "&& !known.mark", ""),
    "share()'s wait for other writers": ("_core/block/handover.cpp", "block.order(*stream, Access::write);", ""),
    "open()'s wait": ("_core/block/handover.cpp", "if (is_given(theirs.get(), signal))", "if (true)"),
    "the context switch": ("_core/cuda/context.cpp", "pushed_ = current != handle;", "pushed_ = false;"),
}  # fmt: skip

# Quickest to fail first. The tests of load and exit guard no wait of their own.
SUITES = ["freshness", "release", "capture", "contexts", "resource_contract", "bursts"]
SUITES += ["sharing", "state_machine"]


def mutated(source, code, replacement):
    pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", code)))
    result, count = re.subn(pattern, lambda _: replacement, source)
    if count != 1:
        sys.exit(f"`{code}` stands {count} times; update {__file__}")
    return result


def first_failure(copy):
    """Builds the copy and tests it."""
    subprocess.run(["cmake", "--build", copy / "cmake"], check=True, stdout=subprocess.DEVNULL)
    shutil.copy(next((copy / "cmake").glob("_native*.so")), copy / "interop")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "--tb=no", "--timeout=30", "-m", "not control"]
        + [f"tests/driver/test_{suite}.py" for suite in SUITES],
        cwd=copy,
        env=os.environ | {"PYTHONPATH": str(copy)},
        capture_output=True,
        text=True,
    )
    failed = re.search(r"^(?:FAILED|ERROR) tests/driver/(.*?)(?: - .*)?$", result.stdout, re.M)
    return failed[1] if failed else result.returncode and f"a crash ({result.returncode})"


def main(words):
    import nanobind

    survivors = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "copy")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "*.so", "__pycache__"))
        for file, code, replacement in MUTANTS.values():
            mutated((copy / "interop" / file).read_text(), code, replacement)
        configure = ["cmake", "-S", copy, "-B", copy / "cmake", "-GNinja", "-DCMAKE_CXX_FLAGS=-w"]
        configure += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=None"]
        configure += [f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
        subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
        if failure := first_failure(copy):
            sys.exit(f"the unchanged code fails: {failure}")
        for name, (file, code, replacement) in MUTANTS.items():
            if words and not any(word in name for word in words):
                continue
            path = copy / "interop" / file
            original = path.read_text()
            path.write_text(mutated(original, code, replacement))
            failure = first_failure(copy)
            path.write_text(original)
            survivors += not failure
            print(f"{name}: {failure or 'SURVIVED'}", flush=True)
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
