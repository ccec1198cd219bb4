"""How much each hyperparameter matters."""

import numpy as np

from gradx.sweeps.dimensions import Dimension
from gradx.sweeps.results import Results
from gradx.sweeps.surrogate import Surrogate

_DRAWS, _LEAST_DISTANCE = 2048, 0.2


def importance(result: Results) -> dict[str, float]:
    """Each varying name's share of the variation in rank, over the space's ranges, the largest first.

    These are total-effect indices (Sobol, 2001), scaled to add up to 1, of a Gaussian process fitted to the ranking.
    So an interaction counts for each of its names, and a diverged point counts as the worst.
    """
    if result.lineage:
        raise ValueError("A population's scores belong to schedules, so they cannot be put down to values.")
    space, order = result.space, result.ranking[result.is_judged[result.ranking]]
    dimensions = {name: one for name, one in space.dimensions.items() if one.varies}
    if len(np.unique(result.mean_scores[order])) < 2 or not dimensions:
        raise ValueError("importance needs points that differ in their values and in their scores.")
    generator = np.random.default_rng(0)
    parts = generator.choice(space.part_of, _DRAWS)
    seen, drawn, present = [], [], []
    for name, dimension in dimensions.items():
        points, values = space.given(name)
        fractions, draws = np.full(len(space), np.nan), np.full(_DRAWS, np.nan)
        fractions[points] = dimension.locate(values)
        for number, part in enumerate(space.parts):
            if name in part.dimensions:
                own = part.dimensions[name].at(generator.random((parts == number).sum()))
                draws[parts == number] = dimension.locate(own)
        seen.append(_coordinates(dimension, fractions[order]))
        drawn.append(_coordinates(dimension, draws))
        present.append(np.flatnonzero(~np.isnan(draws)))
    keys = np.stack([result.mean_scores, result._progress * np.isfinite(result.mean_scores)])[:, order]
    places = np.cumsum(np.r_[False, (keys[:, 1:] != keys[:, :-1]).any(axis=0)])
    kept = _apart(np.hstack(seen)) if result._is_search else np.arange(len(order))
    model = Surrogate([block[kept] for block in seen], places[kept])
    means, effects = model.mean(model.scaled(drawn)), {}
    for place, (name, rows) in enumerate(zip(dimensions, present, strict=True)):
        shuffled = drawn[place].copy()
        shuffled[rows] = shuffled[generator.permutation(rows)]
        changed = model.mean(model.scaled([*drawn[:place], shuffled, *drawn[place + 1 :]]))
        effects[name] = float(np.mean((changed - means) ** 2))
    total = sum(effects.values()) or 1.0
    return {name: effects[name] / total for name in sorted(effects, key=lambda name: -effects[name])}


def _apart(points: np.ndarray) -> np.ndarray:
    """A search crowds its points around the best, where small gaps span many ranks. One of each crowd stays."""
    kept = [0]
    for place, point in enumerate(points):
        if np.linalg.norm(points[kept] - point, axis=1).min() > _LEAST_DISTANCE:
            kept.append(place)
    return np.array(kept)


def _coordinates(dimension: Dimension, fractions: np.ndarray) -> np.ndarray:
    """An absent value is put at the centre of the others."""
    absent = np.isnan(fractions)
    block = dimension.coordinates(np.where(absent, 0, fractions))
    block[absent] = dimension.coordinates(np.linspace(0, 1, 64, endpoint=False)).mean(axis=0)
    return block
