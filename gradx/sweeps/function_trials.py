"""The trials of `tune`: calls of a function, in compiled chunks or one at a time in plain Python."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.core.ranges import is_traced
from gradx.drivers import scoring
from gradx.drivers.leaves import Flat, at_least_float32
from gradx.drivers.loop import DIVERGED, FAILED, FINISHED, TrainState
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.scoring import Goal, Scores
from gradx.sweeps.chunks import Chunk
from gradx.sweeps.memory import Footprint
from gradx.sweeps.seeds import Seeds
from gradx.sweeps.spaces import Space
from gradx.sweeps.traced_function import TracedFunction, caller
from gradx.sweeps.trial_table import Evaluation, Job, Outcome, TrialTable

# If the trials of this many points all raise before any returns, the fault is not in their values.
_FIRST_POINTS = 5
_NO_WEIGHTS = Weights(None, None, {})


@dataclass(frozen=True, eq=False)
class FunctionStudy:
    """What `tune` was asked for. To the scheduler it is a `Study` of one step, with no curves."""

    fn: Callable[..., Any]
    takes_key: bool
    seeds: Seeds
    goal: Goal

    driver, unit, score_dtype = "tune", "call", np.float64
    steps, curve_stride, curve_length = 1, 1, 0
    folds, validation, is_schedule_given, training_rows = None, None, False, 0

    def settings(self) -> dict[str, Any]:
        return {
            **{"steps": self.steps, "counting in epochs": False, "folds": None, "patience": None},
            **vars(self.goal),
            "seeds": self.seeds.count,
            "key": list(self.seeds.key_words(0)) if self.takes_key else None,
        }

    def call(self, words: Any, point: dict[str, Any]) -> Any:
        return caller(self.fn, self.seeds, self.takes_key)(words, point)

    def scores(self, result: Any) -> Scores:
        scores = scoring.checked(result, "fn")
        self.goal.required(scores)
        return scores


class FunctionTrial:
    """One structure of `tune`. As a `TracedTrial`, it has a state and weights that hold nothing.

    Attributes:
        function: None if it runs as plain Python.
        known: The scores of trials, by (point, seed), that finding out whether it traces has already given.
    """

    learns_from_evaluations, secret = False, None
    state = TrainState(None, _NO_WEIGHTS, None)
    layout = Flat(state)
    skeleton = Skeleton(jax.tree.structure(None), (), None, ())

    def __init__(self, study: FunctionStudy, function: TracedFunction | None = None) -> None:
        self.study, self.function = study, function
        self.known: dict[tuple[int, int], Scores] = {}
        self.values = function.values if function else {}
        self.functions = function.functions if function else []
        self.footprint = function.footprint if function else Footprint(1, 1, alone=True)

    def weights_of(self, row: np.ndarray) -> Weights:
        return _NO_WEIGHTS

    def model_parts(self, weights: Weights, point: dict[str, Any]) -> tuple[Weights, Skeleton]:
        return weights, self.skeleton


class NotTraced(Exception):
    """The function returned `scores` that owe nothing to JAX."""

    def __init__(self, scores: Scores) -> None:
        self.scores = scores


def traced_trial(study: FunctionStudy, point: dict[str, Any], values: dict[str, Any]) -> FunctionTrial:
    concrete: list[Scores] = []

    def call(words: Any, point: dict[str, Any]) -> Scores:
        scores = study.scores(study.call(words, point))
        if is_traced(scores):
            return jax.tree.map(at_least_float32, scores)
        concrete.append(scores)
        return None

    function = TracedFunction(call, study.seeds, point, values)
    if not concrete:
        return FunctionTrial(study, function)
    # A function that met a tracer may have caught the error, and returned something in place of its score.
    has_met_jax = values or len(function.traced.program.jaxpr.eqns) > study.takes_key
    raise NotTraced(None if has_met_jax else concrete[0])


class FunctionRunner:
    """Runs the jobs of one structure of `tune`, as a `ChunkRunner` does those of a sweep."""

    def __init__(self, trial: FunctionTrial, chunk: Chunk, first_errors: list[Exception]) -> None:
        self.trial, self.chunk, self._first_errors = trial, chunk, first_errors
        self._compiled: Any = None

    def builders(self) -> list[Callable[[], None]]:
        def build() -> None:
            assert self.trial.function is not None
            self._compiled = self.trial.function.compiled(self.chunk)

        return [build] if self.trial.function else []

    def scores(self, space: Space, points: np.ndarray, seeds: np.ndarray) -> Scores:
        """Those of compiled trials, by (seed, point)."""
        assert self.trial.function is not None
        return self.trial.function.results.unflatten(self._compiled(space, points, seeds))

    def run(
        self, job: Job, stop: int, table: TrialTable, halt: threading.Event, advanced: Callable[[int], None]
    ) -> Outcome:
        goal, shape, error = self.trial.study.goal, (len(job.seeds), len(job.points)), None
        if self.trial.function:
            scores = self.scores(table.cohort.space, job.points, job.seeds)
        else:
            scores, error = self._call(int(job.points[0]), int(job.seeds[0]), table)
            scores = jax.tree.map(lambda score: np.array(score, float)[None, None], scores)
        evaluation = Evaluation.of(scores, goal, np.ones(shape, bool))
        is_finite = np.isfinite(evaluation.scores)
        advanced(is_finite.size)
        return Outcome(
            stop,
            curves=np.zeros((*shape, 0)),
            endings=np.where(is_finite, FINISHED, DIVERGED if error is None else FAILED),
            ended_at=np.full(shape, stop),
            evaluations={stop: evaluation},
            state=_empty_row,
            costs=np.where(is_finite, goal.cost(evaluation.scores), np.inf),
            scored_at=np.full(shape, stop),
            weights=_empty_row,
            error=error,
        )

    def _call(self, point: int, seed: int, table: TrialTable) -> tuple[Scores, str | None]:
        """A plain trial's scores, or NaN and the error that it raised."""
        study, values = self.trial.study, table.cohort.space[point]
        if (point, seed) in self.trial.known:
            return self.trial.known.pop((point, seed)), None
        try:
            result = study.call(study.seeds.words[seed], values)
        except Exception as error:
            if table.has_only_errors:
                error.add_note(f"tune called fn with {values}.")
                self._raise_if_all_fail(error, table)
            return np.nan, f"{type(error).__name__}: {error}"
        self._first_errors.clear()
        return study.scores(result), None

    def _raise_if_all_fail(self, error: Exception, table: TrialTable) -> None:
        errors = self._first_errors
        errors.append(error)
        if len(errors) == min(_FIRST_POINTS, len(table.reached)) * len(table.seeds):
            errors[0].add_note(f"Each of the first {len(errors)} trials raised an error. This is the first.")
            raise errors[0] from errors[0].__cause__  # The last error is no part of its story.


def _empty_row(seed: int, point: int) -> np.ndarray:
    return np.zeros(0, np.uint8)
