"""What `fit` does between compiled stretches: evaluate, report, save, and decide whether to go on."""

import time

import jax
import numpy as np

from gradx.drivers.guards import skipped_all, survives_bad_steps
from gradx.drivers.models import Weights, fresh
from gradx.drivers.progress import Bar, Pace, keeping_work
from gradx.drivers.scoring import Scores
from gradx.training import snapshots
from gradx.training.diagnosis import Failure, of_a_finite_run
from gradx.training.evaluation import weights_of, with_evaluation
from gradx.training.logbook import Log, Logbook, with_readings
from gradx.training.loops import Loop, Stretch, last_finite
from gradx.training.plan import ENDLESS, Plan, Point, Scored
from gradx.training.rises import rise_in
from gradx.training.run import ENDINGS, Best, Ending, FitState, Report, Run

# Without evaluations, the best snapshot is the one with the lowest mean loss over this many steps before it.
_RECENT_STEPS = 20


class Trainer:
    def __init__(self, plan: Plan, loop: Loop, at: Point, record: Log | None, key: jax.Array) -> None:
        self.plan, self.loop, self.first, self._key = plan, loop, at, key
        self.at = at
        self.keeper: snapshots.Keeper | None = None
        self._strict = not survives_bad_steps(at.carry.opt_state)
        self.refreshes = plan.objective.has_stale_statistics(at.carry, plan.tx)
        empty = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), record)
        self.history = Logbook(at.step, empty or Log(np.zeros(0, np.float32), None, {}))
        self._reported = at.step
        self._evaluated: tuple[int, Weights] | None = None
        self._last_evaluation: dict[int, Scores] = {}
        self._last_best: Best | None = None
        self._diagnosis: str | None = None
        self._ranks_by_loss = not plan.periods.evaluate

    def resume(self, at: Point, history: Logbook) -> None:
        self.at, self.history, self._reported = at, history, at.step

    def train(self, end: int, progress: bool | None) -> Run:
        first, total = self.first.step, None if end == ENDLESS else end - self.first.step
        with keeping_work(
            "fit", lambda: self._save("interrupted"), lambda: self._result(self.at, "interrupted")[0]
        ):
            with Bar("fit", total, self.at.step - first, progress) as bar:
                status = self._train(end, bar)
            if status != "diverged" and self._learned_nothing():
                status = "all skipped"
            self._diagnosis = self._diagnose(status)
            self._evaluate_the_end(status)
        run = self._result(self.at, status)[0]
        with keeping_work("fit", lambda: None, lambda: run):
            self._save(status)
        return run

    def _train(self, end: int, bar: Bar) -> Ending:
        pace, periods, stopping = Pace(), self.plan.periods, self.plan.stopping
        self._evaluate_if_due()  # A save may have come between a step and its evaluation.
        while self.at.step < end:
            start, carry, best, _ = before = self.at
            if stopping and stopping.is_due(best):
                return "stopped early"
            stop = min(end, start + pace.steps, *(start - start % n + n for n in periods if n))
            began = time.perf_counter()
            stretch = self.loop.advance(carry, start, stop)
            if stretch is None:
                return "finished" if end == ENDLESS else "out of data"
            pace.observe(len(stretch.log.losses), time.perf_counter() - began)
            failed = not stretch.finite_params or (self._strict and not np.isfinite(stretch.log.losses).all())
            if failed:
                stretch = last_finite(self.loop, carry, start, stretch, self._strict)
            step = start + len(stretch.log.losses)
            self.history.add(stretch.log)
            self.at = self.at._replace(step=step, carry=stretch.carry)
            self._offer_by_loss(before, stretch)
            del before
            if failed:
                return "diverged"
            self._evaluate_if_due()
            bar.show(step - self.first.step, loss=float(stretch.log.losses[-1]))
            if self._report(last=step == end) and step < end:
                return "stopped early"
            if step < end:
                self._save_if_due()
        return "finished"

    def scores(self, weights: Weights) -> Scores:
        assert self.plan.judge is not None
        scores = self.plan.judge.numbers(weights, self.plan.goal)
        self.history.require_alike(scores)
        return scores

    def _evaluate_if_due(self) -> None:
        (step, carry, best, scored), plan = self.at, self.plan
        every, goal = plan.periods.evaluate, plan.goal
        if (
            not every
            or step % every
            or step == self.first.step
            or self.history.evaluation_at(step) is not None
        ):
            return
        scores = self.scores(weights := self._weights(self.at))
        if plan.stopping and best:
            best = plan.stopping.after(best, goal.required(scores), step, weights)
        if "check_every" in plan.tx.needs:
            carry = carry._replace(
                opt_state=with_evaluation(carry.opt_state, goal.sign * goal.required(scores))
            )
        self.at = Point(step, carry, best, scored and Scored(np.sum(jax.tree.leaves(scores)), weights))
        self.history.add_evaluation(step, scores)
        self._ranks_by_loss = (watched := goal.watched(scores)) is None
        if self.keeper and watched is not None:
            self.keeper.offer(self.at, goal.sign * watched)

    def _evaluate_the_end(self, status: Ending) -> None:
        """This evaluation is the result's alone, so that a longer run equals an unbroken one."""
        (step, _, best, _), plan = self.at, self.plan
        is_wanted = plan.judge and (not plan.periods.evaluate or (plan.stopping and status != "diverged"))
        if is_wanted and step != self.first.step and self.history.evaluation_at(step) is None:
            scores = self.scores(weights := self._weights(self.at))
            if plan.stopping and best:
                self._last_best = plan.stopping.after(best, plan.goal.required(scores), step, weights)
            self._last_evaluation = {step: scores}

    def _learned_nothing(self) -> bool:
        steps = self.at.step - self.first.step
        if self._strict or not steps:
            return False
        skipped = skipped_all(self.first.carry.opt_state, self.at.carry.opt_state, steps)
        return bool(skipped) or not np.isfinite(self.history.until(self.at.step)["losses"]).any()

    def _diagnose(self, status: Ending) -> str | None:
        plan, (step, carry, _, _), history = self.plan, self.at, self.history.until(self.at.step)
        if status in ("diverged", "all skipped"):
            if batch := self.loop.batch_at(step - (status == "all skipped")):
                first = carry if step == self.first.step else self.first.carry
                failure = Failure(
                    plan.objective, plan.tx, self._key, first, carry, batch, history, self.loop.batch_at
                )
                return failure.explained(status == "diverged")
            return None
        return of_a_finite_run(history, self.first.step)

    def _report(self, last: bool) -> bool:
        """Calls the callback if it is due, and returns whether it asked to stop."""
        step, every = self.at.step, self.plan.periods.callback
        if self.plan.callback is None or not every or (step % every and not last):
            return False
        loss, *metrics = self.history.recent_means(step - self._reported)
        self._reported = step
        model = self.plan.objective.model(self.at.carry.weights)
        evaluation = self.history.evaluation_at(step)
        answer = self.plan.callback(
            Report(step, float(loss), with_readings(*metrics), evaluation, model, _state(self.at))
        )
        # Loggers return all sorts of things; only a truth value is a request.
        return (isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_) and bool(answer)

    def _weights(self, at: Point) -> Weights:
        """The weights to evaluate at a point."""
        if self._evaluated is None or self._evaluated[0] != at.step:
            weights = at.carry.to_evaluate(self.plan.tx)
            refreshes = self.refreshes and at.step
            self._evaluated = at.step, self.loop.refresh(weights, at.step) if refreshes else weights
        return self._evaluated[1]

    def _result(self, at: Point, status: Ending) -> tuple[Run, Weights]:
        """The run up to a point, and its weights to use."""
        is_last = at is self.at
        best = (is_last and self._last_best) or at.best
        best = best if best is not None and best.step >= 0 else None
        weights, model = weights_of(best) if best else self._weights(at), self.plan.objective.model
        run = Run.of(
            self.history.until(at.step, self._last_evaluation if is_last else None),
            self.plan.goal,
            params=model(at.carry.weights),
            state=_state(at),
            eval_params=model(weights, inference=True),
            model_state=fresh(weights.model_state),
            first_step=self.first.step,
            ending=ENDINGS.index(status),
            best_step=int(best.step) if best else None,
            best_evaluation=float(best.evaluation) if best else None,
            diagnosis=self._diagnosis if is_last else None,
        )
        return run, weights

    def snapshot(self, at: Point, status: Ending) -> snapshots.Arrays:
        return snapshots.as_arrays(at, self.history.until(at.step), *self._result(at, status))

    def _offer_by_loss(self, before: Point, stretch: Stretch) -> None:
        """If the loss blew up within the stretch, that is run again as far as the onset."""
        if not (self.keeper and self._ranks_by_loss and len(losses := stretch.log.losses)):
            return
        if (rise := rise_in(losses)) is None:
            self.keeper.offer(self.at, float(self.history.recent_means(_RECENT_STEPS).losses))
        elif self.keeper.would_keep(
            cost := float(losses[: rise.onset + 1][-_RECENT_STEPS:].mean(dtype=float))
        ):
            again = (
                self.loop.advance(before.carry, before.step, before.step + rise.onset) if rise.onset else None
            )
            self.keeper.offer(
                before._replace(step=before.step + rise.onset, carry=(again or before).carry), cost
            )

    def _save_if_due(self) -> None:
        if keeper := self.keeper:
            every, is_heavy = self.plan.periods.checkpoint, keeper.holds_too_much()
            is_due = self.at.step % every == 0 if every else keeper.folder.seconds_left() <= 0
            if is_due or (is_heavy and not self._ranks_by_loss):
                self._save("interrupted")
            elif is_heavy:
                keeper.let_go()

    def _save(self, status: Ending) -> None:
        if self.keeper:
            self.keeper.save(self.at, status)


def _state(at: Point) -> FitState:
    return FitState(np.int32(at.step), at.carry.opt_state, fresh(at.carry.model_state), at.best)
