"""Builds the core and stress.cpp with each sanitizer, against the simulated driver."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import sim


@pytest.mark.sanitize
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_core_is_clean(sanitizers, tmp_path):
    compiler = [
        os.environ.get("CXX", "c++"),
        f"-fsanitize={sanitizers}",
        "-fno-sanitize-recover=all",
    ]
    flags = ["-std=c++17", "-O1", "-g1", "-Wall", "-Wextra", "-Werror", "-I", sim.ROOT / "cpp"]
    flags += ["-isystem", sim.include_path("nvidia/cu13/include", "cuda.h")]
    flags += ["-isystem", sim.include_path("tvm_ffi/include", "dlpack/dlpack.h")]

    def compile_one(source):
        subprocess.run([*compiler, *flags, "-c", source], cwd=tmp_path, check=True)

    sources = [Path(__file__).with_name("stress.cpp"), *sim.ROOT.glob("cpp/core/*/*.cpp")]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compile_one, sources))
    # The driver is left uninstrumented, like a real one. It keeps dead handles, on purpose.
    driver, program = sim.build(), tmp_path / "stress"
    link = [*tmp_path.glob("*.o"), driver / "libcuda.so.1", "-pthread", "-ldl", "-o", program]
    subprocess.run([*compiler, *link], check=True)
    (tmp_path / "leaks").write_text("leak:libcuda.so\n")
    env = os.environ | {
        "LD_LIBRARY_PATH": str(driver),
        "LSAN_OPTIONS": f"suppressions={tmp_path / 'leaks'}:print_suppressions=0",
    }
    # ThreadSanitizer cannot lay out its memory under some kernels' address randomisation.
    result = subprocess.run(["setarch", "-R", program], env=env, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("ok\n", 0), result.stderr[:6000]
