"""Strategies: how long each round of a sweep is, and who trains in the next.

A strategy's choices follow from the scores and the key alone. So a checkpoint stores only the scores, and
every process of a distributed sweep reaches the same choices by itself.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradx.drivers.arguments import optional_whole, whole
from gradx.sweeps.spaces import Space

_NUDGES = (0.8, 1.2)
# For default halving: the share of the steps after which each cut comes, and the share of the points that is left.
_CUTS = ((0.06, 1 / 2), (0.18, 1 / 3), (0.33, 1 / 6), (0.5, 1 / 16))
_FEWEST_STEPS, _FEWEST_KEPT = 5, 2
# In a search: the share of the steps after which each cut comes, and the share of the first batch that each keeps.
_SEARCH_CUTS, _SEARCH_SHARE = (0.12, 0.25), 0.65
# Geometric rounds in a search are those of a sweep of this many points.
_SEARCH_POINTS = 16


class Round(NamedTuple):
    """`points` train up to step `stop`, and the states of the best `keep` are needed afterwards."""

    stop: int
    points: int
    keep: int


class Copy(NamedTuple):
    """At `step`, `member` took over the state of `donor`, and went on with `hyperparams`."""

    step: int
    member: int
    donor: int
    hyperparams: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Cohort:
    """Who trains in a round, with what values, and in which structure."""

    live: np.ndarray
    space: Space
    structures: np.ndarray
    lineage: tuple[Copy, ...] = ()


# Given a structure, the names whose values may change while it trains.
Mutable = Callable[[int], Collection[str]]


@dataclass(frozen=True)
class Strategy:
    """Trains every trial to the end."""

    def rounds(self, points: int, steps: int) -> list[Round]:
        return [Round(steps, points, 0)]

    def in_a_search(self, steps: int) -> tuple[list[int], float]:
        """The steps at which a search's rounds end, and the share of its first batch that each cut keeps."""
        return [steps], 1.0

    def select(
        self,
        cohort: Cohort,
        ranked: np.ndarray,
        ended: Round,
        generator: np.random.Generator,
        mutable: Mutable,
    ) -> Cohort:
        """The next round's cohort. `ranked` lists the points that did not diverge, best first."""
        return replace(cohort, live=np.sort(ranked[: ended.keep]))


@dataclass(frozen=True)
class Halving(Strategy):
    factor: int
    min_steps: int | None

    def rounds(self, points: int, steps: int) -> list[Round]:
        if self.min_steps and self.min_steps > steps:
            raise ValueError(f"halving has min_steps={self.min_steps}, but the sweep has only {steps} steps.")
        shortest, cuts = self.min_steps or max(5, steps // 100), 0
        while self.factor ** (cuts + 1) <= min(points, steps // shortest):
            cuts += 1
        stops = [steps // self.factor**rung for rung in range(cuts, -1, -1)]
        return _rounds(stops, [points // self.factor**rung for rung in range(cuts + 1)])

    def in_a_search(self, steps: int) -> tuple[list[int], float]:
        points = max(_SEARCH_POINTS, self.factor)
        return [one.stop for one in self.rounds(points, steps)], 1 / self.factor


@dataclass(frozen=True)
class GentleHalving(Strategy):
    def rounds(self, points: int, steps: int) -> list[Round]:
        stops, sizes = list[int](), [points]
        for when, share in _CUTS:
            stop, size = round(when * steps), max(_FEWEST_KEPT, math.ceil(share * points))
            if stop >= _FEWEST_STEPS and size < sizes[-1]:
                stops.append(stop)
                sizes.append(size)
        return _rounds([*stops, steps], sizes)

    def in_a_search(self, steps: int) -> tuple[list[int], float]:
        stops = [round(when * steps) for when in _SEARCH_CUTS]
        return [*(stop for stop in stops if stop >= _FEWEST_STEPS), steps], _SEARCH_SHARE


def _rounds(stops: list[int], sizes: list[int]) -> list[Round]:
    return list(map(Round, stops, sizes, [*sizes[1:], 0]))


def search_rounds(strategy: Strategy, points: int, steps: int) -> list[Round]:
    """How many go on is not known beforehand in a search, so each round has room for all."""
    stops, _ = strategy.in_a_search(steps)
    return _rounds(stops, [points] * len(stops))


def continued(began: list[Round], fresh: list[Round]) -> list[Round]:
    """The rounds of a saved study that now has as many points as `fresh`. They end where they always did."""
    stops, points = [one.stop for one in began], fresh[0].points
    if points != began[0].points and stops == [one.stop for one in fresh]:
        return fresh
    return _rounds(stops, [-(-one.points * points // began[0].points) for one in began])


@dataclass(frozen=True)
class Population(Strategy):
    interval: int | None
    fraction: float
    resample: float

    def rounds(self, points: int, steps: int) -> list[Round]:
        if points < 2:
            raise ValueError("A population needs a space of at least 2 points, one for each member.")
        interval = self.interval or -(-steps // 10)
        return [
            *(Round(stop, points, points) for stop in range(interval, steps, interval)),
            Round(steps, points, 0),
        ]

    def select(
        self,
        cohort: Cohort,
        ranked: np.ndarray,
        ended: Round,
        generator: np.random.Generator,
        mutable: Mutable,
    ) -> Cohort:
        if not len(ranked):
            return replace(cohort, live=ranked)
        share = max(1, int(self.fraction * ended.points))
        donors, safe = ranked[:share], ranked[: ended.points - share]
        space = cohort.space.take(np.arange(len(cohort.space)))
        structures, copies = cohort.structures.copy(), []
        for member in np.setdiff1d(cohort.live, safe).tolist():
            donor = int(donors[int(generator.random() * len(donors))])
            structures[member], space.part_of[member] = structures[donor], space.part_of[donor]
            for name, column in space.columns.items():
                column[member] = column[donor]
                if name in mutable(structures[donor]):
                    afresh, fraction = generator.random(2)
                    dimension = space.parts[space.part_of[donor]].dimensions[name]
                    if afresh < self.resample:
                        column[member] = dimension.at(np.array([fraction]))[0]
                    else:
                        column[member] = dimension.nudge(column[donor], _NUDGES[int(2 * fraction)])
            copies.append(Copy(ended.stop, member, donor, space[member]))
        return Cohort(cohort.live, space, structures, (*cohort.lineage, *copies))


def halving(factor: int | None = None, min_steps: int | None = None) -> Strategy:
    """Successive halving (Jamieson and Talwalkar, 2016): stop most trials early, and train the best on.

    Without arguments, it cuts at 6%, 18%, 33% and 50% of the steps, and takes under a quarter of the work. With
    either, the rounds are geometric, which is quicker and more often loses the winner.

    In a `search`, it stops the trials that look clearly worse than the best points so far did at the same step, and
    the steps that it saves go to further points.

    Args:
        factor: Each round keeps one point in `factor`, and ends after `factor` times as many steps. Beside
            `min_steps`, the default is 3.
        min_steps: The fewest steps on which a trial may be judged. Beside `factor`, the default is a hundredth
            of the sweep's steps, and at least 5.
    """
    if factor is None and min_steps is None:
        return GentleHalving()
    factor = whole("factor", 3 if factor is None else factor, at_least=2)
    return Halving(factor, optional_whole("min_steps", min_steps))


def population(interval: int | None = None, fraction: float = 0.25, resample: float = 0.25) -> Strategy:
    """Population-based training (Jaderberg et al., 2017), with one member for each point of the space.

    After each interval, the worst members copy the state and values of the best, and vary the values.
    The result is a schedule, `res.best.schedule`, rather than one setting.

    Args:
        interval: The steps between rounds of copying. The default is a tenth of the sweep's steps.
        fraction: The share of the members that copy, and the share that are copied from.
        resample: The chance that a copied value is drawn afresh, rather than scaled by 0.8 or 1.2 or moved
            to its neighbour in a list.
    """
    if not 0 < fraction <= 0.5:
        raise ValueError(f"fraction must be above 0 and at most 0.5, but is {fraction}.")
    if not 0 <= resample <= 1:
        raise ValueError(f"resample must be from 0 to 1, but is {resample}.")
    return Population(optional_whole("interval", interval), float(fraction), float(resample))
