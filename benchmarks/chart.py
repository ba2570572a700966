"""Draws the ratios of a saved run, and prints them as the table of docs/performance.md.

python benchmarks/chart.py docs/performance.json docs
"""

import itertools
import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

COLOURS = {"interop": "#4477aa", "CuPy": "#66ccaa", "torch": "#ee7733", "JAX": "#aa3377"}
COLOURS |= {"Inductor": "#ccbb44", "XLA": "#aa3377"}


def met(result):
    return result["target"] is None or result["ratio"] <= result["target"]


def table(results):
    yield "| Work | Measured | Against | Ratio | Target |"
    yield "|---|--:|--:|--:|--:|"
    for result in results:
        if result["work"].startswith(
            ("Growth", "Driver", "Copy:", "The worst")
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
        result
        for result in reversed(results)
        if result["target"] and (result["ours"] == "interop" or result["peer"] == "by hand")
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


def copiers(copies):
    return [name for name in COLOURS if any(name in result["times"] for result in copies)]


def copy_table(copies):
    names = copiers(copies)
    yield f"| Source | {' | '.join(names)} | Target |"
    yield "|---|" + "--:|" * (len(names) + 1)
    for result in copies:
        cells = [f"{share(result, name):.2f}" if name in result["times"] else "" for name in names]
        target = result["target"]
        cells.append(f"{1 / target:.2f}{'' if met(result) else ', **missed**'}" if target else "")
        yield f"| {result['work'].removeprefix('Copy: ')} | {' | '.join(cells)} |"


def draw_copies(copies, path):
    figure, names = Figure(figsize=(9, 0.6 * len(copies)), layout="constrained"), copiers(copies)
    ax, rows, height = figure.add_subplot(), range(len(copies)), 0.8 / len(names)
    for place, name in enumerate(names):
        places = [row + height * (place - (len(names) - 1) / 2) for row in rows]
        shares = [share(result, name) if name in result["times"] else 0 for result in copies]
        ax.barh(places, shares, height, color=COLOURS[name], label=name)
    ax.set_yticks(rows, [result["work"].removeprefix("Copy: ") for result in copies])
    ax.invert_yaxis()
    ax.axvline(1, color="grey", linewidth=0.8)
    ax.set_xlabel("Speed ÷ a plain copy's (higher is better)")
    figure.legend(loc="outside upper center", ncols=len(names), frameon=False)
    save(figure, path)


def draw_link(transfers, path):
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
    save(figure, path)


if __name__ == "__main__":
    saved, folder = json.loads(Path(sys.argv[1]).read_text())["results"], Path(sys.argv[2])
    copies = [result for result in saved if result["work"].startswith("Copy: ")]
    transfers = [result for result in saved if result["work"].startswith("Link: ")]
    others = [result for result in saved if result not in copies + transfers]
    charts = {"performance": (draw, others), "copies": (draw_copies, copies)}
    for name, (drawing, results) in (charts | {"link": (draw_link, transfers)}).items():
        if results:
            drawing(results, folder / f"{name}.svg")
    print(*table(saved), "", *copy_table(copies), sep="\n")
