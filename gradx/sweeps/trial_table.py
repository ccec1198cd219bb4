"""How far each trial of a sweep has come, what it scored, and the few states that are still needed.

A state is one row of bytes, or is `Held` on the device. It is dropped as soon as enough points have beaten its own, so
memory follows what the strategy must keep and not the number of trials.
"""

import copy
import heapq
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradx.drivers.loop import FAILED, INTERRUPTED
from gradx.drivers.scoring import Goal, Scores
from gradx.sweeps.chunks import Chunk
from gradx.sweeps.seeds import Seeds
from gradx.sweeps.strategies import Cohort, Round

# A trial that has not ended is one that would be found interrupted.
RUNNING = INTERRUPTED
HISTORY = "history/"
ERRORS, _ERROR_BYTES = "errors", 500


class Job(NamedTuple):
    """At most one chunk of trials, all of one structure and at one step."""

    structure: int
    points: np.ndarray
    seeds: np.ndarray
    start: int


class Evaluation(NamedTuple):
    """A chunk's monitored `scores` and its `named` ones, which are NaN for the trials that have stopped."""

    scores: np.ndarray
    named: dict[str, np.ndarray]

    @classmethod
    def of(cls, scores: Scores, goal: Goal, is_running: np.ndarray) -> "Evaluation":
        def blanked(values: np.ndarray) -> np.ndarray:
            return np.where(np.expand_dims(is_running, tuple(range(2, values.ndim))), values, np.nan)

        if not isinstance(scores, dict):
            return cls(blanked(scores), {})
        named = {name: blanked(values) for name, values in scores.items()}
        monitored = goal.required_name({name: values[0, 0] for name, values in named.items()})
        return cls(named[monitored], named)


class Outcome(NamedTuple):
    """A job's trials at `step`, with leading axes (seeds, points). `costs` is None if it was halted.

    Attributes:
        state: From a seed's and a point's place in the job to that trial's state. `weights` is like it.
        error: What its one trial raised, if that was plain Python.
    """

    step: int
    curves: np.ndarray
    endings: np.ndarray
    ended_at: np.ndarray
    evaluations: dict[int, Evaluation]
    state: Callable[[int, int], Any]
    costs: Any = None
    scored_at: Any = None
    weights: Any = None
    error: str | None = None


class Candidate(NamedTuple):
    """The best seed of one point in one round, with the weights that it was scored on."""

    round: int
    point: int
    seed: int
    structure: int
    weights: np.ndarray


class TrialTable:
    """Workers may call `record` at once. Everything else happens while they are stopped.

    Attributes:
        evaluation_steps: The steps whose evaluations are kept. Each round's end is among them.
        columns: Arrays whose first axes are (points, seeds):
            "costs", by round: lower is better, NaN is not scored yet, and infinity has failed;
            "scored_at", by round: the step of the evaluation that gave the cost;
            "evaluations", by evaluation: the monitored score, and each named one under `HISTORY`;
            "reached": the step that the trial's chunk has come to;
            "endings" and "ended_at": its status and the step at which that was found, or `RUNNING` and the last step;
            "curves": the sum of the losses of each span of steps, over the length of a full span;
            `ERRORS`, once a trial has raised: the text, as padded bytes.
        states: By (point, seed), for trials that will train again.
        candidates: By point, for those whose other seeds are still to come.
        best: The best point of the latest round that has one.
    """

    def __init__(
        self,
        rounds: Sequence[Round],
        cohort: Cohort,
        seeds: Seeds,
        evaluation_steps: Sequence[int],
        curve_length: int,
        dtype: Any,
    ) -> None:
        shape = len(cohort.space), len(seeds)
        self.rounds, self.round, self.cohort, self.seeds = rounds, 0, cohort, seeds
        self.evaluation_steps = sorted({*evaluation_steps, *(one.stop for one in rounds)})
        self.columns: dict[str, np.ndarray] = {
            "costs": np.full((*shape, len(rounds)), np.nan, dtype),
            "scored_at": np.zeros((*shape, len(rounds)), np.int32),
            "evaluations": np.full((*shape, len(self.evaluation_steps)), np.nan, dtype),
            "reached": np.zeros(shape, np.int32),
            "endings": np.full(shape, RUNNING, np.int8),
            "ended_at": np.full(shape, rounds[-1].stop, np.int32),
            "curves": np.zeros((*shape, curve_length), dtype),
        }
        self.states: dict[tuple[int, int], Any] = {}
        self.candidates: dict[int, Candidate] = {}
        self.best: Candidate | None = None
        self._places = {step: place for place, step in enumerate(self.evaluation_steps)}
        self._leaders: list[tuple[float, int]] = []  # A heap, with the worst of them on top.
        self._lock = threading.Lock()

    @property
    def costs(self) -> np.ndarray:
        """Those of the current round."""
        return self.columns["costs"][..., self.round]

    @property
    def reached(self) -> np.ndarray:
        return self.columns["reached"]

    @property
    def endings(self) -> np.ndarray:
        return self.columns["endings"]

    @property
    def ended_at(self) -> np.ndarray:
        return self.columns["ended_at"]

    @property
    def curves(self) -> np.ndarray:
        return self.columns["curves"]

    @property
    def history(self) -> dict[str, np.ndarray]:
        named = list(self.columns.items())
        return {name.removeprefix(HISTORY): column for name, column in named if name.startswith(HISTORY)}

    def errors(self) -> dict[tuple[int, int], str]:
        """By (point, seed)."""
        if ERRORS not in self.columns:
            return {}
        texts = self.columns[ERRORS]
        return {
            (point, seed): bytes(texts[point, seed]).rstrip(b"\0").decode(errors="ignore")
            for point, seed in np.argwhere(self.endings == FAILED).tolist()
        }

    @property
    def has_only_errors(self) -> bool:
        return bool(np.isin(self.endings, (RUNNING, FAILED)).all())

    def mean_costs(self, round: int, points: Any = slice(None)) -> Any:
        return self.seeds.mean(self.columns["costs"][points, :, round])

    def unfinished(self) -> np.ndarray:
        live = self.cohort.live
        return live[np.isnan(self.costs[live]).any(axis=1)]

    def ranked(self) -> np.ndarray:
        """The points that have a finite mean cost in this round, best first."""
        means = self.mean_costs(self.round)
        return np.argsort(means, kind="stable")[: np.isfinite(means).sum()]

    def jobs(self, points: np.ndarray, chunks: Sequence[Chunk]) -> list[Job]:
        """What these points have left in this round: halted trials first, and a point's seeds together."""
        structures, jobs = self.cohort.structures[points], list[Job]()
        for structure in np.unique(structures).tolist():
            jobs += self._jobs(structure, points[structures == structure], chunks[structure])
        return sorted(jobs, key=lambda job: (-job.start, job.structure, job.points[0]))

    def _jobs(self, structure: int, points: np.ndarray, chunk: Chunk) -> Iterator[Job]:
        starts = np.where(np.isnan(self.costs[points]), self.reached[points], -1)
        for first in range(0, starts.shape[1], chunk.seeds):
            block = starts[:, first : first + chunk.seeds]
            patterns = block[:1] if (block == block[0]).all() else np.unique(block, axis=0)
            for pattern in patterns:
                alike = points[(block == pattern).all(axis=1)]
                for start in sorted(set(pattern.tolist()) - {-1}):
                    seeds = first + np.flatnonzero(pattern == start)
                    for offset in range(0, len(alike), chunk.points):
                        yield Job(structure, alike[offset : offset + chunk.points], seeds, start)

    # Recording

    def record(self, job: Job, outcome: Outcome) -> None:
        trials, real = (job.points[None, :], job.seeds[:, None]), np.s_[: len(job.seeds), : len(job.points)]
        with self._lock:
            for step, evaluation in outcome.evaluations.items():
                if (place := self._places.get(step)) is not None:
                    self.columns["evaluations"][*trials, place] = evaluation.scores[real]
                    for name, values in evaluation.named.items():
                        self._history(name, values.shape[2:])[*trials, place] = values[real]
            self.reached[trials], self.curves[trials] = outcome.step, outcome.curves[real]
            self.endings[trials], self.ended_at[trials] = outcome.endings[real], outcome.ended_at[real]
            if outcome.error is not None:
                text = outcome.error.encode(errors="replace")[:_ERROR_BYTES].ljust(_ERROR_BYTES, b"\0")
                self._errors()[trials] = np.frombuffer(text, np.uint8)
            if outcome.costs is not None:
                self.columns["scored_at"][*trials, self.round] = outcome.scored_at[real]
                self.costs[trials] = outcome.costs[real]
                self._offer_weights(job, outcome)
            if outcome.costs is None or self.rounds[self.round].keep:
                self._keep_states(job, outcome)
            elif job.start:
                for point in job.points.tolist():
                    self._drop(point, job.seeds.tolist())

    def _errors(self) -> np.ndarray:
        if ERRORS not in self.columns:
            self.columns[ERRORS] = np.zeros((*self.reached.shape, _ERROR_BYTES), np.uint8)
        return self.columns[ERRORS]

    def _history(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        like = self.columns["evaluations"]
        if HISTORY + name not in self.columns:
            self.columns[HISTORY + name] = np.full(like.shape + shape, np.nan, like.dtype)
        if (column := self.columns[HISTORY + name]).shape[3:] != shape:
            raise ValueError(
                f"The score {name!r} has shape {shape} in one trial and {column.shape[3:]} in another. "
                "Give it one shape, by padding it or by returning a summary."
            )
        return column

    def _keep_states(self, job: Job, outcome: Outcome) -> None:
        means = self.mean_costs(self.round, job.points)
        for place in np.argsort(means).tolist():
            point = int(job.points[place])
            if np.isnan(means[place]) or self._admit(point, means[place]):
                for row, seed in enumerate(job.seeds.tolist()):
                    self.states[point, seed] = outcome.state(row, place)

    def _admit(self, point: int, mean: float) -> bool:
        """Enters a fully scored point among the leaders, and drops the states of whoever is left out."""
        loser: int | None = point
        if np.isfinite(mean):
            heapq.heappush(self._leaders, (-mean, -point))
            is_over = len(self._leaders) > self.rounds[self.round].keep
            loser = -heapq.heappop(self._leaders)[1] if is_over else None
        if loser is not None:
            self._drop(loser, range(len(self.seeds)))
        return loser != point

    def _admit_scored(self, points: np.ndarray) -> None:
        for point, mean in zip(points.tolist(), self.mean_costs(self.round, points), strict=True):
            if not np.isnan(mean):
                self._admit(point, mean)

    def _drop(self, point: int, seeds: Any) -> None:
        for seed in seeds:
            self.states.pop((point, seed), None)

    def _offer_weights(self, job: Job, outcome: Outcome) -> None:
        costs = self.costs[job.points]
        means, best_seeds = self.seeds.mean(costs), np.nanargmin(costs, axis=1)
        rows = {seed: row for row, seed in enumerate(job.seeds.tolist())}

        def candidate(place: int) -> Candidate | None:
            """None if the best seed's weights were discarded before the study grew."""
            point, seed = int(job.points[place]), int(best_seeds[place])
            if seed not in rows:
                kept = self.candidates.get(point)
                return kept if kept and (kept.round, kept.seed) == (self.round, seed) else None
            return Candidate(self.round, point, seed, job.structure, outcome.weights(rows[seed], place))

        for place in np.flatnonzero(np.isnan(means) & ~np.isinf(costs).any(axis=1)).tolist():
            if best := candidate(place):
                self.candidates[best.point] = best
        place = int(np.argsort(means, kind="stable")[0])
        if np.isfinite(means[place]) and self._beats_the_best(self.round, int(job.points[place])):
            self.best = candidate(place) or self.best
        if self.candidates:
            for point in job.points[~np.isnan(means)].tolist():
                self.candidates.pop(point, None)

    def _beats_the_best(self, round: int, point: int) -> bool:
        def rank(round: int, point: int) -> tuple[int, float, int]:
            return -round, self.mean_costs(round, point), point

        return self.best is None or rank(round, point) < rank(*self.best[:2])

    # Between rounds

    def next_round(self, cohort: Cohort) -> "TrialTable":
        """A new table, so that Ctrl-C finds either this round's or the next's."""
        after = copy.copy(self)
        after.round, after.cohort, after.states = self.round + 1, cohort, dict(self.states)
        changing = "costs", "reached", "endings", "ended_at", "curves"
        after.columns = self.columns | {name: self.columns[name].copy() for name in changing}
        for _, member, donor, _ in cohort.lineage[len(self.cohort.lineage) :]:
            for name in ("endings", "ended_at", "curves"):
                after.columns[name][member] = self.columns[name][donor]
            for seed in range(len(self.seeds)):
                after.states[member, seed] = self.states[donor, seed]
        after.settle()
        return after

    def settle(self) -> None:
        """Begins a round in which a study that has grown may have scores already, and may lack states."""
        self.columns["costs"][self._is_out(), :, self.round :] = np.nan
        self._begin_round()

    def at_round(self, round: int, cohort: Cohort) -> "TrialTable":
        """A new table for a search, whose batches each go through the rounds. The other points keep their scores."""
        after, live = copy.copy(self), set(cohort.live.tolist())
        after.round, after.cohort = round, cohort
        after.states = {trial: state for trial, state in self.states.items() if trial[0] in live}
        after._begin_round()
        return after

    def head(self, count: int) -> "TrialTable":
        """A view of the first points, which include all that are live."""
        head, cohort = copy.copy(self), self.cohort
        if count < len(self.reached):
            head.columns = {name: column[:count] for name, column in self.columns.items()}
            head.cohort = Cohort(cohort.live, cohort.space.take(np.arange(count)), cohort.structures[:count])
        return head

    def _is_out(self) -> np.ndarray:
        is_out = np.ones(len(self.reached), bool)
        is_out[self.cohort.live] = False
        return is_out

    def _begin_round(self) -> None:
        if self.best and np.isnan(self.mean_costs(*self.best[:2])):
            self.best = None
        is_waiting = np.isnan(self.costs) & (self.reached > 0) & ~self._is_out()[:, None]
        for trial in map(tuple, np.argwhere(is_waiting).tolist()):
            if trial not in self.states:
                self.reached[trial], self.curves[trial] = 0, 0
        self._leaders = []
        self._admit_scored(self.cohort.live)

    # For a checkpoint, or for another process

    def export(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """The entries of these points as plain arrays."""
        with self._lock:
            wanted = set(points.tolist())
            states = {trial: np.asarray(row) for trial, row in self.states.items() if trial[0] in wanted}
            candidates = [one for point, one in self.candidates.items() if point in wanted]
            best = [self.best] if self.best else []
            return {
                "round": np.array(self.round),
                "points": points,
                **{name: column[points] for name, column in self.columns.items()},
                **pack_rows("states", list(states), list(states.values())),
                **pack_rows(
                    "candidates", [one[:4] for one in candidates], [one.weights for one in candidates]
                ),
                **pack_rows("best", [one[:4] for one in best], [one.weights for one in best]),
            }

    def absorb(self, entries: dict[str, np.ndarray]) -> None:
        """Takes over what `export` gave in this round, for points that are not finished here."""
        points = entries["points"]
        for name, values in entries.items():
            if name.startswith(HISTORY):
                self._history(name.removeprefix(HISTORY), values.shape[3:])
            if name == ERRORS:
                self._errors()
            if name in self.columns:
                self.columns[name][points] = values
        for point in points.tolist():
            self._drop(point, range(len(self.seeds)))
            self.candidates.pop(point, None)
        self.states.update(unpack_rows("states", entries))
        self.candidates.update(
            {label[1]: Candidate._make((*label, row)) for label, row in unpack_rows("candidates", entries)}
        )
        for label, row in unpack_rows("best", entries):
            if self._beats_the_best(*label[:2]):
                self.best = Candidate._make((*label, row))
        self._admit_scored(points)


def pack_rows(name: str, labels: list[Any], rows: list[np.ndarray]) -> dict[str, np.ndarray]:
    return {
        f"{name}/labels": np.array(labels, np.int64),
        f"{name}/sizes": np.array([len(row) for row in rows], np.int64),
        f"{name}/bytes": np.concatenate([np.zeros(0, np.uint8), *rows]),
    }


def unpack_rows(name: str, entries: dict[str, np.ndarray]) -> Iterator[tuple[Any, np.ndarray]]:
    sizes, data = entries[f"{name}/sizes"], entries[f"{name}/bytes"]
    for label, size, end in zip(entries[f"{name}/labels"].tolist(), sizes, np.cumsum(sizes), strict=True):
        yield tuple(label), data[end - size : end].copy()
