"""Pictures of a sweep, which are also methods of its result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import GREY, RED, axes, literal, scale_for
from gradx.sweeps.dimensions import codes, is_numeric
from gradx.sweeps.results import Results
from gradx.sweeps.tables import label, score_name

_MOST_LINES = 400
_MOST_LEVELS = 16
# Below the foot of an axis. A line that went straight past would seem to have a value there.
_ABSENT = -0.12


def plot_curves(result: Results, top: int = 3, ax: Any = None, *, score: str | None = None) -> Any:
    """Each point's training loss, or one of its scores at each evaluation, averaged over seeds.

    Args:
        result: The outcome of a sweep.
        top: How many of the best to draw in colour.
        ax: The axes to draw on. By default, those of a new figure.
        score: A name in `history`, or "score" for the one that the points are ranked by.
    """
    curves, steps, name = result.curves.mean(axis=1, dtype=float), result.curve_steps, "training loss"
    if score is not None:
        name = score_name(result) if score == "score" and score not in result.history else score
        curves, steps = result._seeds.mean(_evaluations_of(result, score)).T, result.evaluation_steps
        curves[np.isinf(curves)] = np.nan
    ax, ranking = axes(ax), result.ranking
    best = [point for point in ranking[:top].tolist() if np.isfinite(result.mean_scores[point])]
    others = _thinned(ranking[len(best) :])
    lines = ax.plot(steps, curves[others].T, color=GREY, lw=0.6, alpha=0.6) if len(others) else []
    handles = [
        ax.plot(steps, curves[point], lw=1.8, marker="o" if len(steps) == 1 else None)[0] for point in best
    ]
    labels = [_point_label(result, point) for point in best]
    if lines:
        handles.append(lines[0])
        labels.append(
            f"{len(ranking) - len(best)} others" + f" ({len(others)} shown)" * (len(others) == _MOST_LINES)
        )
    shown = curves[np.isfinite(curves)]
    ax.set(xlabel=result.unit, ylabel=literal(name), yscale=scale_for(curves[best] if best else shown))
    is_a_cost = score is None or name == "loss" or (name == score_name(result) and not result.goal.maximize)
    if is_a_cost and best and np.isfinite(curves[best]).any():
        # Diverging trials would flatten all the others.
        low, high = shown.min(), np.nanmax(curves[best])
        high = min(shown.max(), 3 * high if ax.get_yscale() == "log" else high + (high - low) / 2)
        if high < shown.max() and low < high:
            ax.set_ylim(low / 1.5 if ax.get_yscale() == "log" and low > 0 else low - (high - low) / 20, high)
    ax.legend(
        handles, labels, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.13), frameon=False
    )
    return ax


def _evaluations_of(result: Results, score: str) -> np.ndarray:
    choices = {"score": result.evaluations} | {
        name: one for name, one in result.history.items() if one.ndim == 3
    }
    if score not in choices:
        raise ValueError(f"score must be one of {list(choices)}, which are single numbers, but is {score!r}.")
    return choices[score]


def plot_sensitivity(result: Results, names: Sequence[str] | None = None, axes: Any = None) -> Any:
    """One panel for each hyperparameter: every point's score, and the best score at each value.

    Args:
        result: The outcome of a sweep.
        names: The hyperparameters to draw. By default, all that vary.
        axes: One for each name. By default, those of a new figure.
    """
    names = _names(result, names)
    if axes is None:
        columns = min(len(names), 4)
        rows = -(-len(names) // columns)
        size = (max(5.5, 3.4 * columns), 3.2 * rows + 0.5)
        pyplot = require("matplotlib.pyplot", "plot")
        axes = pyplot.subplots(rows, columns, figsize=size, sharey=True, squeeze=False, layout="constrained")[
            1
        ]
        for spare in axes.ravel()[len(names) :]:
            spare.remove()
        axes = axes.ravel()[: len(names)]
    axes = np.ravel(axes)
    if len(axes) != len(names):
        raise ValueError(f"axes must hold one axes for each of {names}, but holds {len(axes)}.")
    scores, diverged = result.mean_scores, _has_failed(result)
    full = _went_furthest(result)
    early = np.isfinite(scores) & ~full
    norm, sign = _norm(scores, result), result.goal.cost(1)
    clipped = np.clip(scores, norm.vmin, norm.vmax)
    for ax, name in zip(axes, names, strict=True):
        axis = _Axis(result, name)
        x, has = axis.places, axis.has
        for chosen, style in [
            (early, {"color": GREY, "label": "stopped early"}),
            (full & (scores == clipped), {"color": "tab:blue", "label": "trained to the end"}),
            (
                full & (scores != clipped),
                {"color": "tab:blue", "marker": "^" if sign > 0 else "v", "label": "off the scale"},
            ),
        ]:
            if (chosen := chosen & has).any():
                ax.scatter(x[chosen], clipped[chosen], s=14, alpha=0.7, linewidths=0, **style)
        if (failed := diverged & has).any():
            top = ax.get_xaxis_transform()
            ax.plot(
                x[failed],
                np.full(failed.sum(), sign > 0, float),
                "x",
                ms=5,
                color=RED,
                transform=top,
                clip_on=False,
                label="diverged",
            )
        if axis.is_ordered and axis.levels is not None:
            envelope = [
                sign * np.min(sign * clipped[full & (x == level)], initial=np.inf) for level in axis.levels
            ]
            ax.plot(axis.levels, envelope, color="tab:blue", lw=1)
        if result.has_winner and has[point := result.best.index]:
            ax.plot(
                x[point], scores[point], "*", ms=14, color="tab:orange", mec="black", mew=0.5, label="best"
            )
        ax.set(
            xlabel=literal(name),
            xscale="log" if axis.log else "linear",
            yscale="linear" if result.goal.maximize else scale_for(clipped[np.isfinite(scores)]),
        )
        if not axis.is_ordered:
            ax.set_xticks(axis.levels, axis.labels, rotation=30 if len("".join(axis.labels)) > 32 else 0)
            ax.margins(x=0.15)
    axes[0].set_ylabel(literal(score_name(result)))
    if axes[0].get_legend_handles_labels()[0]:
        axes[0].legend(fontsize="x-small")
    return axes


def plot_heatmap(result: Results, x: str | None = None, y: str | None = None, ax: Any = None) -> Any:
    """The best score in each cell of two hyperparameters. Sampled values are put in bins.

    Args:
        result: The outcome of a sweep.
        x: The name across. By default, the first that varies.
        y: The name upward. By default, the next.
        ax: The axes to draw on. By default, those of a new figure.
    """
    given = _names(result, [name for name in (x, y) if name is not None]) if x or y else []
    spare = [name for name in _names(result, None) if name not in given]
    if len(set(given)) + len(spare) < 2 or (x is not None and x == y):
        raise ValueError("A heat map needs two hyperparameters that vary. For one, use plot_sensitivity.")
    x, y = x or spare.pop(0), y or spare.pop(0)
    ax = axes(ax)
    across, up = _Axis(result, x), _Axis(result, y)
    (column, x_labels), (row, y_labels), has = across.cells(), up.cells(), across.has & up.has
    scores, full = result.mean_scores, _went_furthest(result)

    def best_of(chosen: Any) -> np.ndarray:
        cells, chosen = np.full((len(y_labels), len(x_labels)), np.nan), chosen & has
        (np.fmax if result.goal.maximize else np.fmin).at(
            cells, (row[chosen], column[chosen]), scores[chosen]
        )
        return cells

    finished, stopped = best_of(full), best_of(np.isfinite(scores) & ~full)
    cells = np.where(np.isnan(finished), stopped, finished)
    image = ax.imshow(
        np.ma.masked_invalid(cells),
        origin="lower",
        aspect="auto",
        cmap=_colours(result),
        norm=_norm(cells, result),
    )
    extend = (
        "max" if (cells > image.norm.vmax).any() else "min" if (cells < image.norm.vmin).any() else "neither"
    )
    ax.figure.colorbar(image, ax=ax, label=f"best {literal(score_name(result))}", extend=extend)
    for chosen, style in [
        (
            np.isnan(finished) & ~np.isnan(stopped),
            {"marker": ".", "color": "white", "mec": "0.3", "label": "stopped early"},
        ),
        (
            np.isnan(cells) & np.isinf(best_of(result.diverged.any(axis=1))),
            {"marker": "x", "color": RED, "label": "diverged"},
        ),
    ]:
        if chosen.any():
            ax.plot(*np.nonzero(chosen)[::-1], ls="", **style)
    if result.has_winner and has[point := result.best.index]:
        ax.plot(column[point], row[point], "*", ms=16, color="tab:orange", mec="black", mew=0.6, label="best")
    ax.set_xticks(range(len(x_labels)), x_labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(y_labels)), y_labels)
    ax.set(xlabel=literal(x), ylabel=literal(y))
    ax.grid(False)
    if ax.lines:
        ax.legend(fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return ax


def plot_parallel_coordinates(result: Results, names: Sequence[str] | None = None, ax: Any = None) -> Any:
    """Each point as a line across its values, ending at its score and coloured by it.

    Args:
        result: The outcome of a sweep.
        names: The hyperparameters to draw. By default, all that vary.
        ax: The axes to draw on. By default, those of a new figure.
    """
    names, ax = _names(result, names), axes(ax)
    scores, norm = result.mean_scores, _norm(result.mean_scores, result)
    rulers = [_Axis(result, name).ruler() for name in names]
    rulers = [
        (np.nan_to_num(places, nan=_ABSENT), ticks + [(_ABSENT, "absent")] * bool(np.isnan(places).any()))
        for places, ticks in rulers
    ]
    marks = np.linspace(0, 1, 5)
    heights = np.asarray(norm(np.clip(scores, norm.vmin, norm.vmax)))
    ticks = [(mark, f"{norm.inverse(mark):.3g}") for mark in marks]
    diverged = _has_failed(result)
    worst = 0.5 + result.goal.cost(0.58)
    rulers.append((np.where(diverged, worst, heights), ticks + [(worst, "diverged")] * bool(diverged.any())))
    table = np.stack([places for places, _ in rulers], axis=1)
    colours, full = require("matplotlib", "plot").colormaps[_colours(result)], _went_furthest(result)

    for point in _thinned(result.ranking)[::-1].tolist():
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


def plot_schedule(result: Results, name: str | None = None, ax: Any = None) -> Any:
    """One hyperparameter of each member of a population, and the schedule that trained the winner.

    Args:
        result: The outcome of a sweep.
        name: The hyperparameter. By default, the first number that varies.
        ax: The axes to draw on. By default, those of a new figure.
    """
    numeric = [
        one
        for one in _names(result, None if name is None else [name])
        if is_numeric(result.space.given(one)[1])
    ]
    if not numeric:
        raise ValueError("plot_schedule needs a hyperparameter whose values are numbers.")
    name, ax, end = numeric[0], axes(ax), result.evaluation_steps[-1]

    def draw(changes: list[tuple[int, dict[str, Any]]], **style: Any) -> None:
        steps, values = [step for step, _ in changes], [values.get(name, np.nan) for _, values in changes]
        ax.hlines(values, steps, [*steps[1:], end], **style)

    members = {member: [(0, result.space[member])] for member in _thinned(result.ranking).tolist()}
    for copy in result.lineage:
        members.get(copy.member, []).append((copy.step, copy.hyperparams))
    for number, changes in enumerate(members.values()):
        draw(changes, color=GREY, lw=1, label=None if number else "members")
    if result.has_winner:
        steps, values = zip(
            *((step, values.get(name, np.nan)) for step, values in result.best.schedule), strict=True
        )
        ax.step(
            [*steps, end],
            [*values, values[-1]],
            where="post",
            color="tab:orange",
            lw=2.2,
            label="the winner's line",
        )
    ax.set(xlabel=result.unit, ylabel=literal(name), yscale="log" if _Axis(result, name).log else "linear")
    ax.legend()
    return ax


class _Axis:
    """One hyperparameter's values as places along an axis, which are NaN for the points that lack it."""

    def __init__(self, result: Results, name: str) -> None:
        points, column = result._ended.given(name)
        if not len(points):  # A population has died out of every part that had the name.
            points, column = result.space.given(name)
        self.is_ordered = is_numeric(column) and np.isfinite(column).all()
        self.log = self.is_ordered and result.space.dimensions[name].is_logarithmic
        self._given = column.astype(float) if self.is_ordered else codes(column)
        self.places = np.full(len(result.space), np.nan)
        self.places[points] = self._given
        self.has = ~np.isnan(self.places)
        levels, first = np.unique(self._given, return_index=True)
        few = not self.is_ordered or (
            len(levels) <= 2 * _MOST_LEVELS and (len(levels) < len(column) or len(levels) <= 8)
        )
        self.levels: Any = levels if few else None
        self.labels = [_short(column[index]) for index in first] if few else []

    def _fractions(self, values: np.ndarray) -> np.ndarray:
        low, high, values = (
            np.log(one) if self.log else one for one in (self._given.min(), self._given.max(), values)
        )
        return (values - low) / (high - low) if high > low else 0 * values + 0.5

    def _spread(self, count: int) -> np.ndarray:
        return (np.geomspace if self.log else np.linspace)(self._given.min(), self._given.max(), count)

    def cells(self) -> tuple[np.ndarray, list[str]]:
        """Each point's cell, and the cells' labels."""
        if self.levels is not None:
            return np.searchsorted(self.levels, self.places) * self.has, self.labels
        count = int(np.clip(np.sqrt(len(self._given) / 2), 3, _MOST_LEVELS))
        cells = np.fmin(self._fractions(self.places) * count, count - 1).astype(int)
        return cells, [_short(centre) for centre in self._spread(2 * count + 1)[1::2]]

    def ruler(self) -> tuple[np.ndarray, list[tuple[float, str]]]:
        """Each point's height from 0 to 1, and the ticks."""
        if self.levels is not None:
            heights = np.linspace(0, 1, len(self.levels)) if len(self.levels) > 1 else np.array([0.5])
            ticks = list(zip(heights, self.labels, strict=True))
            return np.where(self.has, heights[self.cells()[0]], np.nan), ticks[
                :: -(-len(ticks) // _MOST_LEVELS)
            ]
        return self._fractions(self.places), list(
            zip(np.linspace(0, 1, 5), map(_short, self._spread(5)), strict=True)
        )


def _short(value: Any) -> str:
    text = f"{value:.3g}" if isinstance(value, float) and not 0.99 < value < 1 else label(value)
    return literal(text if len(text) <= 28 else text[:25] + "...")


def _names(result: Results, names: Sequence[str] | None) -> list[str]:
    if names is None:
        varying = [name for name in result.space.names if codes(result.space.given(name)[1]).any()]
        return varying or list(result.space.names[:1])
    names = [names] if isinstance(names, str) else list(names)
    if not names or any(name not in result.space.names for name in names):
        raise ValueError(f"Choose from the space's names, {', '.join(result.space.names)}, not {names}.")
    return names


def _point_label(result: Results, point: int) -> str:
    own = result._ended[point]
    values = [f"{literal(name)}={_short(own[name])}" for name in _names(result, None) if name in own][:4]
    return f"{literal(score_name(result))} {result.mean_scores[point]:.3g}: {', '.join(values)}"


def _has_failed(result: Results) -> np.ndarray:
    """Under `patience`, a trial that diverged may still have the score of its best weights."""
    return result.diverged.any(axis=1) & ~np.isfinite(result.mean_scores)


def _went_furthest(result: Results) -> np.ndarray:
    finite, steps = np.isfinite(result.mean_scores), result._progress
    return finite & (steps == steps.max(where=finite, initial=0))


def _thinned(ranking: np.ndarray) -> np.ndarray:
    """Evenly spaced ranks, because more lines than this only take time."""
    return ranking[np.linspace(0, len(ranking) - 1, min(len(ranking), _MOST_LINES)).astype(int)]


def _colours(result: Results) -> str:
    """The best is always yellow."""
    return "viridis" if result.goal.maximize else "viridis_r"


def _norm(scores: np.ndarray, result: Results) -> Any:
    norm = _norm_of_costs(result.goal.cost(scores))
    return (
        require("matplotlib.colors", "plot").Normalize(-norm.vmax, -norm.vmin)
        if result.goal.maximize
        else norm
    )


def _norm_of_costs(scores: np.ndarray) -> Any:
    """A scale for the finite scores that a few nearly diverged ones cannot flatten."""
    colors, finite = require("matplotlib.colors", "plot"), scores[np.isfinite(scores)]
    if not len(finite):
        return colors.Normalize(0, 1)
    low, middle = finite.min(), np.quantile(finite, 0.75, method="lower")
    high = min(finite.max(), 30 * middle if low > 0 else middle + 30 * (middle - low))
    if high <= low:
        return colors.Normalize(low, max(finite.max(), low + (abs(low) or 1) / 10))
    return (colors.LogNorm if scale_for(np.array([low, high])) == "log" else colors.Normalize)(low, high)
