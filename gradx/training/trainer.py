"""What `fit` does between compiled stretches: evaluate, report, save, and decide whether to go on."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gradx.core import eval_params
from gradx.training.evaluation import EarlyStopping, Evaluator
from gradx.training.folder import CheckpointError, Folder
from gradx.training.history import History
from gradx.training.leaves import Layout, Skeleton
from gradx.training.loops import Loop, last_finite
from gradx.training.objective import Carry, survives_bad_steps
from gradx.training.progress import Bar, Interrupted, Pace
from gradx.training.run import Best, FitState, Report, Run, Status

ENDLESS = 2**31 - 1


class Periods(NamedTuple):
    evaluate: int | None
    callback: int | None
    checkpoint: int | None


class _Point(NamedTuple):
    """Replaced in one assignment, so that Ctrl-C never finds it half updated."""

    step: int
    carry: Carry
    best: Best | None


class Trainer:
    def __init__(
        self,
        loop: Loop,
        tx: Any,
        skeleton: Skeleton,
        carry: Carry,
        first: int,
        record: Any,
        periods: Periods,
        evaluator: Evaluator | None,
        stopping: EarlyStopping | None,
        best: Best | None,
        callback: Callable[[Report], Any] | None,
    ) -> None:
        self._loop, self._tx, self._skeleton, self._periods = loop, tx, skeleton, periods
        self._evaluator, self._stopping, self._callback = evaluator, stopping, callback
        if stopping and best is None:
            best = stopping.start(carry.params, carry.model_state)
        self._at = _Point(first, carry, best)
        self._strict = not survives_bad_steps(carry.opt_state)
        empty = jax.tree.map(lambda leaf: np.zeros((0, *leaf.shape), leaf.dtype), record)
        self._history = History(first, *(empty or (np.zeros(0, np.float32), None)))
        self._folder: Folder | None = None
        self._saved = self._reported = first

    def train(self, end: int, progress: bool | None) -> Run:
        first = self._history.first
        try:
            with Bar("fit", None if end == ENDLESS else end - first, self._at.step - first, progress) as bar:
                status = self._train(end, bar)
        except KeyboardInterrupt:
            self._save()
            message = f"fit stopped at step {self._at.step}. This exception's `result` holds the run so far."
            raise Interrupted(message, self._result("interrupted")) from None
        self._save()
        if self._evaluator and not self._periods.evaluate and self._at.step > first:
            carry = self._at.carry
            score = self._evaluator.score(self._weights(carry), carry.model_state)
            self._history.add_evaluation(self._at.step, float(score))
        return self._result(status)

    def _train(self, end: int, bar: Bar) -> Status:
        pace = Pace()
        while self._at.step < end:
            start, carry, best = self._at
            if self._stopping and self._stopping.is_due(best):
                return "stopped early"
            stop = min(end, start + pace.steps, *(start - start % n + n for n in self._periods if n))
            began = time.perf_counter()
            stretch = self._loop.advance(carry, start, stop)
            if stretch is None:
                return "finished" if end == ENDLESS else "out of data"
            pace.observe(len(stretch.losses), time.perf_counter() - began)
            failed = not stretch.finite_params or (self._strict and not np.isfinite(stretch.losses).all())
            if failed:
                stretch = last_finite(self._loop, carry, start, stretch, self._strict)
            step = start + len(stretch.losses)
            self._history.add(stretch.losses, stretch.metrics)
            if failed:
                self._at = _Point(step, stretch.carry, best)
                return "diverged"
            evaluation = self._arrive(_Point(step, stretch.carry, best))
            bar.show(step - self._history.first, loss=float(stretch.losses[-1]))
            if self._report(evaluation, last=step == end) and step < end:
                return "stopped early"
            every = self._periods.checkpoint
            if self._folder and (step % every == 0 if every else self._folder.seconds_left() <= 0):
                self._save()
        return "finished"

    def _arrive(self, point: _Point) -> float | None:
        """Moves to `point`, and returns its evaluation if one is due."""
        step, carry, best = point
        evaluation = None
        if self._evaluator and self._periods.evaluate and step % self._periods.evaluate == 0:
            weights = self._weights(carry)
            evaluation = float(self._evaluator.score(weights, carry.model_state))
            self._history.add_evaluation(step, evaluation)
            if self._stopping and best:
                best = self._stopping.after(best, evaluation, step, weights, carry.model_state)
        self._at = _Point(step, carry, best)
        return evaluation

    def _report(self, evaluation: float | None, last: bool) -> bool:
        """Calls the callback if it is due, and returns whether it asked to stop."""
        step, every = self._at.step, self._periods.callback
        if self._callback is None or not every or (step % every and not last):
            return False
        loss, metrics = self._history.recent_means(step - self._reported)
        self._reported = step
        params = self._skeleton.fill(self._at.carry.params)
        answer = self._callback(Report(step, loss, metrics, evaluation, params, self._state()))
        # Loggers return all sorts of things; only a truth value is a request.
        return (isinstance(answer, bool) or getattr(answer, "dtype", None) == np.bool_) and bool(answer)

    def _weights(self, carry: Carry) -> Any:
        return eval_params(self._tx, carry.opt_state, carry.params)

    def _state(self) -> FitState:
        step, carry, best = self._at
        return FitState(np.int32(step), carry.opt_state, carry.model_state, best)

    def _result(self, status: Status) -> Run:
        step, carry, best = self._at
        if best is not None and best.step >= 0:
            weights, model_state = best.params, best.model_state
        else:
            weights, model_state = self._weights(carry), carry.model_state
        fill = self._skeleton.fill
        history = self._history.until(step)
        return Run(fill(carry.params), self._state(), fill(weights), model_state, status=status, **history)

    def _snapshot(self) -> dict[str, Any]:
        step, carry, best = self._at
        return {"step": np.int64(step), "carry": carry, "best": best, **self._history.until(step)}

    def _save(self) -> None:
        if self._folder and self._saved != self._at.step:
            snapshot = self._snapshot()
            layout = Layout(snapshot)
            leaves = enumerate(zip(layout.names, layout.flatten(snapshot), strict=True))
            self._folder.save({f"{index} {name}": np.asarray(leaf) for index, (name, leaf) in leaves})
            self._saved = self._at.step

    def resume(self, folder: Folder, end: int) -> None:
        """Saves to `folder` from now on, and carries on from what it holds."""
        arrays, first, like = folder.load(), self._history.first, self._snapshot()
        if arrays is not None:
            saved = Layout(like).unflatten(list(arrays.values()))
            step = int(saved["step"])
            if step > end:
                raise CheckpointError(
                    f"checkpoint_dir {str(folder.path)!r} holds a run of {step - first} steps, but steps is "
                    f"{end - first}. It has been left untouched. Raise steps, or pass another folder."
                )
            carry, best = jax.tree.map(
                _place_like, (saved["carry"], saved["best"]), (like["carry"], like["best"])
            )
            self._at = _Point(step, carry, best)
            self._history = History(first, saved["losses"], saved["metrics"])
            for at, value in zip(saved["evaluation_steps"], saved["evaluations"], strict=True):
                self._history.add_evaluation(int(at), float(value))
            self._saved = self._reported = step
            if step < end:
                self._loop.skip(step - first)
        self._folder = folder


def _place_like(saved: Any, like: Any) -> Any:
    if not isinstance(like, jax.Array):
        return saved[()]
    return jax.device_put(saved, like.sharding if like.committed else None)
