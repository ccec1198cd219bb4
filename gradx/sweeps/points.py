"""The points of a sweep so far, their structures, and the programs that run them. A search adds to all three."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from gradx.sweeps.chunk_runner import ChunkRunner
from gradx.sweeps.chunks import Chunk
from gradx.sweeps.machines import Machine
from gradx.sweeps.pool import run_jobs
from gradx.sweeps.processes import from_first
from gradx.sweeps.repeating import repeated
from gradx.sweeps.spaces import Space, columns_at
from gradx.sweeps.strategies import Cohort, Round
from gradx.sweeps.structures import Structure, alike, find_structures
from gradx.sweeps.study import Study
from gradx.sweeps.traced_trial import TracedTrial
from gradx.sweeps.validity import check_each_name, invalid_together
from gradx.training.diagnosis import not_finite


class Points:
    """The points, grouped by the programs that they share.

    Attributes:
        study: A `Study`, or the `FunctionStudy` of `tune`, whose `FunctionPoints` make other trials and runners.
        threads: How many run the jobs. With 0, the caller's own does.
        space: The points as they began. The rows that a search has yet to choose are placeholders.
        size: How many rows of `space` are in use. The rest are spare, for the further points of a search with halving.
        tried: For each part that is a search, the fractions of the points that it has chosen.
        structure_of: Each point's structure, or -1 if it is invalid or not chosen yet.
        runners: One for each structure.
        invalid: The error of each point whose values do not go together.
    """

    # How many ordinary steps one of the study's is worth, for sizing chunks.
    work_in_a_step = 1

    def __init__(self, study: Any, space: Space, static: set[str], machine: Machine, saved: bool) -> None:
        self.searches = {number: part.search for number, part in enumerate(space.parts) if part.search}
        self.study, self.space, self.size = study, space, len(space)
        if self.searches:
            spare = sum(search.most_points - search.n for search in self.searches.values())
            searched = np.argmax(np.isin(space.part_of, list(self.searches)))
            self.space = space = space.take(np.r_[: len(space), np.full(spare, searched)])
        self.tried = {number: np.zeros((0, len(one.priors))) for number, one in self.searches.items()}
        self.structure_of, self.invalid = np.full(len(space), -1), dict[int, Exception]()
        self.structures: list[Structure[TracedTrial]] = []
        self.runners: list[ChunkRunner] = []
        self.threads = 2**31
        self._static, self._machine, self._saved, self._built = static, machine, saved, 0
        self._warned: set[str] = set()
        self._put = functools.cache(functools.partial(_put, study))

    def begin(self, tried: dict[int, np.ndarray]) -> None:
        """Adds the fixed points, and those that each search had `tried` or else begins with."""
        for number, search in self.searches.items():
            first = tried[number] if number in tried else search.next_batch(self.tried[number], np.zeros(0))
            self._fill(number, first[: search.most_points])
        self._group_new_points()
        if not self.structures:
            error = self.invalid[min(self.invalid)]
            error.add_note(
                f"No point of the space is valid. This is the error of {self.space[min(self.invalid)]}."
            )
            raise error
        self._check_data()

    def _check_data(self) -> None:
        """A run of no steps makes `fit`'s own check of missing values in the validation data."""
        study, first = self.study, int(self.structures[0].points[0])
        if study.validation and not_finite(study.validation.arrays):
            repeated(study, [(0, first, self.space[first])], seed=0, steps=0)

    @property
    def is_halved_search(self) -> bool:
        return any(search.has_halving for search in self.searches.values())

    @property
    def is_complete(self) -> bool:
        return all(len(self.tried[number]) == search.n for number, search in self.searches.items())

    def extend(self, scores: np.ndarray, counts: dict[int, int] | None = None) -> None:
        """Given each point's mean score, adds the next batch of each search, or that many points to some."""
        if counts is None:
            counts = {
                number: min(search.parallel, search.n - len(self.tried[number]))
                for number, search in self.searches.items()
            }
        for number, count in counts.items():
            if count > 0:
                choose = functools.partial(
                    self.searches[number].next_batch, *self._known(number, scores), count
                )
                self._fill(number, from_first(choose))
        self._group_new_points()

    @property
    def schedule(self) -> list[int]:
        """The steps at which trials are evaluated on the way."""
        is_read = any(structure.traced.learns_from_evaluations for structure in self.structures)
        return self.study.schedule if self.study.is_schedule_given or is_read else []

    def cohort(self) -> Cohort:
        return Cohort(np.flatnonzero(self.structure_of >= 0), self.space, self.structure_of.copy())

    def used_space(self) -> Space:
        return self.space if self.size == len(self.space) else self.space.take(np.arange(self.size))

    def chosen(self) -> np.ndarray:
        """The points that are not placeholders."""
        is_chosen = ~np.isin(self.space.part_of, list(self.searches))
        for number in self.searches:
            is_chosen[self.rows(number)] = True
        return np.flatnonzero(is_chosen)

    def rows(self, number: int) -> np.ndarray:
        """The points that this part's search has chosen."""
        return np.flatnonzero(self.space.part_of == number)[: len(self.tried[number])]

    def _known(self, number: int, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = scores[self.rows(number)]
        return self.tried[number], np.where(self.structure_of[self.rows(number)] < 0, np.inf, own)

    def _fill(self, number: int, fractions: np.ndarray) -> None:
        own = np.flatnonzero(self.space.part_of[: self.size] == number)
        spare = np.arange(self.size, self.size + len(self.tried[number]) + len(fractions) - len(own))
        for column in (*self.space.columns.values(), self.space.part_of):
            column[spare] = column[own[:1]]
        self.size += len(spare)
        rows = np.r_[own, spare][len(self.tried[number]) :][: len(fractions)]
        for name, values in columns_at(self.searches[number].priors, fractions).items():
            column = self.space[name]
            column[rows] = values if column.ndim == values.ndim else np.fromiter(values, object)
        self.tried[number] = np.vstack([self.tried[number], fractions])

    def _group_new_points(self) -> None:
        chosen = self.chosen()
        waiting = np.setdiff1d(chosen[self.structure_of[chosen] < 0], list(self.invalid))
        for number, structure in enumerate(self.structures):
            joining = alike(self.space, structure, waiting)
            self.structure_of[self._valid(joining, structure)] = number
            waiting = np.setdiff1d(waiting, joining)
        if not len(waiting):
            return
        self._machine, found = self._machine.after_tracing(lambda: self._find_structures(waiting))
        if not self.structures:  # Once a search is under way, what is invalid is only marked.
            self._check_first(found)
        for structure in found:
            if len(points := self._valid(structure.points, structure)):
                self.structures.append(replace(structure, points=points))
                self.structure_of[points] = len(self.structures) - 1

    def _find_structures(self, waiting: np.ndarray) -> list[Structure[Any]]:
        trace = functools.partial(TracedTrial, self.study)
        return find_structures(self.space, self._static, trace, waiting, self.invalid, self._warned)

    def _valid(self, points: np.ndarray, structure: Structure[Any]) -> np.ndarray:
        errors = invalid_together(self.study, self.space, points, structure.traced)
        self.invalid.update(errors)
        return np.setdiff1d(points, list(errors))

    def _check_first(self, structures: list[Structure[Any]]) -> None:
        check_each_name(self.study, self.space, structures)

    def _runner(self, trial: Any, chunk: Chunk, columns: int, holds_states: bool) -> Any:
        return ChunkRunner(trial, chunk, columns, len(self.structures), self._put, holds_states)

    def plan(self, rounds: Sequence[Round]) -> None:
        """Refuses a study that cannot fit, and sizes the chunks of the structures that have no program yet."""
        study, structures = self.study, self.structures[len(self.runners) :]
        if not structures:
            return
        seeds, points = len(study.seeds), rounds[0].points
        sizes = np.repeat(
            [one.traced.layout.bytes for one in structures], [len(one.points) for one in structures]
        )
        states = seeds * int(np.sort(sizes)[::-1][: rounds[0].keep].sum())
        table = len(self.space) * seeds * 16 * (study.curve_length + 2 * len(rounds) + len(self.schedule))
        # A save or an exchange copies the states, and a round replaces them while the last round's exist.
        kept = table + states * (3 if self._saved or jax.process_count() > 1 else 1)
        remedy = "Use fewer points or seeds, or a smaller model or chunk_size."
        if states:
            remedy = f"Its strategy keeps the state of {rounds[0].keep * seeds:,} trials. {remedy}"
        lengths = np.diff([0, *(one.stop for one in rounds)]).tolist()

        def load(structure: Structure[TracedTrial]) -> list[tuple[int, int]]:
            whole, work = points, [(one.points, n) for one, n in zip(rounds, lengths, strict=True)]
            if search := self.searches.get(part := self.space.part_of[structure.points[0]]):
                whole = int((self.structure_of[self.rows(part)] >= 0).sum())
                work = [(min(search.parallel, search.n), study.steps)] * -(-search.n // search.parallel)
            share = len(structure.points) / whole / jax.process_count()
            return [(math.ceil(round(size * share, 6)), n * self.work_in_a_step) for size, n in work]

        loads = [(structure.traced.footprint, load(structure)) for structure in structures]
        threads, chunks = self._machine.plan(loads, seeds, kept, remedy)
        self.threads = min(self.threads, threads)
        holds = self._machine.can_hold(len(self.space) * seeds * int(max(sizes)))
        self.runners += [
            self._runner(one.traced, chunk, math.ceil(work[0][0] / chunk.points), holds)
            for one, chunk, (_, work) in zip(structures, chunks, loads, strict=True)
        ]

    def build(self) -> None:
        """Compiles the programs that are new."""
        if builders := [build for runner in self.runners[self._built :] for build in runner.builders()]:
            run_jobs(lambda build: build(), builders, max(3, self.threads))
        self._built = len(self.runners)


def _put(study: Study, sharding: Any) -> Any:
    arrays = jax.device_put(study.dataset.arrays, sharding)
    is_same = study.scoring_data is study.dataset
    return arrays, arrays if is_same else jax.device_put(study.scoring_data.arrays, sharding)
