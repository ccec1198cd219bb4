"""Halving in a search: each batch goes through the rounds by itself, and is cut only as far as the study supports.

The leaders are the best third of the points that trained to the end. Their scores at a cut show how poor a winner can
look there, so a new point goes on unless it looks clearly worse than all of them. Where early scores predict late ones,
that bar is strict. Where they do not, as when regularisation decides, the leaders looked ordinary and the bar is lax.

Every choice comes from comparing costs in the trial table, so a resumed study repeats them, as does each process.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradx.sweeps.points import Points
from gradx.sweeps.spaces import Part, Space
from gradx.sweeps.trial_table import TrialTable

# Fewer leaders, or a smaller margin, lose about as large a share of the best points as they save of the steps.
_FEWEST_LEADERS, _FINISHERS_A_LEADER = 3, 3
# The bar is at this many times the early rank of the leader that looked worst. Without a margin it could only tighten.
_MARGIN = 1.5


class _Batch(NamedTuple):
    """Points that are cut together, and the `earlier` points of the same search."""

    part: int
    points: np.ndarray
    earlier: np.ndarray


def with_halving(space: Space) -> Space:
    """The space, with each of its searches allowed the further points that halving pays for."""
    parts = [Part(part.dimensions, part.search and part.search.with_halving()) for part in space.parts]
    return Space(space.columns, parts, space.part_of)


class SearchHalving:
    """Decides who trains next. Each cut of a first batch, which has no leaders to go by, keeps `share` of it."""

    def __init__(self, points: Points, share: float) -> None:
        self._points, self._share = points, share
        # For each part, how many of its first points need no more training.
        self._settled = dict.fromkeys(range(len(points.space.parts)), 0)

    def next_stage(self, table: TrialTable) -> TrialTable:
        """The table at the first round of a batch that has work left, or else at the last round with nobody live."""
        costs, cohort = self._costs(table), self._points.cohort()
        for batch in self._unsettled_batches():
            live = batch.points[cohort.structures[batch.points] >= 0]
            for round in range(len(table.rounds)):
                if round:
                    # A study that has grown keeps the points that it once trained on.
                    had_gone_on = ~np.isnan(table.columns["costs"][live, :, round]).all(axis=1)
                    goes_on = passes(costs[live], costs[batch.earlier], round - 1, self._share)
                    live = live[goes_on | had_gone_on]
                if np.isnan(costs[live, round]).any():
                    return table.at_round(round, replace(cohort, live=live))
            self._settled[batch.part] = len(batch.earlier) + len(batch.points)
        return table.at_round(len(table.rounds) - 1, replace(cohort, live=np.zeros(0, int)))

    def next_batch(self, table: TrialTable) -> dict[int, int]:
        """The first search that has budget left, and how many points it can surely pay for. Empty if none has."""
        costs, stops = self._costs(table), np.array([one.stop for one in table.rounds])
        for number, search in self._points.searches.items():
            rows = self._points.rows(number)
            spent = int(stops[_last_round(costs[rows])].sum())
            affordable = (search.n * int(stops[-1]) - spent) // int(stops[-1])
            to_next_batch = search.parallel - (len(rows) - search.first_points) % search.parallel
            if len(rows) < search.first_points:  # The budget has grown since a smaller first batch.
                to_next_batch = search.first_points - len(rows)
            if (count := min(affordable, to_next_batch, search.most_points - len(rows))) > 0:
                return {number: count}
        return {}

    def scores(self, table: TrialTable) -> np.ndarray:
        """A score for each point, for its search to model."""
        costs, scores = self._costs(table), np.full(len(table.reached), np.nan)
        for number in self._points.searches:
            rows = self._points.rows(number)
            scores[rows] = comparable(costs[rows])
        return scores

    def budget(self) -> int:
        """In whole trials for each seed. A point that no search chooses counts in full."""
        points = self._points
        spare = sum(search.most_points - search.n for search in points.searches.values())
        return len(points.space) - spare

    def _costs(self, table: TrialTable) -> np.ndarray:
        """(points, rounds). An invalid point counts as one that failed in the first round."""
        costs = np.stack([table.mean_costs(round) for round in range(len(table.rounds))], axis=1)
        costs[list(self._points.invalid), 0] = np.inf
        return costs

    def _unsettled_batches(self) -> Iterator[_Batch]:
        for number, part in enumerate(self._points.space.parts):
            if search := part.search:
                rows = self._points.rows(number)
                ends = [*range(search.first_points, len(rows), search.parallel), len(rows)]
            else:
                rows = np.flatnonzero(self._points.space.part_of == number)
                ends = [len(rows)]
            for start, end in zip([0, *ends], ends, strict=False):
                if end > self._settled[number]:
                    yield _Batch(number, rows[start:end], rows[:start])


def passes(costs: np.ndarray, earlier: np.ndarray, round: int, share: float) -> np.ndarray:
    """Which of some points go on after that round. They and the `earlier` points have a row of costs, by round."""
    now = costs[:, round]
    is_finite = np.isfinite(now)
    if not len(earlier):
        places = np.argsort(np.argsort(now, kind="stable"))
        return is_finite & (places < max(_FEWEST_LEADERS, math.ceil(share * len(now))))
    return is_finite & (now <= _bar(earlier, round))


def _bar(costs: np.ndarray, round: int) -> float:
    """The worst cost in that round that these points give reason to train on."""
    finished = costs[np.isfinite(costs[:, -1])]
    if len(finished) < _FEWEST_LEADERS:
        return math.inf
    count = max(_FEWEST_LEADERS, len(finished) // _FINISHERS_A_LEADER)
    leaders = finished[np.argsort(finished[:, -1], kind="stable")[:count]]
    seen = np.sort(costs[np.isfinite(costs[:, round]), round])
    rank = math.ceil(_MARGIN * np.searchsorted(seen, leaders[:, round].max(), side="right"))
    return seen[rank - 1] if rank <= len(seen) else math.inf


def comparable(costs: np.ndarray) -> np.ndarray:
    """One score for each row of costs. A point that was cut scores just worse than all that went further.

    If the bar has since relaxed enough to pass it, it gets NaN, so that the search may return to its neighbourhood.
    """
    last = _last_round(costs)
    own = costs[np.arange(len(costs)), last]
    is_finite, is_cut = np.isfinite(own), last < costs.shape[1] - 1
    finished, cut = own[is_finite & ~is_cut], np.flatnonzero(is_finite & is_cut)
    worst = finished.max() if len(finished) else 0.0
    scores, best_first = own.copy(), cut[np.lexsort((own[cut], -last[cut]))]
    scores[best_first] = worst + 1e-9 * max(abs(worst), 1) * np.arange(1, len(cut) + 1)
    for round in range(costs.shape[1] - 1):
        scores[is_finite & (last == round) & (own <= _bar(costs, round))] = np.nan
    return scores


def _last_round(costs: np.ndarray) -> np.ndarray:
    return costs.shape[1] - 1 - np.argmax(~np.isnan(costs[:, ::-1]), axis=1)
