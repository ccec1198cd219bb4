"""Choosing the next batch of a search. A point is a row of fractions, one for each dimension's prior."""

import itertools
from collections.abc import Callable

import numpy as np

from gradx.sweeps.dimensions import INSIDE, Choice, Dimension, Interval, codes
from gradx.sweeps.surrogate import Surrogate

_ANYWHERE, _NEARBY, _PARENTS = 256, 384, 8
# How many deviations below its mean a candidate is hoped to score.
_HOPE = 2.5


def propose(
    model: Surrogate,
    encode: Callable[[np.ndarray], list[np.ndarray]],
    tried: np.ndarray,
    parents: np.ndarray,
    count: int,
    generator: np.random.Generator,
) -> np.ndarray:
    """`count` promising points that differ from each other, and from those `tried` if any candidates do."""
    width, spare = tried.shape[1], 1 + count // 64

    def near(centres: np.ndarray, widest: float) -> np.ndarray:
        size = _NEARBY * spare
        centres = centres[generator.integers(len(centres), size=size)]
        reach = widest * 10 ** -generator.random((size, 1)) * np.minimum(model.lengths[:width], 1)
        moved = centres + reach * generator.normal(size=centres.shape)
        # A small step seldom leaves a choice, so some coordinates are drawn afresh.
        afresh = generator.random(moved.shape) < 0.3 / width
        return np.where(afresh, generator.random(moved.shape), moved).clip(*INSIDE)

    def judged(candidates: np.ndarray) -> tuple[np.ndarray, ...]:
        points = model.scaled(encode(candidates))
        return candidates, points, *model.posterior(points)

    first = judged(np.vstack([generator.random((_ANYWHERE * spare, width)), near(parents[:_PARENTS], 0.5)]))
    second = judged(near(first[0][np.argsort(_bound(*first[2:4]))[:_PARENTS]], 0.25))
    candidates, points, mean, variance, explained = map(np.concatenate, zip(first, second, strict=True))

    taken, chosen = {row.tobytes() for row in model.scaled(encode(tried))}, []
    explained = np.hstack([explained, np.zeros((len(points), count))])
    for place in range(-count, 0):
        order = np.argsort(_bound(mean, variance), kind="stable")
        best = next((one for one in order if points[one].tobytes() not in taken), order[0])
        taken.add(points[best].tobytes())
        chosen.append(best)
        # Whatever it will score, its neighbours will then be less uncertain.
        shared = model.covariance(points, points[best, None])[:, 0] - explained @ explained[best]
        explained[:, place] = shared / np.sqrt(max(variance[best], 0) + model.noise)
        variance -= explained[:, place] ** 2
    return candidates[chosen]


def without_repeats(
    priors: dict[str, Dimension], tried: np.ndarray, candidates: np.ndarray, count: int
) -> np.ndarray:
    """The first `count` candidates with values of their own, or else any other such points while the space has some."""

    def identities(rows: np.ndarray) -> list[bytes]:
        blocks = [prior.coordinates(axis) for prior, axis in zip(priors.values(), rows.T, strict=True)]
        return [row.tobytes() for row in np.hstack(blocks)]

    taken, chosen = set(identities(tried)), list[np.ndarray]()

    def take_from(rows: np.ndarray) -> None:
        for row, identity in zip(rows, identities(rows), strict=True):
            if len(chosen) < count and identity not in taken:
                taken.add(identity)
                chosen.append(row)

    take_from(candidates)
    if len(chosen) < count:
        # Among this many different points, enough must be new.
        enough = len(tried) + count
        every_point = itertools.product(*(distinct_fractions(prior, enough) for prior in priors.values()))
        take_from(np.array(list(itertools.islice(every_point, enough))))
    return np.array([*chosen, *candidates[: count - len(chosen)]])


def distinct_fractions(prior: Dimension, most: int) -> np.ndarray:
    """A fraction for each different value of the prior, or for `most` of them if it has more."""
    if isinstance(prior, Choice):
        firsts = np.unique(codes(prior.values), return_index=True)[1]
        return (firsts[:most] + 0.5) / len(prior.values)
    if isinstance(prior, Interval) and prior.whole:
        return prior.locate(np.arange(prior.low, min(prior.high + 1, prior.low + most)))
    return (np.arange(most) + 0.5) / most


def _bound(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return mean - _HOPE * np.sqrt(np.maximum(variance, 0))
