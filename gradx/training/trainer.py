"""What `fit` does between compiled stretches: evaluate, report, save, and decide whether to go on."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import Stage
from gradx.drivers.folder import Folder
from gradx.drivers.guards import skipped_all, survives_bad_steps
from gradx.drivers.leaves import Flat
from gradx.drivers.models import Weights, fresh
from gradx.drivers.objective import Carry, Objective, real_scalar
from gradx.drivers.progress import Bar, Pace, keeping_work
from gradx.training.evaluation import EarlyStopping, weights_of, with_evaluation
from gradx.training.logbook import Logbook
from gradx.training.loops import Loop, last_finite
from gradx.training.run import Best, Ending, FitState, Report, Run

ENDLESS = 2**31 - 1


class Periods(NamedTuple):
    evaluate: int | None
    callback: int | None
    checkpoint: int | None


@dataclass(frozen=True, eq=False)
class Plan:
    """What to train, and what to do on the way."""

    objective: Objective
    tx: Stage
    periods: Periods
    evaluate: Callable[..., Any] | None
    stopping: EarlyStopping | None
    callback: Callable[[Report], Any] | None

    def score(self, weights: Weights) -> float:
        assert self.evaluate is not None
        return float(real_scalar("evaluate", self.objective.score(self.evaluate, weights), kind=jnp.number))


class Scored(NamedTuple):
    """The last evaluation and its weights, by which a folder knows `evaluate` again."""

    evaluation: Any
    weights: Weights


class Point(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C never finds it half updated."""

    step: int
    carry: Carry
    best: Best | None
    scored: Scored | None = None


class Trainer:
    def __init__(self, plan: Plan, loop: Loop, at: Point, record: Any) -> None:
        self.plan, self.loop, self.first = plan, loop, at
        self.at = at
        self.folder: Folder | None = None
        self._strict = not survives_bad_steps(at.carry.opt_state)
        self.refreshes = plan.objective.has_stale_statistics(at.carry, plan.tx)
        empty = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), record)
        self.history = Logbook(at.step, *(empty or (np.zeros(0, np.float32), None)))
        self._saved = self._reported = at.step
        self._evaluated: tuple[int, Weights] | None = None
        self._last_evaluation: dict[int, float] = {}

    def resume(self, at: Point, history: Logbook) -> None:
        self.at, self.history = at, history
        self._saved = self._reported = at.step

    def train(self, end: int, progress: bool | None) -> Run:
        first = self.first.step
        with keeping_work("fit", self._save, lambda: self._result("interrupted", self.at.best)):
            with Bar("fit", None if end == ENDLESS else end - first, self.at.step - first, progress) as bar:
                status = self._train(end, bar)
            best = self._evaluate_the_end(status)
        run = self._result(
            "all skipped" if status != "diverged" and self._learned_nothing() else status, best
        )
        with keeping_work("fit", lambda: None, lambda: run):
            self._save()
        return run

    def _train(self, end: int, bar: Bar) -> Ending:
        pace, periods, stopping = Pace(), self.plan.periods, self.plan.stopping
        self._evaluate_if_due()  # A save may have come between a step and its evaluation.
        while self.at.step < end:
            start, carry, best, _ = self.at
            if stopping and stopping.is_due(best):
                return "stopped early"
            stop = min(end, start + pace.steps, *(start - start % n + n for n in periods if n))
            began = time.perf_counter()
            stretch = self.loop.advance(carry, start, stop)
            if stretch is None:
                return "finished" if end == ENDLESS else "out of data"
            pace.observe(len(stretch.losses), time.perf_counter() - began)
            failed = not stretch.finite_params or (self._strict and not np.isfinite(stretch.losses).all())
            if failed:
                stretch = last_finite(self.loop, carry, start, stretch, self._strict)
            step = start + len(stretch.losses)
            self.history.add(stretch.losses, stretch.metrics)
            self.at = self.at._replace(step=step, carry=stretch.carry)
            if failed:
                return "diverged"
            self._evaluate_if_due()
            bar.show(step - self.first.step, loss=float(stretch.losses[-1]))
            if self._report(last=step == end) and step < end:
                return "stopped early"
            every = periods.checkpoint
            if (
                self.folder
                and step < end
                and (step % every == 0 if every else self.folder.seconds_left() <= 0)
            ):
                self._save()
        return "finished"

    def _evaluate_if_due(self) -> None:
        (step, carry, best, scored), every = self.at, self.plan.periods.evaluate
        if (
            not every
            or step % every
            or step == self.first.step
            or self.history.evaluation_at(step) is not None
        ):
            return
        weights = self._weights()
        evaluation = self.plan.score(weights)
        if self.plan.stopping and best:
            best = self.plan.stopping.after(best, evaluation, step, weights)
        if "check_every" in self.plan.tx.needs:
            carry = carry._replace(opt_state=with_evaluation(carry.opt_state, evaluation))
        self.at = Point(step, carry, best, scored and Scored(np.float64(evaluation), weights))
        self.history.add_evaluation(step, evaluation)

    def _evaluate_the_end(self, status: Ending) -> Best | None:
        """This evaluation is the result's alone. It is never saved, so that a longer run equals an unbroken one."""
        (step, _, best, _), plan = self.at, self.plan
        is_wanted = plan.evaluate and (not plan.periods.evaluate or (plan.stopping and status != "diverged"))
        if not is_wanted or step == self.first.step or self.history.evaluation_at(step) is not None:
            return best
        evaluation = plan.score(self._weights())
        self._last_evaluation = {step: evaluation}
        return (
            plan.stopping.after(best, evaluation, step, self._weights()) if plan.stopping and best else best
        )

    def _learned_nothing(self) -> bool:
        steps = self.at.step - self.first.step
        if self._strict or not steps:
            return False
        skipped = skipped_all(self.first.carry.opt_state, self.at.carry.opt_state, steps)
        return bool(skipped) or not np.isfinite(self.history.until(self.at.step)["losses"]).any()

    def _report(self, last: bool) -> bool:
        """Calls the callback if it is due, and returns whether it asked to stop."""
        step, every = self.at.step, self.plan.periods.callback
        if self.plan.callback is None or not every or (step % every and not last):
            return False
        loss, metrics = self.history.recent_means(step - self._reported)
        self._reported = step
        model = self.plan.objective.model(self.at.carry.weights)
        evaluation = self.history.evaluation_at(step)
        answer = self.plan.callback(Report(step, loss, metrics, evaluation, model, self._state()))
        # Loggers return all sorts of things; only a truth value is a request.
        return (isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_) and bool(answer)

    def _weights(self) -> Weights:
        """The weights to evaluate at this step."""
        step = self.at.step
        if self._evaluated is None or self._evaluated[0] != step:
            weights = self.at.carry.to_evaluate(self.plan.tx)
            self._evaluated = step, self.loop.refresh(weights, step) if self.refreshes and step else weights
        return self._evaluated[1]

    def _state(self) -> FitState:
        step, carry, best, _ = self.at
        return FitState(np.int32(step), carry.opt_state, fresh(carry.model_state), best)

    def _result(self, status: Ending, best: Best | None) -> Run:
        best = best if best is not None and best.step >= 0 else None
        weights, model = weights_of(best) if best else self._weights(), self.plan.objective.model
        return Run(
            params=model(self.at.carry.weights),
            state=self._state(),
            eval_params=model(weights, inference=True),
            model_state=fresh(weights.model_state),
            status=status,
            best_step=int(best.step) if best else None,
            best_evaluation=float(best.evaluation) if best else None,
            **self.history.until(self.at.step, self._last_evaluation),
        )

    def snapshot(self) -> dict[str, Any]:
        return {**self.at._asdict(), "step": np.int64(self.at.step), **self.history.until(self.at.step)}

    def _save(self) -> None:
        if self.folder and self._saved != self.at.step:
            snapshot = self.snapshot()
            layout = Flat(snapshot)
            leaves = enumerate(zip(layout.names, layout.flatten(snapshot), strict=True))
            self.folder.save({f"{index} {name}": np.asarray(leaf) for index, (name, leaf) in leaves})
            self._saved = self.at.step
