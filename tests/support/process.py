"""Runs programs in a fresh interpreter."""

import gc
import os
import subprocess
import sys
import tempfile
import textwrap

from support import sim

started = 0


def environment(*, gpu=True, sim_flags=(), **extra):
    """With gpu=False the child sees no GPU, real or simulated."""
    env = os.environ | extra
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [env.get("PYTHONPATH"), str(sim.ROOT / "tests")])
    )
    if not gpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    elif sim.library and "LD_LIBRARY_PATH" not in extra:
        env["LD_LIBRARY_PATH"] = f"{sim.build(*sim_flags)}:{env.get('LD_LIBRARY_PATH', '')}"
        env["SIM_CUDA_STDERR"] = "1"
    return env


def python(*arguments, timeout=240, cwd=None, **options):
    global started
    started += 1
    # A GPU has room for only about 20 contexts with the 32 hardware queues that latches want.
    queues = "32" if any("Latch" in str(argument) for argument in arguments) else "2"
    options.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", queues)
    with tempfile.TemporaryDirectory() as elsewhere:
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=environment(**options),
            cwd=cwd or elsewhere,
            capture_output=True,
            text=True,
            timeout=timeout,
        )


def run(*parts, quiet=True, **options):
    """Runs the parts as one program, and gives its output.

    It must succeed and, if `quiet`, write nothing to stderr.
    """
    result = python("-c", "\n".join(map(textwrap.dedent, parts)), **options)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (quiet and result.stderr), result.stderr
    return result.stdout


def run_in_forks(main, times, at_once):
    """For a program that has not started CUDA: runs main() in that many children, to their exit.

    A fork skips the imports, which take most of a short program's time.
    """
    gc.freeze()
    failures = 0
    for turn in range(times + at_once):
        if turn >= at_once:
            failures += os.wait()[1] != 0
        if turn < times and not os.fork():
            return main()
    print(f"{times - failures} clean exits")
