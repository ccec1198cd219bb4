"""The score that a picture shows: its values, the scale that suits them, and which points stand for the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gradx.core.extras import require
from gradx.drivers.canvas import scale_for
from gradx.sweeps.reports.tables import scalar_metrics, score_name
from gradx.sweeps.results import Results

MOST_LINES = 400
# A score this many times worse than most has nearly diverged, and is left off the scale.
_REACH = 30


@dataclass(frozen=True, eq=False)
class Measure:
    """One of a sweep's scores.

    Attributes:
        name: What to call it.
        values: (points, seeds). Its value in each trial.
        means: Its mean at each point, or NaN where the point has no finite score.
        history: (evaluations, points, seeds). Its value at each evaluation.
        sign: 1 if lower is better, -1 if higher is, and 0 if the sweep was not told.
    """

    name: str
    values: np.ndarray
    means: np.ndarray
    history: np.ndarray
    sign: int

    @classmethod
    def of(cls, result: Results, score: str | None = None, also: tuple[str, ...] = ()) -> "Measure":
        """The score of that name, by default the one that ranks the points. `also` is what else the caller draws."""
        ranked, metrics = score_name(result), scalar_metrics(result)
        if score in (None, ranked) or (score == "score" and score not in metrics):
            name, values, history, sign = ranked, result.scores, result.evaluations, result.goal.cost(1)
        elif score in metrics:
            name, values, history, sign = score, metrics[score], result.history[score], int(score == "loss")
        else:
            choices = list(dict.fromkeys(["score", *metrics, *also]))
            what = ", which is an array in each trial" if score in result.metrics else ""
            raise ValueError(f"score must be one of {choices}, but is {score!r}{what}.")
        with np.errstate(invalid="ignore"):
            means = result._seeds.mean(values)
        means[~np.isfinite(means) | ~np.isfinite(result.mean_scores)] = np.nan
        return cls(name, values, means, history, sign)

    @property
    def colours(self) -> str:
        """The best is yellow, or the highest if neither way is known to be better."""
        return "viridis_r" if self.sign > 0 else "viridis"

    def norm(self, values: np.ndarray) -> Any:
        """A scale for the finite values that a few nearly diverged ones cannot flatten."""
        colors, finite = require("matplotlib.colors", "plot"), values[np.isfinite(values)]
        if not len(finite):
            return colors.Normalize(0, 1)
        low = finite.min() if self.sign > 0 else -_upper_limit(-finite)
        high = finite.max() if self.sign < 0 else _upper_limit(finite)
        if high <= low:
            low, high = finite.min(), finite.max()
        if high <= low:
            return colors.Normalize(low, low + (abs(low) or 1) / 10)
        if self.sign >= 0 and scale_for(np.array([low, high])) == "log":
            return colors.LogNorm(low, high)
        return colors.Normalize(low, high)


def _upper_limit(values: np.ndarray) -> float:
    low, middle = values.min(), np.quantile(values, 0.75, method="lower")
    if low > 0:
        return min(values.max(), _REACH * middle)
    # The second term keeps all of a bounded score in view, such as an accuracy that is mostly near 1.
    return min(values.max(), middle + max(_REACH * (middle - low), -2 * low))


def best_in_cells(result: Results, cells: np.ndarray, count: int) -> np.ndarray:
    """The best-ranked point in each of `count` cells, or -1. A point whose cell is -1 is in none."""
    ranking = result.ranking
    ranking = ranking[cells[ranking] >= 0]
    filled, firsts = np.unique(cells[ranking], return_index=True)
    best = np.full(count, -1)
    best[filled] = ranking[firsts]
    return best


def has_failed(result: Results) -> np.ndarray:
    """Under `patience`, a trial that diverged may still have the score of its best weights."""
    return result.diverged.any(axis=1) & ~np.isfinite(result.mean_scores)


def went_furthest(result: Results) -> np.ndarray:
    finite, steps = np.isfinite(result.mean_scores), result._progress
    return finite & (steps == steps.max(where=finite, initial=0))


def thinned(ranking: np.ndarray) -> np.ndarray:
    """Evenly spaced ranks, because more lines than this only take time."""
    return ranking[np.linspace(0, len(ranking) - 1, min(len(ranking), MOST_LINES)).astype(int)]
