"""`fit` under `jit`, `vmap` or `grad`: the problem's methods in one `scan`, with nothing decided on the host.

A run is cut into about √steps stretches, each of which a gradient computes again rather than keeps. It always takes
all of its steps, and keeps a copy of the state at which it stopped. If it diverged, it goes again from its start or
its last evaluation, to find its last finite step.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.ranges import is_traced
from gradx.drivers import cache, scoring
from gradx.drivers.arguments import whole
from gradx.drivers.derivatives import isolated
from gradx.drivers.leaves import as_arrays, at_least_float32, is_trainable
from gradx.drivers.loop import History, TrainState, choose, has_diverged, take_steps
from gradx.drivers.models import Weights
from gradx.drivers.problem import REFRESH_BATCHES, Problem, weights_to_use
from gradx.drivers.scoring import Scores
from gradx.drivers.tracing import Traced
from gradx.training.run import Run
from gradx.training.traced_batches import TracedShuffle

_SHORTEST_GROUPED = 16


class _Progress(NamedTuple):
    """Where the steps have come to, and a state that stays behind once the run has stopped.

    If `running` itself stayed, its step counts would differ between the lanes of a `vmap`, which is slow.

    Attributes:
        kept: If the run diverged, the start of that period. If its patience ran out, the state at that evaluation.
    """

    running: TrainState
    kept: TrainState
    diverged: Any


def train(problem: Problem, step: Traced, start: TrainState, steps: int) -> Run:
    first = start.step
    if is_traced(first):
        if problem.evaluates_on_the_way:
            raise TypeError(
                "Under jit, vmap or grad, evaluate_every and evaluate_at need to know state.step, which is traced. "
                "Pass state._replace(step=n) with the number itself."
            )
        shape = jax.ShapeDtypeStruct((), np.int32)
        first = jax.pure_callback(_step_check(steps), shape, first, vmap_method="broadcast_all")
    shuffle = None
    if problem.shuffles and problem.batch_size:
        shuffle = TracedShuffle(problem.key, problem.rows, problem.batch_size, first, steps)
    loop = _Loop(problem, step, shuffle, first, steps)
    _, (state, weights, history, fields) = cache.call(lambda: isolated(lambda: loop.outcome(start), math.nan))
    return Run.of(problem, state, weights, history, first_step=first, **fields)


@functools.lru_cache(maxsize=8)
def _step_check(steps: int) -> Callable[[Any], np.ndarray]:
    """It is one object, so that programs which call it are equal."""

    def checked(first: Any) -> np.ndarray:
        whole("state.step + steps", int(np.max(first)) + steps, at_least=0)
        return np.asarray(first, np.int32)

    return checked


@dataclasses.dataclass(frozen=True)
class _Loop:
    problem: Problem
    step: Traced
    shuffle: TracedShuffle | None
    first: Any
    steps: int

    def outcome(self, start: TrainState) -> tuple[Array, tuple]:
        """Whether the run diverged, and all that `Run.of` takes."""
        problem, end = self.problem, self.first + self.steps
        start = start._replace(step=jnp.int32(self.first), best=as_arrays(start.best))
        due = []
        if problem.evaluates_on_the_way:
            due = scoring.evaluation_steps(self.first, end, problem.evaluate_every, problem.evaluate_at)
        (running, kept, diverged), history, evaluations = self._periods(start, due)
        state = running if problem.patience is None else kept
        state = choose(diverged, self._last_finite(kept, diverged, history.losses), state)
        weights, best = self._weights_to_score(state), state.best
        evaluation_steps = jnp.array(due, jnp.int32)
        can_evaluate = problem.validation is not None or problem.scores_training_loss or problem.evaluate_fn
        if can_evaluate and self.steps and problem.evaluates_the_end() and not (due and due[-1] == end):
            scores = self._scores(weights, state.step)
            # A run with a schedule has an evaluation of its end only if it got there.
            step = end if problem.evaluates_on_the_way else state.step
            best = choose(state.step == step, problem.after_evaluation(state, weights, scores).best, best)
            evaluations.append(jax.tree.map(lambda score: score[None], scores))
            evaluation_steps = jnp.append(evaluation_steps, step)
        made = (evaluation_steps <= state.step).sum()
        fields = {
            "evaluations": _blank_from(_joined(evaluations), made) if evaluations else jnp.zeros(0),
            "evaluation_steps": evaluation_steps,
            "ending": jnp.int32(problem.status(start, state, diverged, state.step == end)),
        }
        if best is not None:
            fields |= {"best_step": best.step, "best_evaluation": best.evaluation}
        history = _blank_from(history, state.step - self.first)
        return diverged, (state, weights_to_use(best, lambda: weights), history, fields)

    def _periods(self, start: TrainState, due: list[int]) -> tuple[_Progress, History, list[Scores]]:
        """All the steps, with an evaluation at each one that is `due`. Periods of one length share a `scan`."""
        progress = _Progress(start._replace(best=None), start, np.False_)
        histories, evaluations = [], []

        def periods(steps: int, progress: _Progress, count: int) -> tuple[_Progress, Any]:
            return jax.lax.scan(
                lambda progress, _: self._period(progress, steps, True), progress, length=count
            )

        lengths = np.diff([self.first, *due]).tolist() if due else []
        for steps, alike in itertools.groupby(lengths):
            run = functools.partial(periods, steps)
            progress, (history, scores) = _in_groups(run, progress, len(list(alike)))
            histories.append(_merged(history))
            evaluations.append(scores)
        if (left := self.steps - sum(lengths)) or not histories:
            progress, (history, _) = self._period(progress, left, False)
            histories.append(history)
        return progress, _joined(histories), evaluations

    def _period(self, progress: _Progress, steps: int, evaluates: bool) -> tuple[_Progress, Any]:
        running, kept, diverged = progress
        goes_on = ~diverged & self.problem.has_patience_left(kept)

        def period() -> tuple[Array, tuple]:
            state, history = _in_groups(self._stretch, running, steps)
            failed = has_diverged(running, state, history.losses)
            state, scores = state._replace(best=kept.best), None
            if evaluates:
                weights = self._weights_to_score(state)
                scores = self._scores(weights, state.step)
                state = self.problem.after_evaluation(state, weights, scores)
            return jnp.logical_not(goes_on), (state, failed, history, scores)

        if kept.best is None:
            _, (state, failed, history, scores) = period()
            kept = choose(diverged, kept, jax.lax.stop_gradient(running))
        else:
            # Steps that are taken after patience has run out may diverge, and must not spoil the derivative.
            _, (state, failed, history, scores) = isolated(period, 0.0)
            kept = choose(goes_on & ~failed, state, kept)
        return _Progress(state._replace(best=None), kept, diverged | (goes_on & failed)), (history, scores)

    def _stretch(self, state: TrainState, steps: int) -> tuple[TrainState, History]:
        inputs = self.problem.inputs
        rows = self._rows(state.step, steps)
        return take_steps(lambda state: self.step(state, inputs, rows(state.step)), state, steps)

    def _last_finite(self, kept: TrainState, diverged: Array, losses: Array) -> TrainState:
        """Unlike a `cond`, a `while_loop` does no work under `vmap` unless some lane needs it."""
        step, inputs, kept = jax.lax.stop_gradient((self.step, self.problem.inputs, kept))
        is_bad = ~jnp.isfinite(losses) & (kept.saw_finite_loss is None)
        limit = self.first + jnp.argmax(jnp.append(is_bad, True))

        def careful_step(loop: tuple[Array, TrainState]) -> tuple[Array, TrainState]:
            state = loop[1]
            moved, record = step(state, inputs, self._rows(state.step, 1)(state.step))
            is_well = ~has_diverged(state, moved, record.losses)
            return is_well, choose(is_well, moved, state)

        start = diverged, kept._replace(best=None)
        _, state = jax.lax.while_loop(lambda loop: loop[0] & (loop[1].step < limit), careful_step, start)
        return state._replace(best=kept.best)

    def _rows(self, start: Any, steps: int) -> Callable[[Any], Any]:
        return self.shuffle.reader(start, max(steps, 1)) if self.shuffle else lambda step: None

    def _weights_to_score(self, state: TrainState) -> Weights:
        def refresh(weights: Weights, step: Any) -> Weights:
            table = self.shuffle.table(0, REFRESH_BATCHES) if self.shuffle else None
            latest = 2**31 if is_traced(self.first) else self.first + self.steps
            return self.problem.refresh_on_rows(table, weights, step, latest)

        return self.problem.weights_to_score(state, refresh)

    def _scores(self, weights: Weights, step: Any) -> Scores:
        try:
            scores = self.problem.evaluate(weights, self.problem.validate(weights, step))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "Under jit, vmap or grad, fit cannot take an evaluate that needs the host, as NumPy and float() do. "
                "Write it with jax.numpy, or pass validation."
            ) from error
        return jax.tree.map(at_least_float32, scores)


def _in_groups(run: Callable[[Any, int], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
    """`run(carry, how many)` over `count` items, in groups of which a gradient keeps only the first carry."""
    if count <= _SHORTEST_GROUPED:
        return run(carry, count)
    # A last group of another length would have to be compiled too.
    root = math.isqrt(count)
    divisors = (length for length in range(root // 2, 3 * root) if count % length == 0)
    length = min(divisors, key=lambda length: length + count / length - length / count, default=root)
    group = jax.checkpoint(lambda carry, _: run(carry, length), prevent_cse=False)
    carry, records = jax.lax.scan(group, carry, length=count // length)
    if not (left := count % length):
        return carry, _merged(records)
    carry, last = run(carry, left)
    return carry, _joined([_merged(records), last])


def _merged(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def _joined(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def _blank_from(tree: Any, first: Array) -> Any:
    """What a plain call would not have: NaN, or 0 where the type has none."""

    def blank(column: Array) -> Array:
        kept = jnp.expand_dims(jnp.arange(len(column)) < first, range(1, column.ndim))
        return jnp.where(kept, column, jnp.full((), jnp.nan if is_trainable(column) else 0, column.dtype))

    return jax.tree.map(blank, tree)
