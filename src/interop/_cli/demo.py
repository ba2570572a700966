"""`interop demo`: runs the scenarios that this machine allows, and says which it left out."""

import importlib
from collections.abc import Callable, Iterator

import interop
from interop import _native
from interop._cli import info, scenarios
from interop._registry import lookup
from interop._registry.libraries import LIBRARIES

Scenario = Callable[[], Iterator[tuple[str, bool]]]

# Numba's is first, because its manager must be installed before its first use of the GPU.
_GPU_SCENARIOS: list[tuple[str, tuple[str, ...], Scenario]] = [
    ("Allocate through Numba's memory manager", ("numba",), scenarios.numba_manager),
    ("Wrap a CuPy array", ("cupy",), scenarios.wrap_cupy),
    ("Feed torch through DLPack", ("torch",), scenarios.feed_torch),
    ("The reuse race, from CuPy to torch", ("cupy", "torch"), scenarios.reuse_race),
]


def _obstacle(library: str) -> str | None:
    if not lookup.is_installed(library):
        return f"{library} is not installed (pip install '.[{LIBRARIES[library].extra}]')"
    for problem in info.known_problems(info.installed_versions(), None):
        if problem.lower().startswith(library):
            return problem
    if library == "torch" and not importlib.import_module("torch").cuda.is_available():
        return "this build of torch cannot use the GPU"
    return None


def _run_scenario(title: str, scenario: Scenario) -> bool:
    print(f"\n{title}")
    passed = True
    for claim, holds in scenario():
        print(f"  {'ok' if holds else 'FAILED':<7}{claim}")
        passed &= bool(holds)
    return passed


def run() -> int:
    results = []
    try:
        _native.require_gpu()
    except interop.CUDAError as error:
        print(f"There is {error}.\nThe CuPy, torch and Numba parts are left out.")
    else:
        for title, libraries, scenario in _GPU_SCENARIOS:
            if obstacles := [found for name in libraries if (found := _obstacle(name))]:
                print(f"\n{title}\n  left out: {'; '.join(obstacles)}")
            else:
                results.append(_run_scenario(title, scenario))
    if not results:
        results.append(
            _run_scenario("Ownership on host memory, with NumPy", scenarios.host_ownership)
        )
    print("\nAll checks passed." if all(results) else "\nSome checks FAILED.")
    return 0 if all(results) else 1
