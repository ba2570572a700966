"""Compiles the copy kernels with NVRTC. As a script, it writes cpp/core/copy/kernels.ptx.

The test extra pins an old NVRTC, since a driver cannot load the PTX of a newer one.
"""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "cpp/core/copy"
STORED = FOLDER / "kernels.ptx"
HEADERS = [FOLDER / "arguments.h", *sorted(FOLDER.glob("*.cuh"))]
OLDEST_GPU = 50  # Maxwell, the oldest that CUDA 12 serves


def _nvrtc():
    for entry in sys.path:
        if (folder := Path(entry, "nvidia/cuda_nvrtc/lib")).is_dir():
            ctypes.CDLL(str(next(folder.glob("libnvrtc-builtins.so.12.*"))))
            return ctypes.CDLL(str(folder / "libnvrtc.so.12"))
    raise RuntimeError("NVRTC 12 was not found. Install the test extra: pip install '.[test]'")


def _strings(*values):
    return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))


def compile_kernels(architecture=f"compute_{OLDEST_GPU}", *options, source=None):
    """The PTX, and the compiler's log. A real architecture, such as sm_90, is assembled too."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()
    source = source.encode() if source else (FOLDER / "kernels.cu").read_bytes()
    texts, names = (
        _strings(*map(get, HEADERS)) for get in (Path.read_text, lambda path: path.name)
    )
    assert not nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source, b"kernels.cu", len(HEADERS), texts, names
    )
    flags = _strings(f"-arch={architecture}", "-std=c++17", *options)
    with ThreadPoolExecutor(1) as elsewhere:  # it leaves its thread in the C locale
        failed = elsewhere.submit(nvrtc.nvrtcCompileProgram, program, len(flags), flags).result()

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    assert not failed, fetch("ProgramLog")
    ptx, log = fetch("PTX"), fetch("ProgramLog")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    # Its own comment names the compiler's build, which differs between processors.
    return "// Made from kernels.cu by tests/support/ptx.py.\n" + ptx[ptx.index(".version") :], log


if __name__ == "__main__":
    STORED.write_text(compile_kernels()[0])
