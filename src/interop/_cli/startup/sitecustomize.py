"""`interop run` and `check` put this folder on PYTHONPATH, so each Python process starts here."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    try:
        from interop._cli import runner

        if "INTEROP_CHECK" in os.environ:
            from interop._check import process

            process.start_if_asked()
    except ImportError as error:
        os.environ.pop("NUMBA_CUDA_MEMORY_MANAGER", None)
        print(f"interop: {sys.executable} runs without interop: {error}", file=sys.stderr)
    else:
        runner.start_in_this_process()


def _run_the_one_we_hide() -> None:
    here = os.path.dirname(__file__)
    rest = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start()
_run_the_one_we_hide()
