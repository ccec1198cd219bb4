"""The picture of a score, or of the share that diverged, over two hyperparameters."""

from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import RED, axes, literal
from gradx.sweeps.reports.axis import Axis, names_to_draw
from gradx.sweeps.reports.measure import Measure, best_in_cells, went_furthest
from gradx.sweeps.reports.tables import scalar_metrics, score_name
from gradx.sweeps.results import Results


def plot_heatmap(
    result: Results, x: str | None = None, y: str | None = None, ax: Any = None, *, score: str | None = None
) -> Any:
    """A score of the best point in each cell of two hyperparameters. Values drawn from a range are put in bins.

    A cross marks a cell whose trials all diverged. Where some did, the area of a red dot is their share.

    Args:
        result: The outcome of a sweep.
        x: The name across. By default, the first that varies.
        y: The name upward. By default, the next.
        ax: The axes to draw on. By default, those of a new figure.
        score: A name in `metrics`, or "diverged" for the share of each cell's trials that diverged. By default, the
            score that the points are ranked by.
    """
    x, y = _two_names(result, x, y)
    shows_share = score == "diverged" and score not in scalar_metrics(result)
    measure = Measure.of(result, None if shows_share else score, also=("diverged",))
    across, up = Axis(result, x), Axis(result, y)
    is_a_cloud = across.is_scattered and up.is_scattered
    columns, rows = (axis.bins() if is_a_cloud else axis.cells() for axis in (across, up))
    shape = rows.size, columns.size
    cells = np.where(across.has & up.has, rows.of_point * columns.size + columns.of_point, -1)
    best = best_in_cells(result, cells, rows.size * columns.size).reshape(shape)
    shares = _shares_diverged(result, cells, best.size).reshape(shape)

    ax = axes(ax)
    size = float(np.clip(_cell_points(ax, shape) * 0.6, 0.5, 7))
    if shows_share:
        colours = require("matplotlib", "plot").colormaps["Reds"].with_extremes(bad="0.8")
        image = ax.imshow(shares, origin="lower", aspect="auto", cmap=colours, vmin=0, vmax=1)
        ax.figure.colorbar(image, ax=ax, label="share of trials that diverged")
    else:
        values = np.where(best >= 0, measure.means[best], np.nan)
        is_ranked = measure.name == score_name(result)
        _draw_scores(
            ax, values, measure, f"best {measure.name}" if is_ranked else f"{measure.name} at the best point"
        )
        was_cut = np.isfinite(values) & ~went_furthest(result)[best]
        _mark(
            ax,
            was_cut,
            "stopped early",
            offset=-0.3,
            marker="o",
            ms=size * 0.6,
            color="white",
            mec="0.3",
            mew=size / 12,
        )
        _mark_diverged(ax, shares, size)
    is_invalid = np.isnan(shares) & np.isin(best, list(result.invalid))
    _mark(ax, is_invalid, "invalid", marker="_", ms=size, color="0.3")
    if result.has_winner and cells[point := result.best.index] >= 0:
        place = columns.of_point[point], rows.of_point[point]
        ax.plot(*place, "*", ms=8 + size, color="tab:orange", mec="black", mew=0.6, label="best")

    ax.set_xticks(*columns.ticks(), rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(*rows.ticks())
    ax.set(xlabel=literal(x), ylabel=literal(y))
    ax.grid(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax


def _two_names(result: Results, x: str | None, y: str | None) -> tuple[str, str]:
    given = names_to_draw(result, [name for name in (x, y) if name is not None]) if x or y else []
    spare = [name for name in names_to_draw(result, None) if name not in given]
    if len(set(given)) + len(spare) < 2 or (x is not None and x == y):
        raise ValueError("A heat map needs two hyperparameters that vary. For one, use plot_scores.")
    return x or spare.pop(0), y or spare.pop(0)


def _shares_diverged(result: Results, cells: np.ndarray, count: int) -> np.ndarray:
    """Of each cell's trials that ran, the share that diverged, or NaN if none ran."""
    has_run, inside = np.isfinite(result.scores) | result.diverged, cells >= 0
    diverged = np.bincount(cells[inside], result.diverged.sum(axis=1)[inside], count)
    trials = np.bincount(cells[inside], has_run.sum(axis=1)[inside], count)
    return diverged / np.where(trials > 0, trials, np.nan)


def _cell_points(ax: Any, shape: tuple[int, int]) -> float:
    """The shorter side of a cell, in the unit of a marker's size."""
    box = ax.get_window_extent()
    return min(box.height / shape[0], box.width / shape[1]) * 72 / ax.figure.dpi


def _draw_scores(ax: Any, values: np.ndarray, measure: Measure, title: str) -> None:
    norm = measure.norm(values)
    image = ax.imshow(values, origin="lower", aspect="auto", cmap=measure.colours, norm=norm)
    is_under, is_over = bool((values < norm.vmin).any()), bool((values > norm.vmax).any())
    extend = "max" if is_over else "neither"
    if is_under:
        extend = "both" if is_over else "min"
    ax.figure.colorbar(image, ax=ax, label=literal(title), extend=extend)


def _mark(ax: Any, chosen: np.ndarray, label: str, offset: float = 0, **style: Any) -> None:
    if chosen.any():
        rows, columns = np.nonzero(chosen)
        ax.plot(columns + offset, rows + offset, ls="", label=label, **style)


def _mark_diverged(ax: Any, shares: np.ndarray, size: float) -> None:
    _mark(ax, shares == 1, "diverged", marker="x", ms=size, mew=size / 6, color=RED)
    rows, columns = np.nonzero((shares > 0) & (shares < 1))
    if len(rows):
        areas = shares[rows, columns] * (1.6 * size) ** 2
        style = {"color": RED, "edgecolors": "white", "linewidths": size / 14, "zorder": 3}
        ax.scatter(columns, rows, areas, label="some diverged (area: share)", **style)
