"""The books of a sweep: how far each trial has come, and the few states that are still needed.

A state is one row of bytes, or is `Held` on the device. It is dropped as soon as enough points have beaten its own, so
memory follows what the strategy must keep and not the number of trials.
"""

import copy
import heapq
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradx.sweeps.chunks import Chunk
from gradx.sweeps.programs import Job, Outcome
from gradx.sweeps.strategies import Cohort, Round

METRIC = "metrics/"


class Candidate(NamedTuple):
    """The best seed of one point in one round, with the weights that it was scored on."""

    round: int
    point: int
    seed: int
    structure: int
    weights: np.ndarray


class Ledger:
    """Workers may call `record` at once. Everything else happens while they are stopped.

    Attributes:
        evaluations: By round, point and seed. Lower is better, NaN is not scored yet, and infinity is diverged.
        metrics: Likewise, each named score as it came.
        reached: The step of each trial.
        states: By (point, seed), for trials that will train again.
        candidates: By point, for those whose other seeds are still to come.
        champion: The best point of the latest round that has one.
    """

    def __init__(
        self, rounds: Sequence[Round], cohort: Cohort, seeds: int, curve_length: int, dtype: Any
    ) -> None:
        shape = (len(cohort.space), seeds)
        self.rounds, self.round, self.cohort = rounds, 0, cohort
        self.evaluations = np.full((len(rounds), *shape), np.nan, dtype)
        self.metrics: dict[str, np.ndarray] = {}
        self.reached = np.zeros(shape, np.int64)
        self.curves = np.zeros((*shape, curve_length), dtype)
        self.states: dict[tuple[int, int], Any] = {}
        self.candidates: dict[int, Candidate] = {}
        self.champion: Candidate | None = None
        self._leaders: list[tuple[float, int]] = []  # A heap, with the worst of them on top.
        self._lock = threading.Lock()

    @property
    def scores(self) -> np.ndarray:
        return self.evaluations[self.round]

    def unfinished(self) -> np.ndarray:
        live = self.cohort.live
        return live[np.isnan(self.scores[live]).any(axis=1)]

    def ranked(self, round: int) -> np.ndarray:
        """The points that have a finite mean score in that round, best first."""
        means = self.evaluations[round].mean(axis=1, dtype=np.float64)
        return np.argsort(means, kind="stable")[: np.isfinite(means).sum()]

    def jobs(self, points: np.ndarray, chunks: Sequence[Chunk]) -> list[Job]:
        """What these points have left in this round: halted trials first, and a point's seeds together."""
        structures, jobs = self.cohort.structures[points], list[Job]()
        for structure in np.unique(structures).tolist():
            jobs += self._jobs(structure, points[structures == structure], chunks[structure])
        return sorted(jobs, key=lambda job: (-job.start, job.structure, job.points[0]))

    def _jobs(self, structure: int, points: np.ndarray, chunk: Chunk) -> Iterator[Job]:
        starts = np.where(np.isnan(self.scores[points]), self.reached[points], -1)
        for first in range(0, starts.shape[1], chunk.seeds):
            block = starts[:, first : first + chunk.seeds]
            patterns = block[:1] if (block == block[0]).all() else np.unique(block, axis=0)
            for pattern in patterns:
                alike = points[(block == pattern).all(axis=1)]
                for start in sorted(set(pattern.tolist()) - {-1}):
                    seeds = first + np.flatnonzero(pattern == start)
                    for offset in range(0, len(alike), chunk.points):
                        yield Job(structure, alike[offset : offset + chunk.points], seeds, start)

    def record(self, job: Job, outcome: Outcome) -> None:
        trials, real = (job.points[None, :], job.seeds[:, None]), np.s_[: len(job.seeds), : len(job.points)]
        with self._lock:
            self.reached[trials], self.curves[trials] = outcome.step, outcome.curves[real]
            if outcome.scores is not None:
                self.scores[trials] = outcome.scores[real]
                for name, values in outcome.metrics.items():
                    self._metric(name)[self.round][trials] = values[real]
                self._offer_weights(job, outcome)
            if outcome.scores is None or self.rounds[self.round].keep:
                self._keep_states(job, outcome)
            elif job.start:
                for point in job.points.tolist():
                    self._drop(point, job.seeds.tolist())

    def _metric(self, name: str) -> np.ndarray:
        if name not in self.metrics:
            self.metrics[name] = np.full_like(self.evaluations, np.nan)
        return self.metrics[name]

    def _keep_states(self, job: Job, outcome: Outcome) -> None:
        means = self.scores[job.points].mean(axis=1, dtype=np.float64)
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
            self._drop(loser, range(self.reached.shape[1]))
        return loser != point

    def _drop(self, point: int, seeds: Any) -> None:
        for seed in seeds:
            self.states.pop((point, seed), None)

    def _offer_weights(self, job: Job, outcome: Outcome) -> None:
        scores = self.scores[job.points]
        means, best_seeds = scores.mean(axis=1, dtype=np.float64), np.nanargmin(scores, axis=1)
        rows = {seed: row for row, seed in enumerate(job.seeds.tolist())}

        def candidate(place: int) -> Candidate | None:
            """None if the best seed's weights were let go before the study grew."""
            point, seed = int(job.points[place]), int(best_seeds[place])
            if seed not in rows:
                kept = self.candidates.get(point)
                return kept if kept and (kept.round, kept.seed) == (self.round, seed) else None
            return Candidate(self.round, point, seed, job.structure, outcome.weights(rows[seed], place))

        for place in np.flatnonzero(np.isnan(means) & ~np.isinf(scores).any(axis=1)).tolist():
            if best := candidate(place):
                self.candidates[best.point] = best
        place = int(np.argsort(means, kind="stable")[0])
        if np.isfinite(means[place]) and self._beats_champion(self.round, int(job.points[place])):
            self.champion = candidate(place) or self.champion
        if self.candidates:
            for point in job.points[~np.isnan(means)].tolist():
                self.candidates.pop(point, None)

    def _beats_champion(self, round: int, point: int) -> bool:
        def rank(round: int, point: int) -> tuple[int, float, int]:
            return -round, self.evaluations[round, point].mean(dtype=np.float64), point

        return self.champion is None or rank(round, point) < rank(*self.champion[:2])

    def next_round(self, cohort: Cohort) -> "Ledger":
        """A new ledger, so that Ctrl-C finds either this round's books or the next's."""
        after = copy.copy(self)
        after.round, after.cohort, after._leaders = self.round + 1, cohort, []
        after.states = dict(self.states)
        if copies := cohort.lineage[len(self.cohort.lineage) :]:
            after.curves = self.curves.copy()
            for _, member, donor, _ in copies:
                after.curves[member] = self.curves[donor]
                for seed in range(self.reached.shape[1]):
                    after.states[member, seed] = self.states[donor, seed]
        after.evaluations, after.reached = self.evaluations.copy(), self.reached.copy()
        after.settle()
        return after

    def settle(self) -> None:
        """Begins a round in which a study that has grown may have scores already, and may lack states."""
        live, out = self.cohort.live, np.ones(len(self.reached), bool)
        out[live] = False
        self.evaluations[self.round :, out] = np.nan
        if self.champion and np.isnan(self.evaluations[self.champion[:2]]).any():
            self.champion = None
        waiting = np.isnan(self.scores) & (self.reached > 0) & ~out[:, None]
        if lost := [trial for trial in map(tuple, np.argwhere(waiting).tolist()) if trial not in self.states]:
            trials, self.curves = tuple(np.transpose(lost)), self.curves.copy()
            self.reached[trials], self.curves[trials] = 0, 0
        self._leaders = []
        self._admit_scored(live)

    def export(self, points: np.ndarray) -> dict[str, np.ndarray]:
        """The entries of these points as plain arrays, for a checkpoint or for another process."""
        with self._lock:
            wanted = set(points.tolist())
            states = {trial: np.asarray(row) for trial, row in self.states.items() if trial[0] in wanted}
            candidates = [one for point, one in self.candidates.items() if point in wanted]
            champions = [self.champion] if self.champion else []
            return {
                "round": np.array(self.round),
                "points": points,
                "evaluations": self.evaluations[:, points],
                **{METRIC + name: values[:, points] for name, values in self.metrics.items()},
                "reached": self.reached[points],
                "curves": self.curves[points],
                **pack_rows("states", list(states), list(states.values())),
                **pack_rows(
                    "candidates", [one[:4] for one in candidates], [one.weights for one in candidates]
                ),
                **pack_rows("champion", [one[:4] for one in champions], [one.weights for one in champions]),
            }

    def absorb(self, entries: dict[str, np.ndarray]) -> None:
        """Takes over what `export` gave in this round, for points that are not finished here."""
        points = entries["points"]
        self.evaluations[:, points] = entries["evaluations"]
        for name in filter(lambda name: name.startswith(METRIC), entries):
            self._metric(name.removeprefix(METRIC))[:, points] = entries[name]
        self.reached[points], self.curves[points] = entries["reached"], entries["curves"]
        for point in points.tolist():
            self._drop(point, range(self.reached.shape[1]))
            self.candidates.pop(point, None)
        self.states.update(unpack_rows("states", entries))
        self.candidates.update(
            {label[1]: Candidate._make((*label, row)) for label, row in unpack_rows("candidates", entries)}
        )
        for label, row in unpack_rows("champion", entries):
            if self._beats_champion(*label[:2]):
                self.champion = Candidate._make((*label, row))
        self._admit_scored(points)

    def _admit_scored(self, points: np.ndarray) -> None:
        for point, mean in zip(
            points.tolist(), self.scores[points].mean(axis=1, dtype=np.float64), strict=True
        ):
            if not np.isnan(mean):
                self._admit(point, mean)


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
