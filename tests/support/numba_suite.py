"""Runs group argv[2] of the tests in numba-cuda's wheel, and writes their outcomes to argv[1]."""

import json
import sys
import unittest
from pathlib import Path

GROUPS = {
    "driver": "context_stack cuda_auto_context cuda_driver events select_device streams",
    "memory": "cuda_memory deallocations emm_plugins host_alloc managed_alloc pinned",
    "device arrays": "array_attr cuda_array_slicing cuda_devicerecord cuda_ndarray",
    "arrays in kernels": "array array_args array_methods",
    "interfaces": "cuda_array_interface ipc",
}
# These take gigabytes of managed memory. test_reset_device, which resets the primary context, is
# not in the lists either; tests/driver resets a simulated one.
LEFT_OUT = "test_managed_alloc_driver_"


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def main():
    folder = "cudapy" if sys.argv[2] in ("arrays in kernels", "interfaces") else "cudadrv"
    modules = [f"numba.cuda.tests.{folder}.test_{name}" for name in GROUPS[sys.argv[2]].split()]
    found = unittest.defaultTestLoader.loadTestsFromNames(modules)
    tests = [test for test in cases(found) if LEFT_OUT not in test.id()]
    outcomes = {test.id(): "passed" for test in tests}
    result = unittest.TestResult()
    unittest.TestSuite(tests).run(result)
    for test, reason in result.skipped:
        outcomes[getattr(test, "test_case", test).id()] = f"skipped: {reason}"
    for test, trace in result.errors + result.failures:
        outcomes[getattr(test, "test_case", test).id()] = f"failed: {trace}"
    Path(sys.argv[1]).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main()
