"""Draws the ratios of a saved run, and prints them as the table of docs/performance.md.

python tests/benchmarks/chart.py docs/performance.json docs/performance.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def met(result):
    return result["target"] is None or result["ratio"] <= result["target"]


def table(results):
    yield "| Work | Measured | Against | Ratio | Target |"
    yield "|---|--:|--:|--:|--:|"
    for result in results:
        if result["work"].startswith(
            ("Growth", "Driver", "Shortcut")
        ):  # the page gives these apart
            continue
        cells = [result["work"]]
        for name in (result["ours"], result["peer"]):
            median, label = (
                result["times"][name]["median"],
                "" if name == "interop" else f"{name}: ",
            )
            cells.append(f"{label}{median:,.{0 if median >= 100 else 1}f} {result['unit']}")
        cells += [f"{result['ratio']:.2f}", str(result["target"] or "")]
        yield f"| {' | '.join(cells)}{'' if met(result) else ', **missed**'} |"


def draw(results, path):
    results = [
        result for result in reversed(results) if result["ours"] == "interop" and result["target"]
    ]
    figure = Figure(figsize=(9, 0.33 * len(results) + 1), layout="constrained")
    ax, rows = figure.add_subplot(), range(len(results))
    labels = [f"{result['work'].replace('`', '')} / {result['peer']}" for result in results]
    colours = ["#4477aa" if met(result) else "#ee7733" for result in results]
    ax.barh(rows, [result["ratio"] for result in results], color=colours, tick_label=labels)
    ax.scatter(
        [result["target"] for result in results], rows, s=220, c="black", marker="|", label="target"
    )
    ax.axvline(1, color="grey", linewidth=0.8)
    ax.set_xlabel("interop ÷ peer (lower is better; orange misses its target)")
    ax.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "interop"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())["results"]
    draw(saved, sys.argv[2])
    print(*table(saved), sep="\n")
