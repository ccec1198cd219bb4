"""The picture of a score against one hyperparameter, with a line for each value of another."""

from typing import Any, NamedTuple

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import axes, literal, scale_for
from gradx.sweeps.reports.axis import Axis, names_to_draw
from gradx.sweeps.reports.measure import Measure, best_in_cells, has_failed, went_furthest
from gradx.sweeps.results import Results, interval

_COLOURS, _MOST_LINES, _BINS_AS_LINES, _POINTS_A_BIN, _MOST_MARKERS = 10, 10, 3, 4, 16


class _Group(NamedTuple):
    """The points of one line."""

    label: str
    is_member: np.ndarray
    style: dict[str, Any]


def plot_scores(
    result: Results,
    x: str | None = None,
    by: str | None = None,
    ax: Any = None,
    *,
    score: str | None = None,
    level: float | None = None,
) -> Any:
    """A mean score against one hyperparameter, with a line for each value of another and a band over the seeds.

    Where other names vary too, each place on a line shows its best point, and values drawn from a range are put in
    bins. A cross on the frame marks a point that diverged, and a hollow marker one that halving cut.

    Args:
        result: The outcome of a sweep.
        x: The name across. By default, the first number that varies.
        by: The name whose values each get a line, or for numbers at most ten of them. By default there is one line.
        ax: The axes to draw on. By default, those of a new figure.
        score: A name in `metrics`. By default, the score that the points are ranked by.
        level: With one such as 0.95, the band is Student's interval for the mean. By default it runs from the lowest
            seed to the highest.
    """
    axis, measure = _across(result, x, by), Measure.of(result, score)
    bands = np.stack([measure.values.min(axis=1), measure.values.max(axis=1)], axis=1)
    if level is not None:
        bands = interval(measure.values, result._seeds, level)
    bands = np.where(np.isnan(measure.means)[:, None], np.nan, bands)
    groups, title = _groups(result, axis, by)
    is_failed, is_cut = has_failed(result), np.isfinite(measure.means) & ~went_furthest(result)
    cells = _cells(result, axis, by, len(groups))
    ax, lines, drawn = axes(ax), [], []
    for number, (label, is_member, style) in enumerate(groups):
        points = best_in_cells(result, np.where(is_member, cells, -1), cells.max() + 1)
        points = points[points >= 0]
        places, means = axis.places[points], measure.means[points]
        if not axis.is_ordered:  # Choices have no order for a line to follow, so groups stand side by side.
            places, style = places + 0.5 * ((number + 0.5) / len(groups) - 0.5), style | {"ls": ""}
        (line,) = ax.plot(
            places, means, marker="o", ms=4 if len(points) <= _MOST_MARKERS else 2, label=label, **style
        )
        colour = line.get_color()
        if result.scores.shape[1] > 1:
            _draw_band(ax, places, bands[points], colour, axis.is_ordered)
        if (cut := is_cut[points]).any():
            ax.plot(places[cut], means[cut], "o", ms=5, color=colour, mfc="white")
        if (failed := is_failed[points]).any():
            # Each group has a row of its own, since several often diverge at the same value.
            inset = 0.12 * number / max(len(groups), 4)
            heights = np.full(failed.sum(), inset if measure.sign < 0 else 1 - inset)
            frame = {"transform": ax.get_xaxis_transform(), "clip_on": False}
            ax.plot(places[failed], heights, "x", ms=6, color=colour, **frame)
        lines.append(line)
        drawn.extend(points.tolist())

    ax.set_ylabel(literal(measure.name))
    _scale_upward(ax, measure, measure.means[drawn], bands[drawn])
    keys = _keys(result, bool(is_cut[drawn].any()), bool(is_failed[drawn].any()), level)
    handles = lines if by is not None else []
    if handles or keys:
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False, "alignment": "left"}
        ax.legend(handles=handles + keys, title=title, fontsize="small", **beside)
    axis.draw_across(ax, share=0.8)
    return ax


def _across(result: Results, x: str | None, by: str | None) -> Axis:
    if by is not None:
        names_to_draw(result, by)
    choices = [Axis(result, name) for name in names_to_draw(result, x) if name != by]
    if not choices:
        raise ValueError(
            f"plot_scores needs another hyperparameter than {by} as x. For one line, leave out by."
        )
    return next((axis for axis in choices if axis.is_ordered), choices[0])


def _cells(result: Results, axis: Axis, by: str | None, lines: int) -> np.ndarray:
    """Each point's place on its line. Bins let a line follow the best points, and not the noise of other names."""
    has_others = bool(set(names_to_draw(result, None)) - {axis.name, by})
    if axis.levels is None and (has_others or (by is not None and Axis(result, by).levels is None)):
        return axis.bins(axis.has.sum() / lines / _POINTS_A_BIN).of_point
    return np.where(axis.has, np.unique(axis.places, return_inverse=True)[1], -1)


def _groups(result: Results, across: Axis, by: str | None) -> tuple[list[_Group], str | None]:
    """The lines to draw, and the title of their legend."""
    if by is None:
        return [_Group("mean", across.has, {})], None
    axis = Axis(result, by)
    cells = axis.bins(_BINS_AS_LINES) if axis.levels is None else axis.cells()
    groups = []
    for cell in range(cells.size):
        label = " to ".join(cells.labels[cell : cell + 2]) if cells.is_binned else cells.labels[cell]
        style: dict[str, Any] = {"ls": ("-", "--", ":", "-.")[cell // _COLOURS % 4]}
        if axis.is_ordered:
            colours = require("matplotlib", "plot").colormaps["viridis"]
            style = {"color": colours(0.85 * cell / max(cells.size - 1, 1))}
        if (is_member := across.has & (cells.of_point == cell)).any():
            groups.append(_Group(label, is_member, style))
    title = literal(by)
    if axis.is_ordered and len(groups) > _MOST_LINES:
        title += f"\n({_MOST_LINES} of {len(groups)} values)"
        groups = [groups[place] for place in np.linspace(0, len(groups) - 1, _MOST_LINES).round().astype(int)]
    if (is_member := across.has & ~axis.has).any():
        groups.append(_Group("absent", is_member, {"color": "0.3", "ls": "--"}))
    return groups, title


def _draw_band(ax: Any, places: np.ndarray, bands: np.ndarray, colour: Any, is_joined: bool) -> None:
    is_alone = np.isfinite(bands[:, 0])
    if is_joined:
        ax.fill_between(places, *bands.T, color=colour, alpha=0.2, lw=0)
        is_alone = is_alone & ~np.r_[False, is_alone[:-1]] & ~np.r_[is_alone[1:], False]
    if is_alone.any():
        ax.vlines(places[is_alone], *bands[is_alone].T, color=colour, alpha=0.3, lw=6)


def _scale_upward(ax: Any, measure: Measure, means: np.ndarray, bands: np.ndarray) -> None:
    """Lines leave the frame on their way to a score that has nearly diverged."""
    if not np.isfinite(means).any():
        return
    norm = measure.norm(means)
    is_log = measure.sign >= 0 and scale_for(np.array([norm.vmin, norm.vmax])) == "log"
    is_inside = (norm.vmin <= means) & (means <= norm.vmax)
    shown = np.r_[means[is_inside], bands[is_inside].ravel()]
    shown = np.log(shown[shown > 0]) if is_log else shown[np.isfinite(shown)]
    low, high = shown.min(), shown.max()
    ax.set_yscale("log" if is_log else "linear")
    if low < high:
        under = 0.15 if (means < norm.vmin).any() else 0.05
        over = 0.15 if (means > norm.vmax).any() else 0.05
        limits = np.array([low - under * (high - low), high + over * (high - low)])
        ax.set_ylim(np.exp(limits) if is_log else limits)


def _keys(result: Results, has_cut: bool, has_diverged: bool, level: float | None) -> list[Any]:
    """The legend's entries for the band and the marks."""
    line, patch = require("matplotlib.lines", "plot").Line2D, require("matplotlib.patches", "plot").Patch
    keys, count = [], result.scores.shape[1]
    if count > 1:
        repeats = f"{count} {'trials' if result._seeds.folds else 'seeds'}"
        label = f"range of {repeats}" if level is None else f"{100 * level:g}% interval, {repeats}"
        keys.append(patch(color="0.3", alpha=0.2, lw=0, label=label))
    if has_cut:
        keys.append(line([], [], ls="", marker="o", ms=5, color="0.3", mfc="white", label="stopped early"))
    if has_diverged:
        keys.append(line([], [], ls="", marker="x", color="0.3", label="diverged"))
    return keys
