"""The notebooks as they are saved, and as they run with no GPU."""

import json

import pytest
from support import notebooks

each = pytest.mark.parametrize("name", notebooks.NAMES)


@each
def test_it_is_saved_with_the_plots_of_a_gpu_run(name):
    saved = json.loads((notebooks.FOLDER / f"{name}.ipynb").read_text())
    assert "NVIDIA" in notebooks.printed(saved) and notebooks.SKIPPED not in notebooks.printed(
        saved
    )
    has_plot = any("image/png" in output.get("data", {}) for output in notebooks.outputs(saved))
    assert "Early reuse" in notebooks.printed(saved) if "check" in name else has_plot
    assert all(output.get("name") != "stderr" for output in notebooks.outputs(saved))


@pytest.mark.children
@each
def test_it_runs_on_host_memory_and_says_what_it_skips(name):
    if "torch" in name:
        pytest.importorskip("torch")
    assert notebooks.SKIPPED in notebooks.printed(notebooks.execute(name, gpu=False))
