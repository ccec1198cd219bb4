"""The numbers of a sweep's result, and what follows from them: the ranking, the winner and its lead."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.drivers.scoring import Goal
from gradx.sweeps.dimensions import codes
from gradx.sweeps.edges import Edges
from gradx.sweeps.seeds import Folds, Seeds
from gradx.sweeps.spaces import Space
from gradx.sweeps.strategies import Copy
from gradx.training.run import Run

Changes = list[tuple[int, dict[str, Any]]]


class NoWinnerError(RuntimeError):
    """The sweep has no best point, because its trials diverged or none had finished."""


class Trial(NamedTuple):
    """What sets one trial apart. It gave `key` both to `init_fn` and to `fit`.

    Attributes:
        hyperparams: Its point's values.
        key: Its seed's key.
    """

    hyperparams: dict[str, Any]
    key: jax.Array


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


@dataclass(frozen=True, eq=False)
class GroupWinner:
    """The best of the points that share a value, as `SweepResult.best_by` finds it. `run(index)` gives its weights.

    Attributes:
        index: Its row in the space.
        hyperparams: Its values. In a population, the last that it trained with.
        score: Its mean score over the seeds.
        is_complete: False if halving or an interruption cut it short, so that its score is from an earlier step.
        edges: The names whose value is at the `"low"` or `"high"` edge of the range that its group had.
    """

    index: int
    hyperparams: dict[str, Any]
    score: float
    is_complete: bool
    edges: dict[str, str]


class Lead(NamedTuple):
    """How far one point is ahead of another, seed by seed.

    Attributes:
        runner_up: The other point, by default the next after the winner.
        gap: By how much the other's scores are worse, on average. It is negative if they are better.
        low: The lower end of the gap's confidence interval.
        high: The upper end of that interval.
    """

    runner_up: int
    gap: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the first point is ahead by more than the noise of the seeds can explain."""
        return self.low > 0


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """The numbers of a sweep. `SweepResult` describes them."""

    space: Space
    hyperparams: dict[str, np.ndarray]
    scores: np.ndarray
    metrics: dict[str, np.ndarray]
    diverged: np.ndarray
    status: np.ndarray
    steps: np.ndarray
    best_steps: np.ndarray
    curves: np.ndarray
    curve_steps: np.ndarray
    evaluations: np.ndarray
    evaluation_steps: np.ndarray
    history: dict[str, np.ndarray]
    lineage: tuple[Copy, ...]
    finished: bool
    invalid: dict[int, str]
    errors: dict[tuple[int, int], str]
    from_folder: int
    unit: str
    goal: Goal
    sampling_rate: np.ndarray | None
    _round_scores: np.ndarray
    _round_steps: np.ndarray
    _ended: Space
    _seeds: Seeds
    _folds: Folds | None
    _winner: Winner | None
    _is_search: bool
    _repeat: Callable[..., Run] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves out the functions and the data."""
        return vars(self) | {"_repeat": None}

    @property
    def _is_of_tune(self) -> bool:
        return self.unit == "call"

    @property
    def has_winner(self) -> bool:
        return self._winner is not None

    @property
    def best(self) -> Winner:
        """The best point that has a finite score under every seed. Raises `NoWinnerError` if there is none."""
        if self._winner is None:
            raise NoWinnerError(self.why_no_winner())
        return self._winner

    def why_no_winner(self) -> str:
        if not self.finished:
            return "There is no winner: the sweep was stopped before any point had a finite score."
        if self._is_of_tune:
            return "There is no winner: under at least one seed, every point raised or gave a score that is not finite."
        remedy = "Try lower learning rates or gradient clipping, and check the data for NaN."
        diverged = np.delete(self.diverged, list(self.invalid), axis=0)
        if diverged.all():
            return f"There is no winner: all {diverged.size} trials diverged. {remedy}"
        if diverged.any(axis=1).all():
            return f"There is no winner: every point diverged under at least one seed. {remedy}"
        return (
            "There is no winner: every point that halving kept diverged later. "
            "Try lower learning rates, or pass min_steps so that points are judged later."
        )

    @property
    def mean_scores(self) -> np.ndarray:
        return self._seeds.mean(self.scores)

    @property
    def is_judged(self) -> np.ndarray:
        """Whether each point has a mean score, or has diverged."""
        return np.isfinite(self.mean_scores) | self.diverged.any(axis=1)

    @property
    def _progress(self) -> np.ndarray:
        """For each point, the end of the last round that scored all of its seeds, or 0."""
        is_scored = ~np.isnan(self._round_scores).any(axis=2)
        return (is_scored * self._round_steps[:, None]).max(axis=0)

    @property
    def ranking(self) -> np.ndarray:
        """The points, best first. One that trained on ranks above one that halving cut."""
        costs = self.goal.cost(self.mean_scores)
        return np.lexsort((costs, -self._progress, np.isinf(costs), ~self.is_judged))

    @property
    def edges(self) -> dict[str, str]:
        """The names whose best value is at the `"low"` or `"high"` edge of their range."""
        if self._winner is None:
            return {}
        return Edges(self._ended, self.mean_scores).at(self._winner.index)

    def best_by(self, name: str, *others: str) -> dict[Any, GroupWinner]:
        """The best point for each value of a name, such as each method at its own best rate, best first.

        With several names, the keys are tuples. Points that lack a name are under None, and a list or an array
        becomes a tuple. A group in which no point has a finite score is left out.
        """
        names, means = (name, *others), self.mean_scores
        is_complete = self._progress == self._round_steps[-1]
        winners, spellings, edges = dict[Any, GroupWinner](), dict[Any, str](), Edges(self._ended, means)
        for point in self._best_of_groups(names):
            values = self._ended[point]
            key = _hashable([values.get(one) for one in names] if others else values.get(name))
            if spellings.setdefault(key, repr(key)) != repr(key):
                raise ValueError(
                    f"Two values of {', '.join(names)} are both {key!r} as keys of a dict, as 1 and 1.0 are. "
                    "If they mean the same, write them alike. Otherwise group the rows of to_dataframe()."
                )
            if key not in winners:  # Equal values may be distinct objects, as in two parts of a sum.
                score, sides = float(means[point]), edges.at(point, names)
                winners[key] = GroupWinner(point, values, score, bool(is_complete[point]), sides)
        return winners

    def _best_of_groups(self, names: Sequence[str]) -> list[int]:
        """For each combination of these names' values, its best point that has a finite score, best first."""
        if any(name not in self.space.names for name in names):
            raise ValueError(
                f"Choose from the space's names, {', '.join(self.space.names)}, not {list(names)}."
            )
        ranking = self.ranking
        ranking = ranking[np.isfinite(self.mean_scores[ranking])]
        groups = np.stack([codes(self._ended[name]) for name in names], axis=1)
        _, firsts = np.unique(groups[ranking], axis=0, return_index=True)
        return ranking[np.sort(firsts)].tolist()

    def intervals(self, level: float = 0.95) -> np.ndarray:
        """(points, 2). Student's interval for each point's mean score, or NaN without two finite scores for it."""
        return interval(self.scores, self._seeds, level)

    def lead(self, *points: Any, level: float = 0.95) -> Lead | None:
        """`lead(i, j)` is how far point `i` is ahead of point `j`, in the last round that scored both.

        `lead()` or `lead(level)` is the winner against the next point, or None without two seeds and two such points.
        All points see the same keys, so scores are compared in pairs, which is sharper than comparing `intervals`.
        """
        if len(points) == 1 and not isinstance(points[0], int | np.integer):
            level, points = points[0], ()
        if not points:
            return self._lead_of_winner(level)
        if len(points) != 2:
            raise ValueError(
                f"lead takes two points, as in lead(0, 3), or a level between 0 and 1, but got {list(points)}."
            )
        first, second = (_within("A point", point, len(self.space)) for point in points)
        if self.scores.shape[1] < 2:
            raise ValueError(
                "With one seed, a gap cannot be told from noise. Run the sweep with seeds=3 or more."
            )
        if lead := self._lead(first, second, level):
            return lead
        point = second if np.isfinite(self.mean_scores[first]) else first
        reason = "diverged" if self.diverged[point].any() else "was not run under every seed"
        if point in self.invalid:
            reason = "is invalid"
        raise ValueError(
            f"Point {point} {reason}, so it has no scores to compare. Choose another from ranking."
        )

    def _lead_of_winner(self, level: float) -> Lead | None:
        if self._winner is None or min(self.scores.shape) < 2:
            return None
        best = self._winner.index
        return self._lead(best, next(point for point in self.ranking[:2].tolist() if point != best), level)

    def _lead(self, first: int, second: int, level: float) -> Lead | None:
        pairs = self._round_scores[:, [first, second]].astype(float)
        pairs = pairs[~np.isnan(pairs).any(axis=(1, 2))]
        if not len(pairs) or not np.isfinite(pairs[-1]).all():
            return None
        gaps = self.goal.cost(pairs[-1, 1] - pairs[-1, 0])
        return Lead(second, float(self._seeds.mean(gaps)), *interval(gaps, self._seeds, level).tolist())

    def rows(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """With folds, the rows of the data that this column of `scores` trained on, and those that it held out."""
        if self._folds is None:
            raise ValueError("This sweep had no folds, so every trial trained on all the rows.")
        fold = _within("seed", seed, len(self._seeds)) % self._folds.count
        return self._folds.training(fold), self._folds.held_out(fold)

    def trial(self, i: int, seed: int = 0) -> Trial:
        """The values and key of point `i` under one seed. In a population, see `schedule` too."""
        seed = _within("seed", seed, len(self._seeds))
        return Trial(self.schedule(i)[-1][1], self._seeds.wrap(self._seeds.words[seed]))

    def run(self, i: int, seed: int = 0) -> Run:
        """Trains point `i` again under one seed, as far as it went, and returns the whole `Run` that `fit` would.

        Under DP-SGD with a secret key it draws new noise, and so spends privacy as any other run does.
        """
        i, seed = _within("i", i, len(self.space)), _within("seed", seed, len(self._seeds))
        if self._is_of_tune:
            raise ValueError(
                "A trial of tune is a call of your function. trial(i, seed) gives its values and its key."
            )
        if self._repeat is None:
            raise ValueError(
                "This result does not hold the functions that trained it. Call sweep again: with its "
                "checkpoint_dir, that trains nothing and gives a result that does."
            )
        if i in self.invalid:
            raise ValueError(f"Point {i} is invalid: {self.invalid[i]}")
        scored = self._round_steps[~np.isnan(self._round_scores[:, i, seed])]
        steps = int(scored[-1] if len(scored) else self._round_steps[-1])
        return self._repeat(ancestry(self.space, self.lineage, i, steps), seed, steps)

    def schedule(self, i: int) -> Changes:
        """The values that trained point `i`, through its ancestors, as (first step, values) pairs."""
        return changes_of(self.space, self.lineage, _within("i", i, len(self.space)), self._round_steps[-1])


def interval(samples: np.ndarray, seeds: Seeds, level: float) -> np.ndarray:
    """Student's interval for the mean over the last axis."""
    from scipy.special import stdtrit

    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level}.")
    count, samples = samples.shape[-1], np.where(np.isfinite(samples), samples, np.nan).astype(float)
    spread = samples.std(axis=-1, ddof=1, keepdims=True) if count > 1 else np.nan
    half = stdtrit(max(count - 1, 1), (1 + level) / 2) * spread / np.sqrt(count)
    return np.expand_dims(seeds.mean(samples), -1) + half * np.array([-1, 1])


def _hashable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    if isinstance(value, dict):
        value = list(value.items())
    if type(value) in (list, tuple):
        return tuple(map(_hashable, value))
    try:
        hash(value)
    except TypeError:
        return repr(value)
    return value


def _within(name: str, index: int, count: int) -> int:
    if not -count <= operator.index(index) < count:
        raise IndexError(f"{name} is {index}, but must be from 0 to {count - 1}.")
    return int(index) % count


def ancestry(
    space: Space, lineage: Sequence[Copy], member: int, until: int
) -> list[tuple[int, int, dict[str, Any]]]:
    """Who trained this member's weights before step `until`: each one's first step, index and values."""
    spans = []
    for copy in reversed(lineage):
        if copy.member == member and copy.step < until:
            spans.append((copy.step, member, dict(copy.hyperparams)))
            member, until = copy.donor, copy.step
    return [(0, member, space[member]), *reversed(spans)]


def changes_of(space: Space, lineage: Sequence[Copy], member: int, until: int) -> Changes:
    return [(step, values) for step, _, values in ancestry(space, lineage, member, until)]
