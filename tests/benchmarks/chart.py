"""Draws the ratios of a saved run, and prints them as the table of docs/performance.md.

python tests/benchmarks/chart.py docs/performance.json docs/performance.svg docs/copies.svg
"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"interop": "#4477aa", "CuPy": "#66ccaa", "torch": "#ee7733"}


def met(result):
    return result["target"] is None or result["ratio"] <= result["target"]


def table(results):
    yield "| Work | Measured | Against | Ratio | Target |"
    yield "|---|--:|--:|--:|--:|"
    for result in results:
        if result["work"].startswith(
            ("Growth", "Driver", "Shortcut", "Copy:", "The worst")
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
    save(figure, path)


def save(figure, path):
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "interop"}):
        figure.savefig(path, metadata={"Date": None})


def share(result, name):
    return 1 / result["times"][name]["median"]


def copy_table(copies):
    yield f"| Source | {' | '.join(COLOURS)} | Target |"
    yield "|---|--:|--:|--:|--:|"
    for result in copies:
        cells, target = [f"{share(result, name):.2f}" for name in COLOURS], result["target"]
        cells.append(f"{1 / target:.2f}{'' if met(result) else ', **missed**'}" if target else "")
        yield f"| {result['work'].removeprefix('Copy: ')} | {' | '.join(cells)} |"


def draw_copies(copies, path):
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    ax, rows = figure.add_subplot(), range(len(copies))
    for place, (name, colour) in enumerate(COLOURS.items()):
        places = [row + 0.27 * (place - 1) for row in rows]
        ax.barh(places, [share(result, name) for result in copies], 0.27, color=colour, label=name)
    ax.set_yticks(rows, [result["work"].removeprefix("Copy: ") for result in copies])
    ax.invert_yaxis()
    ax.axvline(1, color="grey", linewidth=0.8)
    ax.set_xlabel("Speed ÷ a plain copy's (higher is better)")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    save(figure, path)


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())["results"]
    copies = [result for result in saved if result["work"].startswith("Copy: ")]
    draw([result for result in saved if result not in copies], sys.argv[2])
    draw_copies(copies, sys.argv[3])
    print(*table(saved), "", *copy_table(copies), sep="\n")
