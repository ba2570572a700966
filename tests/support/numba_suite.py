"""Runs the tests that ship in numba-cuda's wheel, and writes each one's outcome to argv[1]."""

import json
import sys
import unittest
from pathlib import Path

DRIVER = (
    "array_attr context_stack cuda_array_slicing cuda_auto_context cuda_devicerecord cuda_driver "
    "cuda_memory cuda_ndarray deallocations emm_plugins events host_alloc managed_alloc pinned "
    "select_device streams"
)
ARRAYS = "array array_args array_methods cuda_array_interface ipc"
# These take gigabytes of managed memory. test_reset_device, which resets the primary context, is
# not in the lists either; tests/driver resets a simulated one.
LEFT_OUT = "test_managed_alloc_driver_"


def cases(suite):
    for test in suite:
        yield from cases(test) if isinstance(test, unittest.TestSuite) else [test]


def main():
    modules = [f"numba.cuda.tests.cudadrv.test_{name}" for name in DRIVER.split()]
    modules += [f"numba.cuda.tests.cudapy.test_{name}" for name in ARRAYS.split()]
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
