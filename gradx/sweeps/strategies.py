"""Strategies: how long each round of a sweep is, and who trains in the next.

A strategy's choices follow from the scores and the key alone. So a checkpoint stores only the scores, and
every process of a distributed sweep reaches the same choices by itself.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradx.drivers.arguments import optional_whole, whole
from gradx.sweeps.spaces import Space

_NUDGES = (0.8, 1.2)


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
        sizes = [points // self.factor**rung for rung in range(cuts + 1)] + [0]
        return [
            Round(steps // self.factor ** (cuts - rung), *sizes[rung : rung + 2]) for rung in range(cuts + 1)
        ]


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
        space = Space(
            {name: column.copy() for name, column in cohort.space.columns.items()}, cohort.space.dimensions
        )
        structures, copies = cohort.structures.copy(), []
        for member in np.setdiff1d(cohort.live, safe).tolist():
            donor = int(donors[int(generator.random() * len(donors))])
            structures[member] = structures[donor]
            for name, column in space.columns.items():
                column[member] = column[donor]
                if name in mutable(structures[donor]):
                    afresh, fraction = generator.random(2)
                    dimension = space.dimensions[name]
                    if afresh < self.resample:
                        column[member] = dimension.at(np.array([fraction]))[0]
                    else:
                        column[member] = dimension.nudge(column[donor], _NUDGES[int(2 * fraction)])
            copies.append(Copy(ended.stop, member, donor, space[member]))
        return Cohort(cohort.live, space, structures, (*cohort.lineage, *copies))


def halving(factor: int = 3, min_steps: int | None = None) -> Strategy:
    """Successive halving (Jamieson and Talwalkar, 2016): stop most trials early, and train the best on.

    Args:
        factor: Each round keeps one point in `factor`, and ends after `factor` times as many steps.
        min_steps: The fewest steps on which a trial may be judged. The default is a hundredth of the
            sweep's steps, and at least 5. Raise it past a warm-up, or where early ranks mislead.
    """
    return Halving(whole("factor", factor, at_least=2), optional_whole("min_steps", min_steps))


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
