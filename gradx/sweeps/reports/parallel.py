"""The picture of every point as a line across all of its values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import GREY, RED, axes, literal
from gradx.sweeps.reports.axis import Axis, names_to_draw
from gradx.sweeps.reports.measure import Measure, has_failed, thinned, went_furthest
from gradx.sweeps.reports.tables import score_name
from gradx.sweeps.results import Results

# Below the foot of an axis. A line that went straight past would seem to have a value there.
_ABSENT = -0.12


def plot_parallel_coordinates(result: Results, names: Sequence[str] | None = None, ax: Any = None) -> Any:
    """Each point as a line across its values, ending at its score and coloured by it.

    Args:
        result: The outcome of a sweep.
        names: The hyperparameters to draw. By default, all that vary.
        ax: The axes to draw on. By default, those of a new figure.
    """
    names, ax = names_to_draw(result, names), axes(ax)
    scores, measure = result.mean_scores, Measure.of(result)
    norm = measure.norm(scores)
    rulers = [Axis(result, name).ruler() for name in names]
    rulers = [
        (np.nan_to_num(places, nan=_ABSENT), ticks + [(_ABSENT, "absent")] * bool(np.isnan(places).any()))
        for places, ticks in rulers
    ]
    marks = np.linspace(0, 1, 5)
    heights = np.asarray(norm(np.clip(scores, norm.vmin, norm.vmax)))
    ticks = [(mark, f"{norm.inverse(mark):.3g}") for mark in marks]
    diverged = has_failed(result)
    worst = 0.5 + result.goal.cost(0.58)
    rulers.append((np.where(diverged, worst, heights), ticks + [(worst, "diverged")] * bool(diverged.any())))
    table = np.stack([places for places, _ in rulers], axis=1)
    colours, full = require("matplotlib", "plot").colormaps[measure.colours], went_furthest(result)

    for point in thinned(result.ranking)[::-1].tolist():
        if full[point]:
            ax.plot(table[point], color=colours(heights[point]), lw=1, alpha=0.75)
        elif diverged[point] or np.isfinite(scores[point]):
            ax.plot(table[point], color=RED if diverged[point] else GREY, lw=0.6, alpha=0.4)
    if result.has_winner:
        ax.plot(table[result.best.index], color="black", lw=2.2, label="best")
    if (np.isfinite(scores) & ~full).any():
        ax.plot([], color=GREY, label="stopped early")
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.8}
    for place, (_, ticks) in enumerate(rulers):
        ax.plot([place, place], [0, 1], color="0.2", lw=0.8)
        side = 1 if place == len(names) else -1
        for height, text in ticks:
            align = {"ha": "left" if side > 0 else "right", "va": "center", "textcoords": "offset points"}
            ax.annotate(text, (place, height), (4 * side, 0), fontsize="small", bbox=backing, **align)
    ax.set_xticks(range(len(rulers)), [*map(literal, names), literal(score_name(result))])
    ax.set(yticks=[], xlim=(-0.12 * len(rulers), 1.1 * len(rulers) - 1))
    ax.grid(False)
    ax.spines[:].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax
