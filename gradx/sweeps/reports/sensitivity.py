"""The picture of every point's score against each hyperparameter."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import GREY, RED, literal, scale_for
from gradx.sweeps.reports.axis import Axis, names_to_draw
from gradx.sweeps.reports.measure import Measure, has_failed, went_furthest
from gradx.sweeps.reports.tables import score_name
from gradx.sweeps.results import Results


def plot_sensitivity(result: Results, names: Sequence[str] | None = None, axes: Any = None) -> Any:
    """One panel for each hyperparameter: every point's score, and the best score at each value.

    Args:
        result: The outcome of a sweep.
        names: The hyperparameters to draw. By default, all that vary.
        axes: One for each name. By default, those of a new figure.
    """
    names = names_to_draw(result, names)
    axes = _new_panels(len(names)) if axes is None else np.ravel(axes)
    if len(axes) != len(names):
        raise ValueError(f"axes must hold one axes for each of {names}, but holds {len(axes)}.")
    scores, diverged = result.mean_scores, has_failed(result)
    full = went_furthest(result)
    early = np.isfinite(scores) & ~full
    norm, sign = Measure.of(result).norm(scores), result.goal.cost(1)
    clipped = np.clip(scores, norm.vmin, norm.vmax)
    for ax, name in zip(axes, names, strict=True):
        axis = Axis(result, name)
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
        ax.set_yscale("linear" if result.goal.maximize else scale_for(clipped[np.isfinite(scores)]))
        axis.draw_across(ax)
    axes[0].set_ylabel(literal(score_name(result)))
    if axes[0].get_legend_handles_labels()[0]:
        axes[0].legend(fontsize="x-small")
    return axes


def _new_panels(count: int) -> np.ndarray:
    columns = min(count, 4)
    rows = -(-count // columns)
    size = (max(5.5, 3.4 * columns), 3.2 * rows + 0.5)
    pyplot = require("matplotlib.pyplot", "plot")
    _, panels = pyplot.subplots(rows, columns, figsize=size, sharey=True, squeeze=False, layout="constrained")
    for spare in panels.ravel()[count:]:
        spare.remove()
    return panels.ravel()[:count]
