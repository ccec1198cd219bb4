"""`search`: a space whose points are chosen, a batch at a time, from the scores so far."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradx.drivers.arguments import optional_whole, whole
from gradx.drivers.leaves import digest
from gradx.sweeps.dimensions import INSIDE, Choice, Dimension, identity
from gradx.sweeps.memory import require_memory
from gradx.sweeps.proposals import distinct_fractions, propose, without_repeats
from gradx.sweeps.results import Results
from gradx.sweeps.spaces import Part, Space, as_priors, columns_at, draw, words_of
from gradx.sweeps.surrogate import Surrogate, on_one_thread

_FIRST_POINTS, _SMALLEST_BATCH, _MOST_BATCHES = 8, 4, 32
# With halving, first points are cheap, and a search tries at most this many points for each trial of its budget.
_FIRST_POINTS_WITH_HALVING, _MOST_POINTS_A_TRIAL = 16, 4
_PROPOSAL_STREAM = 0x5EA2C4


@dataclass(frozen=True, eq=False)
class Search:
    """A point is a row of fractions of the `priors`. `earlier` has the rows and scores to start from, best first."""

    priors: dict[str, Dimension]
    n: int
    parallel: int
    words: list[int]
    sobol: bool
    earlier: tuple[np.ndarray, np.ndarray] | None
    has_halving: bool = False

    def with_halving(self) -> "Search":
        return replace(self, has_halving=True)

    @property
    def first_points(self) -> int:
        """The size of the first batch."""
        if self.earlier is not None:
            return 1
        fewest = _FIRST_POINTS_WITH_HALVING if self.has_halving else _FIRST_POINTS
        return min(self.n, max(fewest, self.parallel))

    @functools.cached_property
    def most_points(self) -> int:
        """How many points it may come to try."""
        if not self.has_halving:
            return self.n
        most = _MOST_POINTS_A_TRIAL * self.n
        in_space = math.prod(len(distinct_fractions(prior, most)) for prior in self.priors.values())
        return max(self.n, min(most, in_space))

    def next_batch(self, tried: np.ndarray, scores: np.ndarray, count: int | None = None) -> np.ndarray:
        """The points to try after those `tried`. By default, a whole batch or what is left of the budget.

        A score is infinite if its point failed, and NaN if the model is not to know of it.
        """
        if count is None:
            count = min(self.parallel, self.n - len(tried)) if len(tried) else self.first_points
        if self.earlier is not None and not len(tried):
            return self.earlier[0][:1].clip(*INSIDE)
        if self.earlier is None and not np.isfinite(scores).any():
            # A model of nothing but failures would have nothing to say.
            drawn = draw(len(tried) + 8 * count, len(self.priors), self.words, self.sobol)
            return without_repeats(self.priors, tried, drawn[len(tried) :], count)
        generator = np.random.default_rng([*self.words, len(tried), _PROPOSAL_STREAM])
        with on_one_thread():
            is_known = ~np.isnan(scores)
            model, rows, means = self._model(tried[is_known], scores[is_known])
            parents = rows[np.argsort(means, kind="stable")]
            proposed = propose(model, self._encode, tried, parents, count, generator)
        return without_repeats(self.priors, tried, proposed, count)

    def _encode(self, rows: np.ndarray, elsewhere: Any = 0.0) -> list[np.ndarray]:
        blocks = [prior.coordinates(axis) for prior, axis in zip(self.priors.values(), rows.T, strict=True)]
        return blocks if self.earlier is None else [*blocks, np.zeros((len(rows), 1)) + elsewhere]

    def _model(self, rows: np.ndarray, scores: np.ndarray) -> tuple[Surrogate, np.ndarray, np.ndarray]:
        """The model, the rows that it knows, and its mean at each."""
        elsewhere = np.zeros((len(rows), 1))
        if self.earlier is not None:
            # The earlier winner was the first to run. If it scores otherwise here, the earlier scores are moved to
            # agree, and set apart along a coordinate whose length scale says how far to trust them.
            old_rows, old = self.earlier
            elsewhere = np.vstack(
                [elsewhere, np.full((len(old), 1), 0.25 * (not np.isclose(scores[0], old[0], 1e-3, 0)))]
            )
            if np.isfinite(scores[0]):
                old = (
                    old * (scores[0] / old[0]) if min(scores[0], old.min()) > 0 else old + scores[0] - old[0]
                )
            rows, scores = np.vstack([rows, old_rows]), np.concatenate([scores, old])
        model = Surrogate(self._encode(rows, elsewhere), scores)
        return model, rows, model.mean(model.scaled(self._encode(rows)))

    def describe(self) -> str:
        """What a folder's search must keep. Its budget may rise, and the size of its batches may change."""
        ranges = [
            (name, list(map(identity, prior.values)) if isinstance(prior, Choice) else repr(prior))
            for name, prior in self.priors.items()
        ]
        earlier = self.earlier and digest(np.sort(self.earlier[0], axis=0).astype(np.float32))
        return digest(repr((ranges, self.words, self.sobol, earlier)))


def search(
    n: int,
    *,
    key: Any = None,
    sobol: bool = True,
    parallel: int | None = None,
    start_from: Results | None = None,
    **dimensions: Any,
) -> Space:
    """A space in which a model of the scores chooses each batch of points from the results so far.

    The first 8 points, or the first batch if it is larger, are those of `sample`, less any repeats. The rows of this
    space are only such a sample: the points that a sweep chose are in its result.

    Args:
        n: The budget: how many points to train to the end, under each seed. With `halving`, the steps of that many
            are spread over more points.
        key: A random key or an integer. Without one, the search is still reproducible.
        sobol: Whether the first points come from a scrambled Sobol sequence, or from independent draws.
        parallel: How many points are chosen, and run, at a time. The default is 4, or `n / 32` if that is more.
            Larger batches fill more cores or an accelerator, and learn less from each trial.
        start_from: The result of an earlier sweep that has these names. Its scores guide the search, and its best
            point runs first. It may have had other ranges, steps or data.
        **dimensions: The range of each name, or a lone value to hold constant. A list is a `choice`.
    """
    n, priors = whole("n, the budget of the search,", n), as_priors("search", dimensions)
    require_memory(f"A search of {n:,} points", 32 * len(priors) * n, "Use fewer.")
    parallel = optional_whole("parallel", parallel) or max(_SMALLEST_BATCH, -(-n // _MOST_BATCHES))
    earlier = None if start_from is None else _earlier(start_from, priors)
    plan = Search(priors, n, parallel, words_of(key), bool(sobol), earlier)
    return Space(columns_at(priors, draw(n, len(priors), plan.words, sobol)), [Part(priors, plan)])


def _earlier(result: Results, priors: dict[str, Dimension]) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(result, Results):
        raise TypeError(f"start_from must be the result of a sweep, but is a {type(result).__name__}.")
    if result.lineage:
        raise ValueError("start_from is a population, whose scores belong to schedules and not to points.")
    rows = np.zeros((len(result.space), len(priors)))
    for axis, (name, prior) in zip(rows.T, priors.items(), strict=True):
        if name not in result.space.names and prior.varies:
            raise ValueError(
                f"start_from has no values of {name}, so its scores have no place in this search. "
                f"Hold {name} constant, or leave out start_from."
            )
        if prior.varies:
            points, values = result.space.given(name)
            axis[:] = np.nan
            axis[points] = prior.locate(values)
    order, scores = result.ranking, result.goal.cost(result.mean_scores)
    order = order[~np.isnan(rows[order]).any(axis=1) & result.is_judged[order]]
    if not np.isfinite(scores[order]).any():
        raise ValueError("start_from has no point with a finite score whose values are among these choices.")
    # A trial that was stopped early did worse than those that went on, whatever it had scored by then.
    is_halved = len(result._round_steps) > 1
    return rows[order], np.maximum.accumulate(scores[order]) if is_halved else scores[order]
