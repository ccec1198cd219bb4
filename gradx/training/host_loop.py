"""Plain `fit`: compiled stretches of steps, and between them whatever needs the host.

A stretch's bounds are traced, so one program serves them all. None gives up the state that it starts from, so a
stretch can be run again to find the step at which it went wrong.
"""

import time
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from gradx.core.ranges import is_traced
from gradx.drivers import cache, scoring
from gradx.drivers.leaves import host_array, is_on_the_host, size_in_bytes
from gradx.drivers.loop import (
    ALL_SKIPPED,
    DIVERGED,
    FINISHED,
    INTERRUPTED,
    OUT_OF_DATA,
    STOPPED_EARLY,
    Best,
    History,
    TrainState,
    has_diverged,
    joined,
    recent_means,
    relapse_in,
    rise_in,
)
from gradx.drivers.models import Weights
from gradx.drivers.problem import Problem, weights_to_use
from gradx.drivers.progress import FIRST_LENGTH, Bar, keeping_work, next_length
from gradx.drivers.scoring import Scores
from gradx.training import diagnosis
from gradx.training.diagnosis import Batch
from gradx.training.run import FitState, Report, Run, metrics_and_readings, stacked

# The last step of a run that goes on until its iterable ends.
ENDLESS = 2**31 - 1
# NumPy checks weights of this size for divergence in a few milliseconds, which is not worth compiling a program for.
_CHECKED_IN_NUMPY_BYTES = 2**26


class TracedScores(Exception):
    """`evaluate` alone reads a value that an outer `vmap` or `grad` is tracing."""


class Stepper(Protocol):
    """Takes compiled steps, on arrays or on an iterable's batches."""

    def prepare(self, state: TrainState) -> History:
        """The shapes of what a step records. A bad loss has failed by now, before anything is compiled."""

    def advance(self, state: TrainState, stop: int) -> tuple[TrainState, History] | None:
        """The state at `stop` or short of it, and the steps' history; or None without data."""

    def batch_at(self, step: int) -> Batch | None:
        """The batch of a step that was taken or tried, or of the first, if it can still be had."""

    def refresh(self, weights: Weights, step: int) -> Weights:
        """`weights`, with statistics gathered at their own params."""

    def skip(self, steps: int) -> None:
        """Passes over the batches of steps that a checkpoint already holds."""

    def close(self) -> None: ...


class Checkpointer(Protocol):
    """Saves a `HostLoop`. It stops the loop every so many steps, if `every` is given."""

    every: int | None

    def after_stretch(self) -> None:
        """The loop has taken some steps, made any evaluation and report that were due, and is going on."""

    def save(self, status: int) -> None:
        """The loop has ended so."""


class HostLoop:
    """The loop of a plain `fit`.

    Attributes:
        validate: `Problem.validate`, compiled, if there is validation data.
        state: Where the run stands. It is replaced in one assignment, so that Ctrl-C never finds it half updated.
        stretches: The history since `first`, in pieces. After Ctrl-C it may reach further than `state`.
        evaluations: The scores of the schedule's evaluations, by step.
    """

    def __init__(
        self,
        problem: Problem,
        stepper: Stepper,
        state: TrainState,
        end: int,
        callback: Callable[[Report], Any] | None,
        callback_every: int | None,
    ) -> None:
        self.problem, self.stepper, self.first, self.state, self.end = problem, stepper, state, state, end
        self.validate: Callable[[Weights, int], Scores] | None = None
        self.checkpointer: Checkpointer | None = None
        self.evaluations: dict[int, Scores] = {}
        self.stretches = [History(np.zeros(0, np.float32), None, {})]
        if state.step < end:
            record = stepper.prepare(state)
            self.stretches = [jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), record)]
        self._callback, self._callback_every = callback, callback_every
        self._checks_in_numpy = (
            is_on_the_host(state.weights) and size_in_bytes(state.weights) < _CHECKED_IN_NUMPY_BYTES
        )
        self._reported = state.step
        self._scored: tuple[int, Weights] | None = None
        # An evaluation of the end that is not on the schedule is the result's alone, so that a run which is
        # continued equals an unbroken one.
        self.end_evaluation: dict[int, Scores] = {}
        self._end_best: Best | None = None
        self.diagnosis: str | None = None

    def resume(self, state: TrainState, history: History, evaluations: dict[int, Scores]) -> None:
        self.state, self.stretches, self.evaluations, self._reported = (
            state,
            [history],
            evaluations,
            state.step,
        )

    def run(self, progress: bool | None) -> Run:
        first = self.first.step
        total = None if self.end == ENDLESS else self.end - first
        with keeping_work(
            "fit", lambda: self._save(INTERRUPTED), lambda: self.result(self.state, INTERRUPTED)
        ):
            with Bar("fit", total, self.state.step - first, progress) as bar:
                cause = self._train(bar)
            status = self.problem.status(
                self.first, self.state, cause == DIVERGED, self.state.step == self.end
            )
            status = cause if status == FINISHED else status
            self.diagnosis = self._diagnose(status)
            self._evaluate_the_end(status == DIVERGED)
            if status != DIVERGED and self._reported < self.state.step:
                self._report()
        run = self.result(self.state, status)
        with keeping_work("fit", lambda: None, lambda: run):
            self._save(status)
        return run

    def _train(self, bar: Bar) -> int:
        """Trains until the end or the end of patience, or else says what got in the way."""
        length = FIRST_LENGTH
        # The schedule may begin at step 0, and a save may have come between a step and its evaluation.
        if self._evaluate_if_due() and self._report():
            return STOPPED_EARLY
        while self.state.step < self.end and self.problem.has_patience_left(self.state):
            before, began = self.state, time.perf_counter()
            stretch = self.stepper.advance(before, min(before.step + length, self._next_stop(before.step)))
            if stretch is None:
                return FINISHED if self.end == ENDLESS else OUT_OF_DATA
            state, history = stretch
            length = next_length(length, len(history.losses), time.perf_counter() - began)
            if diverged := self._has_diverged(before, state, history):
                state, history = self._last_finite(before, history)
            self.stretches.append(history)
            self.state = state
            del before, stretch
            if diverged:
                return DIVERGED
            was_evaluated = self._evaluate_if_due()
            bar.show(state.step - self.first.step, loss=float(history.losses[-1]))
            if state.step == self.end:
                break
            is_report_due = self._callback_every and state.step % self._callback_every == 0
            if (was_evaluated or is_report_due) and self._report():
                return STOPPED_EARLY
            if self.checkpointer:
                self.checkpointer.after_stretch()
        return FINISHED

    def _next_stop(self, step: int) -> int:
        periods = self._callback_every, self.checkpointer.every if self.checkpointer else None
        stops = [step - step % period + period for period in periods if period]
        return int(min(self.end, self.problem.next_evaluation(step + 1), *stops))

    def _has_diverged(self, before: TrainState, after: TrainState, history: History) -> bool:
        old = TrainState(None, before.weights._replace(params=None), None).without_classes()
        new = TrainState(None, after.weights, None, None, after.saw_finite_loss).without_classes()
        arguments = old, new, np.abs(history.losses).max()
        if self._checks_in_numpy:
            return bool(has_diverged(*jax.tree.map(host_array, arguments)))
        return bool(cache.jitted(has_diverged, like=arguments)(*arguments))

    def _last_finite(self, start: TrainState, failed: History) -> tuple[TrainState, History]:
        """The longest beginning of a failed stretch that does not diverge."""
        good = start, failed.head(0)
        low, high = 0, len(failed.losses) - 1
        if start.saw_finite_loss is None and not np.isfinite(failed.losses).all():
            high = int(np.argmin(np.isfinite(failed.losses)))
        # Params usually fail on the step before the loss does, so bisection starts with those two.
        guesses = [high - 1, high]
        while low < high:
            length = guesses.pop() if guesses else (low + high + 1) // 2
            stretch = self.stepper.advance(start, start.step + length)
            assert stretch is not None
            if self._has_diverged(start, *stretch):
                high = length - 1
            else:
                low, good = length, stretch
        return good

    def weights_to_score(self, state: TrainState) -> Weights:
        if self._scored is None or self._scored[0] != state.step:
            self._scored = state.step, self.problem.weights_to_score(state, self._refresh)
        return self._scored[1]

    def _refresh(self, weights: Weights, step: int) -> Weights:
        return self.stepper.refresh(weights, step) if step else weights

    def scores(self, weights: Weights, step: int) -> Scores:
        """An evaluation, as Python floats and NumPy arrays."""
        validated = self.validate(weights, step) if self.validate else None
        if is_traced(scores := self.problem.evaluate(weights, validated)):
            raise TracedScores
        return jax.tree.map(lambda score: np.array(score, float) if np.ndim(score) else float(score), scores)

    def _evaluate(self) -> tuple[TrainState, Scores]:
        weights = self.weights_to_score(self.state)
        scores = self.scores(weights, self.state.step)
        scoring.require_alike(scores, next(iter(self.evaluations.values()), scores))
        return self.problem.after_evaluation(self.state, weights, scores), scores

    def _evaluate_if_due(self) -> bool:
        step = self.state.step
        was_an_earlier_run_s = 0 < step == self.first.step
        if self.problem.next_evaluation(step) != step or step in self.evaluations or was_an_earlier_run_s:
            return False
        self.state, self.evaluations[step] = self._evaluate()
        return True

    def _evaluate_the_end(self, diverged: bool) -> None:
        step, can_evaluate = self.state.step, self.validate or self.problem.evaluate_fn
        is_new = step != self.first.step and step not in self.evaluations
        if can_evaluate and is_new and self.problem.evaluates_the_end(diverged):
            state, scores = self._evaluate()
            self._end_best, self.end_evaluation = state.best, {step: scores}

    def _report(self) -> bool:
        """Calls the callback, and returns whether it asked to stop."""
        if self._callback is None:
            return False
        state = self.state
        means = recent_means(self.stretches, state.step - self._reported)
        self._reported = state.step
        report = Report(
            state.step,
            float(means.losses),
            metrics_and_readings(means),
            self.end_evaluation.get(state.step, self.evaluations.get(state.step)),
            self.problem.skeleton.model(state.weights),
            FitState.of(state),
        )
        return asks_to_stop(self._callback(report))

    def _diagnose(self, status: int) -> str | None:
        if self.problem.is_private:  # A diagnosis would show single rows.
            return None
        history = self.history(self.state.step)
        if status in (DIVERGED, ALL_SKIPPED):
            return diagnosis.of_a_failure(
                self.problem, self.first, self.state, history, self.stepper.batch_at, status
            )
        if rise_in(history.losses) or relapse_in(history.losses):
            return diagnosis.of_a_rise(self.problem, self.first, self.state, history, self.stepper.batch_at)
        return None

    def history(self, until: int) -> History:
        self.stretches = [joined(self.stretches)]
        return self.stretches[0].head(until - self.first.step)

    def best_at(self, state: TrainState) -> Best | None:
        """The best evaluation that the result at this state tells of, if there is one."""
        best = self._end_best if state.step in self.end_evaluation else state.best
        return best if best is not None and best.step >= 0 else None

    def weights_to_use(self, state: TrainState) -> Weights:
        return weights_to_use(self.best_at(state), lambda: self.weights_to_score(state))

    def result(self, state: TrainState, status: int) -> Run:
        """The run as far as this state."""
        history = self.history(state.step)
        made = {
            step: one for step, one in (self.evaluations | self.end_evaluation).items() if step <= state.step
        }
        best = self.best_at(state)
        return Run.of(
            self.problem,
            state,
            self.weights_to_use(state),
            history,
            evaluations=stacked(list(made.values()), history.losses.dtype),
            evaluation_steps=np.array(list(made), np.int64),
            first_step=self.first.step,
            ending=status,
            best_step=int(best.step) if best else None,
            best_evaluation=float(best.evaluation) if best else None,
            diagnosis=self.diagnosis if state is self.state else None,
        )

    def _save(self, status: int) -> None:
        if self.checkpointer:
            self.checkpointer.save(status)


def asks_to_stop(answer: Any) -> bool:
    """Loggers return all sorts of things, so only a truth value is a callback's request."""
    is_truth_value = isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_
    return is_truth_value and bool(answer)
