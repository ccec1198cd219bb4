"""Writing tables into BENCHMARKS.md, and drawing its chart from the tables that it holds."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PAGE, CHART = ROOT / "BENCHMARKS.md", ROOT / "docs" / "images" / "speed.png"
CHARTED = ("resnet-50, jit", "gpt-2, jit", "small-300, jit", "small-300, packed")


def publish(name, text):
    """Replaces what stands between the benchmark's two markers."""
    before, opening, rest = PAGE.read_text(encoding="utf-8").partition(f"<!-- {name} -->")
    _, closing, after = rest.partition("<!-- end -->")
    if not closing:
        raise ValueError(f"{PAGE.name} has no place for {name}. Add <!-- {name} --> and <!-- end --> to it.")
    PAGE.write_text(f"{before}{opening}\n\n{text.strip()}\n\n{closing}{after}", encoding="utf-8")


def draw_chart():
    page = PAGE.read_text(encoding="utf-8")
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for index, title in enumerate(CHARTED):
        table = page.partition(f"### {title}\n\n")[2].partition("\n\n")[0]
        rows = re.findall(r"^\| ([^|]+) \|.*\*\*([\d.]+)\*\* \(([\d.]+)-([\d.]+)\)", table, re.MULTILINE)
        cases, (middle, low, high) = [row[0] for row in rows], np.array([row[1:] for row in rows], float).T
        places = np.arange(len(rows)) + 0.2 * index - 0.3
        axes.barh(
            places, middle - 1, 0.19, left=1, xerr=(middle - low, high - middle), ecolor="0.3", label=title
        )
    axes.set_yticks(range(len(cases)), cases)
    axes.set(
        xscale="log",
        xlabel="times as fast as Optax (median and quartiles)",
        title="One optimizer step, on a CPU",
    )
    axes.set_xticks([1, 1.5, 2, 3, 5, 10], ["1", "1.5", "2", "3", "5", "10"])
    axes.minorticks_off()
    axes.axvline(1, color="black", lw=0.8)
    axes.invert_yaxis()
    axes.legend(frameon=False)
    figure.savefig(CHART, dpi=90)
