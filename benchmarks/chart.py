"""Draws the speed of uploads and downloads in a saved run, for docs/performance.md.

python benchmarks/chart.py docs/performance.json docs/link.svg
"""

import itertools
import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"interop": "#4477aa", "CuPy": "#66ccaa", "torch": "#ee7733", "JAX": "#aa3377"}


def draw(transfers, path):
    figure = Figure(figsize=(9, 6), layout="constrained")
    counts = sorted({result["cores"] for result in transfers}, reverse=True)
    panels = figure.subplots(len(counts), 2, sharex=True, sharey=True, squeeze=False)
    for ax, place in zip(panels.flat, itertools.product(counts, ("up", "down")), strict=True):
        shown = [result for result in transfers if (result["cores"], result["way"]) == place]
        for name in shown[0]["times"]:
            speeds = [result["bytes"] / result["times"][name]["median"] / 1e3 for result in shown]
            sizes = [result["bytes"] / (1 << 20) for result in shown]
            ax.semilogx(sizes, speeds, ".-", color=COLOURS[name], label=name)
        ax.set(title=f"{place[1].capitalize()}, on {place[0]} cores", xlabel="MiB", ylabel="GB/s")
    panels[0, 0].legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "interop"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())["results"]
    draw([result for result in saved if result["work"].startswith("Link: ")], sys.argv[2])
