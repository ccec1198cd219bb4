"""Writing tables into benchmarks/results, and drawing the chart from the tables there."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
RESULTS, CHART = ROOT / "benchmarks" / "results", ROOT / "docs" / "images" / "speed.png"
CHARTED = ("resnet-50, jit", "gpt-2, jit", "small-300, jit", "small-300, packed")


def setting():
    return (
        f"Python {platform.python_version()}, jax {version('jax')}, Optax {version('optax')}; "
        f"{os.cpu_count()} {platform.machine()} cores; device: {jax.devices()[0].device_kind}."
    )


def publish(name, text):
    """Replaces the first line of the benchmark's file with the setting, and what stands between its two markers."""
    path, opening, closing = RESULTS / f"{name}.md", f"<!-- {name} -->", "<!-- end -->"
    page = path.read_text(encoding="utf-8") if path.exists() else f"\n\n# {name}\n\n{opening}{closing}\n"
    before, _, rest = page.partition("\n")[2].partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{path} has no place for its tables. Add {opening} and {closing} to it.")
    path.write_text(f"{setting()}\n{before}{opening}\n\n{text.strip()}\n\n{closing}{after}", encoding="utf-8")


def draw_chart():
    page = (RESULTS / "steps.md").read_text(encoding="utf-8")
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
