"""Benchmarks interop beside its peers on one GPU. docs/performance.md has the method.

python benchmarks/run.py results.json [SUITE...]
"""

import argparse
import importlib
import json
import platform
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))  # for `support`

SUITES = ("pipelines", "busy", "calls", "lone", "copies", "transfers", "memory", "scaling")
SUITES += ("programs", "growth", "jax_pool", "authors", "checking", "converting")
SUITES += ("prefetching", "loaders", "processes")
SUITES += ("link", "training", "bridges", "driver")


def describe(result):
    target, unit = result["target"], result["unit"]
    verdict = (
        "" if target is None else f" ({'met' if result['ratio'] <= target else 'MISSED'}: {target})"
    )
    lines = [f"{result['work']}: {result['ratio']:.2f} of {result['peer']}{verdict}"]
    for name, times in result["times"].items():
        median = f"{times['median']:,.{1 if times['median'] >= 10 else 3}f}"
        lines.append(f"    {name:<36}{median:>10} {unit} ±{times['spread'] / 2:.0%}")
    return "\n".join(lines)


def machine():
    from support import cuda

    from interop._cli.info import installed_versions

    cuda.prepare()
    cpu = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    return {
        "gpu": cuda.call("cuDeviceGetName", 64, 0).split(b"\0")[0].decode(),
        "cuda": cuda.call("cuDriverGetVersion"),
        "cpu": cpu[0].partition(": ")[2] if cpu else platform.machine(),
        "python": platform.python_version(),
        "libraries": installed_versions(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--rounds", type=int, default=14, help="at least 8")
    arguments = parser.parse_args()
    if not set(arguments.suites) <= set(SUITES) or arguments.rounds < 8:
        parser.error(f"the suites are {', '.join(SUITES)}, and they need 8 rounds or more")
    saved = {"machine": machine(), "results": []}
    print(saved["machine"])
    for suite in arguments.suites or SUITES:
        for result in importlib.import_module(suite).measure(arguments.rounds):
            print(describe(result), flush=True)
            saved["results"].append(result)
            arguments.output.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
