"""Executes the notebooks. As a script, on a GPU, it saves them with their new outputs."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[2] / "notebooks"
NAMES = sorted(path.stem for path in FOLDER.glob("*.ipynb"))
SKIPPED = "No GPU:"


def execute(name, *, gpu=True):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel"), pytest.importorskip("sklearn")
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    # A fixed name for cells keeps the kernel's temporary folder out of report().
    env = os.environ | {"IPYKERNEL_CELL_NAME": "cell", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    env |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    with tempfile.TemporaryDirectory() as elsewhere:
        client = nbclient.NotebookClient(notebook, timeout=240, record_timing=False)
        return client.execute(cwd=elsewhere, env=env)


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def printed(notebook):
    return "".join("".join(output.get("text", "")) for output in outputs(notebook))


if __name__ == "__main__":
    import nbformat

    for name in sys.argv[1:] or NAMES:
        executed = execute(name)
        if SKIPPED in printed(executed):
            sys.exit("the saved outputs must come from a GPU, and there is none here")
        nbformat.write(executed, FOLDER / f"{name}.ipynb")
