"""Builds the stand-in for CUPTI, and lets a checked program tell it of driver calls."""

import ctypes
import os
import subprocess

from support import cuda, sim


def build(folder):
    # CUPTI's header asks for this one, which needs a toolkit, and then does without it.
    (folder / "builtin_types.h").write_text("")
    command = [os.environ.get("CXX", "c++"), sim.SOURCES / "cupti" / "cupti.cpp", "-std=c++17"]
    command += ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-I", folder]
    command += ["-isystem", sim.include_path("nvidia/cu13/include", "cupti_callbacks.h")]
    subprocess.run([*command, "-o", folder / "libcupti.so"], check=True)
    return str(folder / "libcupti.so")


def library():
    return ctypes.CDLL(os.environ["INTEROP_CUPTI"])


def call(name, *words, result=0):
    """The arguments of a function to call, so that the line which calls it is the caller's."""
    context = ctypes.c_void_p(cuda.current_context())
    return name.encode(), (ctypes.c_uint64 * len(words))(*words), result, context
