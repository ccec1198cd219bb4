"""How a sweep's points and trials stand."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Copy
from gradx.sweeps.study import Seeds

Changes = list[tuple[int, dict[str, Any]]]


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
    schedule: Changes = field(repr=False)


@dataclass(frozen=True, repr=False, eq=False)
class Standings:
    """The numbers of a sweep.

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

    def schedule(self, i: int) -> Changes:
        """The values that trained point `i`, through its ancestors, as (first step, values) pairs."""
        return changes_of(
            self.space, self.lineage, _within("i", i, len(self.space)), self.evaluation_steps[-1]
        )


def _within(name: str, index: int, count: int) -> int:
    if not -count <= operator.index(index) < count:
        raise IndexError(f"{name} is {index}, but must be from 0 to {count - 1}.")
    return int(index) % count


def changes_of(space: Space, lineage: Sequence[Copy], member: int, until: int) -> Changes:
    changes = []
    for copy in reversed(lineage):
        if copy.member == member and copy.step < until:
            changes.append((copy.step, dict(copy.hyperparams)))
            member, until = copy.donor, copy.step
    return [(0, space[member]), *reversed(changes)]
