"""Reading trials out of the table: for a sweep's callback as they end, and for its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradx.drivers.loop import ALL_SKIPPED, DIVERGED, ENDINGS, FAILED, INTERRUPTED, STOPPED_EARLY
from gradx.drivers.scoring import Goal
from gradx.sweeps.strategies import Population, Strategy
from gradx.sweeps.trial_table import RUNNING, TrialTable
from gradx.training.host_loop import asks_to_stop


class TrialReport(NamedTuple):
    """What a callback of `sweep` or `tune` receives when a trial has ended.

    Attributes:
        index: Its point's row in the space.
        seed: Its column in `scores`.
        hyperparams: Its point's values.
        score: Its last score, or under `patience` its best. The worst infinity if it has none.
        metrics: If there are several scores, each by name, from that same evaluation.
        status: Why it ended, as `Run.status` says it. A trial that halving cut has "stopped early".
        step: The steps that it took.
    """

    index: int  # type: ignore[assignment]
    seed: int
    hyperparams: dict[str, Any]
    score: float
    metrics: dict[str, Any]
    status: str
    step: int


class Latest(NamedTuple):
    """Some trials as the last round that scored each of them left it.

    Attributes:
        round_ends: The step at which that round ends, or 0 if none has scored it.
        steps: That, or the earlier step at which its patience ran out.
    """

    costs: np.ndarray
    metrics: dict[str, np.ndarray]
    endings: np.ndarray
    round_ends: np.ndarray
    steps: np.ndarray
    scored_at: np.ndarray

    @classmethod
    def of(cls, table: TrialTable, points: np.ndarray, seeds: np.ndarray) -> "Latest":
        stops, trials = np.array([one.stop for one in table.rounds]), (points, seeds)
        is_scored = ~np.isnan(table.columns["costs"][trials])
        last, was_scored = len(stops) - 1 - np.argmax(is_scored[..., ::-1], axis=-1), is_scored.any(axis=-1)
        costs, scored_at = table.columns["costs"][*trials, last], table.columns["scored_at"][*trials, last]
        round_ends, ended_at = np.where(was_scored, stops[last], 0), table.ended_at[trials]

        # Before the study grew, a trial may have gone further than it now counts.
        has_ended = (table.endings[trials] != RUNNING) & (ended_at <= round_ends)
        was_cut = was_scored & ~np.isin(points, table.cohort.live)
        endings = np.where(has_ended, table.endings[trials], np.where(was_cut, STOPPED_EARLY, INTERRUPTED))
        steps = np.where(has_ended & (endings == STOPPED_EARLY), ended_at, round_ends)

        place, metrics = np.searchsorted(table.evaluation_steps, scored_at), {}
        for name, column in table.history.items():
            metrics[name] = column[*trials, place]
            metrics[name][~was_scored | (scored_at < 0) | (endings == ALL_SKIPPED)] = np.nan
        return cls(costs, metrics, endings, round_ends, steps, np.where(np.isfinite(costs), scored_at, -1))

    @property
    def has_diverged(self) -> np.ndarray:
        return (np.isinf(self.costs) & (self.endings != FAILED)) | (self.endings == DIVERGED)


class Reporter:
    """Calls a sweep's callback, once for each trial that ends during this call of `sweep`."""

    def __init__(
        self, callback: Callable[[TrialReport], Any] | None, table: TrialTable, goal: Goal, strategy: Strategy
    ) -> None:
        self._callback, self._goal, self.was_asked_to_stop = callback, goal, False
        self._is_population = isinstance(strategy, Population)
        self._is_reported = self._have_ended(table)

    def _have_ended(self, table: TrialTable) -> np.ndarray:
        is_scored = ~np.isnan(table.costs)
        if table.round + 1 < len(table.rounds):  # A member of a population goes on as a copy of another.
            is_scored &= (table.endings != RUNNING) & (not self._is_population)
        was_cut = ~np.isnan(table.columns["costs"][..., 0])
        was_cut[table.cohort.live] = False
        return is_scored | was_cut

    def report(self, table: TrialTable) -> None:
        if self._callback is None:
            return
        points, seeds = np.nonzero(self._have_ended(table) & ~self._is_reported)
        latest = Latest.of(table, points, seeds)
        for place, (point, seed) in enumerate(zip(points.tolist(), seeds.tolist(), strict=True)):
            self._is_reported[point, seed] = True
            metrics = {name: values[place] for name, values in latest.metrics.items()}
            report = TrialReport(
                point,
                seed,
                table.cohort.space[point],
                float(self._goal.score(latest.costs[place])),
                {name: value if value.ndim else float(value) for name, value in metrics.items()},
                ENDINGS[latest.endings[place]],
                int(latest.steps[place]),
            )
            self.was_asked_to_stop |= asks_to_stop(self._callback(report))
