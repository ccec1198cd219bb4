"""What `sweep` returns."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.core.extras import require
from gradx.sweeps.ledger import Ledger
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Copy
from gradx.sweeps.study import Seeds, Study, TracedTrial
from gradx.sweeps.tables import label, summary

Schedule = list[tuple[int, dict[str, Any]]]


class NoWinnerError(RuntimeError):
    """The sweep has no best point, because its trials diverged or none had finished."""


class Trial(NamedTuple):
    """To repeat a trial, give `key` to both `init_fn` and `fit`."""

    hyperparams: dict[str, Any]
    key: jax.Array

    @property
    def values(self) -> dict[str, Any]:
        return self.hyperparams


@dataclass(frozen=True, eq=False)
class Winner:
    """The best point of a sweep.

    Attributes:
        index: Its row in the space.
        hyperparams: Its values. In a population, the last that it trained with.
        score: Its mean score over the seeds.
        seed: Its best seed, which `params` and `model_state` come from.
        params: The weights to use, as they were evaluated: a model is in inference mode.
        model_state: The model state that goes with them.
        schedule: The values that trained those weights, as (first step, values) pairs.
    """

    index: int
    hyperparams: dict[str, Any]
    score: float
    seed: int
    params: Any = field(repr=False)
    model_state: Any = field(repr=False)
    schedule: Schedule = field(repr=False)


@dataclass(frozen=True, repr=False, eq=False)
class SweepResult:
    """The outcome of `sweep`. Print it for a table of the best points.

    Attributes:
        space: The points, as they began.
        hyperparams: Each name's value at each point. In a population, as they ended.
        scores: (points, seeds). Each trial's last score; infinity if it diverged or was never scored.
        diverged: (points, seeds). Whether its loss, params or score turned non-finite.
        steps: (points, seeds). The step at which it was last scored, or 0.
        curves: (points, seeds, at most 100). Its mean training loss over each span of steps, or NaN.
        curve_steps: The step at which each span ends.
        evaluations: (rounds, points, seeds). The scores of each round, or NaN where there is none.
        evaluation_steps: The step at which each round ends.
        lineage: In a population, who copied whom.
        finished: False after Ctrl-C or an exception.
    """

    space: Space
    hyperparams: dict[str, np.ndarray]
    scores: np.ndarray
    diverged: np.ndarray
    steps: np.ndarray
    curves: np.ndarray
    curve_steps: np.ndarray
    evaluations: np.ndarray
    evaluation_steps: np.ndarray
    lineage: tuple[Copy, ...]
    finished: bool
    _seeds: Seeds
    _winner: Winner | None

    @classmethod
    def of(
        cls, study: Study, space: Space, trials: Sequence[TracedTrial], ledger: Ledger, finished: bool
    ) -> "SweepResult":
        stops = np.array([one.stop for one in ledger.rounds])
        scored = ~np.isnan(ledger.evaluations)
        last = len(stops) - 1 - np.argmax(scored[::-1], axis=0)
        scores = np.take_along_axis(ledger.evaluations, last[None], axis=0)[0]
        curves, curve_steps = _mean_curves(study, trials, ledger)
        winner, champion, lineage = None, ledger.champion, ledger.cohort.lineage
        if champion and (champion.round == len(stops) - 1 or not finished):
            trial = trials[champion.structure]
            params, model_state, buffers = trial.weights_of(champion.weights)
            schedule = _schedule(space, lineage, champion.point, stops[champion.round])
            score = float(ledger.evaluations[champion.round, champion.point].mean(dtype=np.float64))
            params = trial.skeleton.fill(params, buffers, inference=True)
            winner = Winner(
                champion.point, schedule[-1][1], score, champion.seed, params, model_state, schedule
            )
        return cls(
            space=space,
            hyperparams=ledger.cohort.space.columns,
            scores=np.where(np.isnan(scores), np.inf, scores),
            diverged=np.isinf(scores),
            steps=np.where(np.isnan(scores), 0, stops[last]),
            curves=curves,
            curve_steps=curve_steps,
            evaluations=ledger.evaluations,
            evaluation_steps=stops,
            lineage=lineage,
            finished=finished,
            _seeds=study.seeds,
            _winner=winner,
        )

    @property
    def has_winner(self) -> bool:
        return self._winner is not None

    @property
    def best(self) -> Winner:
        """The best point. One with a diverged seed never is. Raises `NoWinnerError` if there is none."""
        if self._winner is None:
            raise NoWinnerError(self.why_no_winner())
        return self._winner

    def why_no_winner(self) -> str:
        if not self.finished:
            return "There is no winner: the sweep was stopped before any point had a finite score."
        remedy = "Try lower learning rates or gradient clipping, and check the data for NaN."
        if self.diverged.all():
            return f"There is no winner: all {self.diverged.size} trials diverged. {remedy}"
        if self.diverged.any(axis=1).all():
            return f"There is no winner: every point diverged under at least one seed. {remedy}"
        return (
            "There is no winner: every point that halving kept diverged later. "
            "Try lower learning rates, or raise min_steps so that points are judged later."
        )

    @property
    def mean_scores(self) -> np.ndarray:
        return self.scores.mean(axis=1, dtype=np.float64)

    @property
    def ranking(self) -> np.ndarray:
        """The points, best first. One that trained further ranks above one that was stopped."""
        means = self.mean_scores
        return np.lexsort((means, -self.steps.min(axis=1), np.isinf(means)))

    @property
    def edges(self) -> dict[str, str]:
        """The names whose best value is at the `"low"` or `"high"` edge of their range."""
        values = self._winner.hyperparams if self._winner else {}
        sides = {name: self.space.dimensions[name].edge(value) for name, value in values.items()}
        return {name: side for name, side in sides.items() if side}

    def trial(self, i: int, seed: int = 0) -> Trial:
        """The values and key of point `i` under one seed. In a population, see `schedule` too."""
        seed = _within("seed", seed, len(self._seeds))
        return Trial(self.schedule(i)[-1][1], self._seeds.wrap(self._seeds.words[seed]))

    def schedule(self, i: int) -> Schedule:
        """The values that trained point `i`, through its ancestors, as (first step, values) pairs."""
        return _schedule(
            self.space, self.lineage, _within("i", i, len(self.space)), self.evaluation_steps[-1]
        )

    def __repr__(self) -> str:
        return summary(self)

    def to_dataframe(self) -> Any:
        """One row a trial, in the order of the space. A name that is also a column's gains a `_`."""
        points, seeds = self.scores.shape
        own = {
            "point": np.arange(points).repeat(seeds),
            "seed": np.tile(np.arange(seeds), points),
            "score": self.scores.ravel(),
            "diverged": self.diverged.ravel(),
            "steps": self.steps.ravel(),
            "rank": (np.argsort(self.ranking) + 1).repeat(seeds),
        }
        values = {
            name + "_" * (name in own): [
                label(value) if callable(value) else value for value in column.repeat(seeds, axis=0)
            ]
            for name, column in self.hyperparams.items()
        }
        return require("pandas", "dataframe").DataFrame(values | own)

    def plot_curves(self, top: int = 3, ax: Any = None) -> Any:
        """Draws the points' training curves, the `top` best in colour, and returns the axes."""
        from gradx.plot.sweeps import plot_curves

        return plot_curves(self, top, ax)

    def plot_sensitivity(self, names: Sequence[str] | None = None, axes: Any = None) -> Any:
        """Draws the score against each hyperparameter, and returns the array of axes."""
        from gradx.plot.sweeps import plot_sensitivity

        return plot_sensitivity(self, names, axes)

    def plot_heatmap(self, x: str | None = None, y: str | None = None, ax: Any = None) -> Any:
        """Draws the best score over two hyperparameters, and returns the axes."""
        from gradx.plot.sweeps import plot_heatmap

        return plot_heatmap(self, x, y, ax)

    def plot_parallel_coordinates(self, names: Sequence[str] | None = None, ax: Any = None) -> Any:
        """Draws each point as a line across its values and score, and returns the axes."""
        from gradx.plot.sweeps import plot_parallel_coordinates

        return plot_parallel_coordinates(self, names, ax)

    def plot_schedule(self, name: str | None = None, ax: Any = None) -> Any:
        """Draws one hyperparameter of a population's members over time, and returns the axes."""
        from gradx.plot.sweeps import plot_schedule

        return plot_schedule(self, name, ax)


def _within(name: str, index: int, count: int) -> int:
    if not -count <= operator.index(index) < count:
        raise IndexError(f"{name} is {index}, but must be from 0 to {count - 1}.")
    return int(index) % count


def _schedule(space: Space, lineage: Sequence[Copy], member: int, until: int) -> Schedule:
    changes = []
    for copy in reversed(lineage):
        if copy.member == member and copy.step < until:
            changes.append((copy.step, dict(copy.hyperparams)))
            member, until = copy.donor, copy.step
    return [(0, space[member]), *reversed(changes)]


def _mean_curves(
    study: Study, trials: Sequence[TracedTrial], ledger: Ledger
) -> tuple[np.ndarray, np.ndarray]:
    """The books hold each span's sum over the full stride, although a trial may stop within a span."""
    stride = study.curve_stride
    starts = np.arange(study.curve_length, dtype=np.int32) * stride
    counts = np.clip(ledger.reached.astype(np.int32)[..., None] - starts, 0, stride).astype(
        ledger.curves.dtype
    )
    strict = np.array([trial.strict for trial in trials])[ledger.cohort.structures, None, None]
    failed = ~np.isfinite(ledger.curves)
    counts[failed | (strict & np.logical_or.accumulate(failed, axis=-1))] = 0
    with np.errstate(all="ignore"):
        curves = np.where(counts > 0, ledger.curves * (stride / counts), np.nan)
    return curves, np.minimum(starts + stride, study.steps)
