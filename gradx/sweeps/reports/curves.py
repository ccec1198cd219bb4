"""Pictures of a sweep over its steps: learning curves, and a population's schedules."""

from typing import Any

import numpy as np

from gradx.drivers.canvas import GREY, axes, literal, scale_for
from gradx.sweeps.dimensions import is_numeric
from gradx.sweeps.reports.axis import Axis, names_to_draw, short
from gradx.sweeps.reports.measure import MOST_LINES, Measure, thinned
from gradx.sweeps.reports.tables import score_name
from gradx.sweeps.results import Results

_MOST_MARKERS = 12


def plot_curves(result: Results, top: int = 3, ax: Any = None, *, score: str | None = None) -> Any:
    """Each point's training loss, or one of its scores at each evaluation, averaged over seeds.

    A line ends where one of its seeds diverged. A seed that `patience` stopped keeps its best score in the mean.

    Args:
        result: The outcome of a sweep.
        top: How many of the best to draw in colour.
        ax: The axes to draw on. By default, those of a new figure.
        score: A name in `history`, or "score" for the one that the points are ranked by.
    """
    if result._is_of_tune:
        raise ValueError(
            "tune sees no steps. Return a curve from fn as an array, and draw it from result.metrics."
        )
    curves, steps = result.curves.mean(axis=1, dtype=float), result.curve_steps
    name, sign = "training loss", 1
    if score is not None:
        measure = Measure.of(result, score)
        name, sign, steps = measure.name, measure.sign, result.evaluation_steps
        curves = _mean_history(result, measure)
    ax, ranking = axes(ax), result.ranking
    best = [point for point in ranking[:top].tolist() if np.isfinite(result.mean_scores[point])]
    others = thinned(ranking[len(best) :])
    # A point that was evaluated only once has no line to show.
    marker = "o" if len(steps) <= _MOST_MARKERS else None
    lines = ax.plot(steps, curves[others].T, color=GREY, lw=0.6, alpha=0.6, marker=marker, ms=3)
    handles = [ax.plot(steps, curves[point], lw=1.8, marker=marker, ms=5)[0] for point in best]
    labels = [_point_label(result, point) for point in best]
    if lines:
        count = len(ranking) - len(best)
        handles.append(lines[0])
        labels.append(f"{count} others ({MOST_LINES} shown)" if count > MOST_LINES else f"{count} others")
    leading = curves[best] if best else curves
    scale = scale_for(leading[leading != 0]) if sign > 0 else "linear"
    ax.set(xlabel=result.unit, ylabel=literal(name), yscale=scale)
    if np.isfinite(curves[best]).any():
        _keep_in_view(ax, curves[best], curves, sign)
    ax.legend(
        handles, labels, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.13), frameon=False
    )
    return ax


def _mean_history(result: Results, measure: Measure) -> np.ndarray:
    """(points, evaluations). NaN once no seed is running, or one has diverged."""
    if len(result.evaluation_steps) == 1:
        raise ValueError(
            "This sweep was evaluated only at its end, so its scores have no curves. "
            "Pass evaluate_every to sweep, or use plot_scores."
        )
    is_after = result.evaluation_steps[:, None, None] > result.steps
    history = np.where(is_after & (result.status == "stopped early"), measure.values, measure.history)
    with np.errstate(invalid="ignore"):
        means = result._seeds.mean(history)
    return np.where(np.isfinite(means) & ~is_after.all(axis=2), means, np.nan).T


def _keep_in_view(ax: Any, best: np.ndarray, curves: np.ndarray, sign: int) -> None:
    """Cuts the axis short of diverging trials, which would flatten the `best` curves."""
    low, high, shown = np.nanmin(best), np.nanmax(best), curves[np.isfinite(curves)]
    if ax.get_yscale() == "log":
        # Where most curves begin stays in view, unless that is far above the best.
        starts = curves[np.isfinite(curves[:, 0]), 0]
        top = 3 * np.clip(np.quantile(np.r_[starts, high], 0.75, method="lower"), high, 1000 * high)
        if top < shown.max():
            ax.set_ylim(shown[shown > 0].min() / 1.5, top)
        return
    # The middle half of all the scores stays in view too, since the best may hardly differ.
    lower, upper = np.quantile(shown, [0.25, 0.75], method="nearest")
    reach = max(high - low, min(upper - lower, 10 * max(abs(low), abs(high))))
    bottom = shown.min() if sign > 0 else max(shown.min(), low - 2 * reach)
    top = shown.max() if sign < 0 else min(shown.max(), high + 2 * reach)
    if bottom < top and (bottom > shown.min() or top < shown.max()):
        ax.set_ylim(bottom - (top - bottom) / 20, top + (top - bottom) / 20)


def _point_label(result: Results, point: int) -> str:
    own = result._ended[point]
    values = [f"{literal(name)}={short(own[name])}" for name in names_to_draw(result, None) if name in own][
        :4
    ]
    return f"{literal(score_name(result))} {result.mean_scores[point]:.3g}: {', '.join(values)}"


def plot_schedule(result: Results, name: str | None = None, ax: Any = None) -> Any:
    """One hyperparameter of each member of a population, and the schedule that trained the winner.

    Args:
        result: The outcome of a sweep.
        name: The hyperparameter. By default, the first number that varies.
        ax: The axes to draw on. By default, those of a new figure.
    """
    numeric = [
        one
        for one in names_to_draw(result, None if name is None else [name])
        if is_numeric(result.space.given(one)[1])
    ]
    if not numeric:
        raise ValueError("plot_schedule needs a hyperparameter whose values are numbers.")
    name, ax, end = numeric[0], axes(ax), result.evaluation_steps[-1]

    def draw(changes: list[tuple[int, dict[str, Any]]], **style: Any) -> None:
        steps, values = [step for step, _ in changes], [values.get(name, np.nan) for _, values in changes]
        ax.hlines(values, steps, [*steps[1:], end], **style)

    members = {member: [(0, result.space[member])] for member in thinned(result.ranking).tolist()}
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
    ax.set(xlabel=result.unit, ylabel=literal(name), yscale="log" if Axis(result, name).log else "linear")
    ax.legend()
    return ax
