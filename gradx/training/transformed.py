"""`fit` under `jit`, `vmap` or `grad`: the same step and batches, with nothing decided on the host.

A run is cut into about √steps stretches, each of which a gradient computes again rather than keeps. As in a plain
call, no step checks anything. A run that went wrong goes again from its start or its last evaluation, to find its
last finite step.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage
from gradx.core.ranges import is_traced
from gradx.drivers import cache
from gradx.drivers.batches import TracedShuffle, take_rows
from gradx.drivers.guards import skipped_all, survives_bad_steps
from gradx.drivers.leaves import all_finite, is_trainable
from gradx.drivers.loop import take_steps
from gradx.drivers.models import Weights, fresh
from gradx.drivers.objective import REFRESH_BATCHES, Carry, at_least_float32
from gradx.drivers.tracing import Traced
from gradx.training.evaluation import with_evaluation
from gradx.training.logbook import Log
from gradx.training.plan import Plan
from gradx.training.run import ENDINGS, FitState, Run

_SHORTEST_GROUPED = 16


class _Inputs(NamedTuple):
    """All that a step reads but does not change."""

    step: Traced
    tx: Stage
    arrays: Any
    key: Array

    def take(self, carry: Carry, rows: Any, index: Any) -> tuple[Carry, Log]:
        return self.step(carry, self.tx, self.arrays, self.key, rows, jnp.int32(index))


class _Progress(NamedTuple):
    """`held` is the carry after `held_steps`, where the first period that failed, or else the latest, began."""

    carry: Carry
    failed: Array
    held: Carry
    held_steps: Array


@dataclasses.dataclass(frozen=True)
class TransformedRun:
    plan: Plan
    step: Traced
    arrays: Any
    key: Array
    shuffle: TracedShuffle | None
    first: Any
    steps: int

    @functools.cached_property
    def _inputs(self) -> _Inputs:
        return _Inputs(self.step, self.plan.tx.as_argument(), self.arrays, self.key)

    @property
    def _strict(self) -> bool:
        return not survives_bad_steps(self.step.shapes[0].opt_state)

    def train(self, start: Carry) -> Run:
        every = self.plan.periods.evaluate
        if every and is_traced(self.first):
            raise TypeError(
                "Under jit, vmap or grad, evaluate_every needs to know state.step, which is traced. "
                "Pass state._replace(step=n) with the number itself."
            )
        due = np.arange(every - self.first % every, self.steps + 1, every) if every else np.zeros(0, int)
        carry, weights, taken, ending, history = cache.call(lambda: self._outcome(start, due))
        model = self.plan.objective.model
        return Run.of(
            history,
            self.plan.goal,
            params=model(carry.weights),
            state=FitState(jnp.int32(self.first + taken), carry.opt_state, fresh(carry.model_state)),
            eval_params=model(weights, inference=True),
            model_state=fresh(weights.model_state),
            first_step=self.first,
            ending=ending,
        )

    def _outcome(self, start: Carry, due: np.ndarray) -> tuple:
        """The last finite carry, the weights to use, the steps taken, the ending and the history."""
        progress = _Progress(
            start, jnp.zeros((), bool), jax.lax.stop_gradient(start), jnp.zeros((), jnp.int32)
        )
        progress, log, evaluations = self._with_evaluations(progress, due)
        (held, held_steps), failed = self._last_finite(progress, log.losses), progress.failed
        carry = jax.tree.map(functools.partial(_unless, failed), held, progress.carry)
        taken = jnp.where(failed, held_steps, self.steps)
        weights = self._weights(carry, self.first + self.steps)
        evaluations, evaluated_at = _blank_from(evaluations, (due <= taken).sum()), jnp.asarray(due)
        if self.plan.judge and not self.plan.periods.evaluate and self.steps:
            evaluations, evaluated_at = jax.tree.map(lambda x: x[None], (self._scores(weights), taken))
        ending = jnp.where(failed, ENDINGS.index("diverged"), ENDINGS.index("finished"))
        if self.steps and not self._strict:
            skipped = (
                skipped_all(start.opt_state, carry.opt_state, self.steps) | ~jnp.isfinite(log.losses).any()
            )
            ending = jnp.where(skipped & ~failed, ENDINGS.index("all skipped"), ending)
        history = {"evaluations": evaluations, "evaluation_steps": self.first + evaluated_at}
        return carry, weights, taken, ending, _blank_from(log, taken)._asdict() | history

    def _with_evaluations(self, progress: _Progress, due: np.ndarray) -> tuple[_Progress, Log, Any]:
        """All the steps, with an evaluation after each number of them that is `due`."""
        logs, evaluations, done = [], [], 0

        def period(progress: _Progress, done: Any, steps: int) -> tuple[_Progress, Any]:
            progress, log = self._advance(progress, done, steps)
            scores = self._scores(self._weights(progress.carry, self.first + done + steps))
            if "check_every" in self.plan.tx.needs:
                state = with_evaluation(
                    progress.carry.opt_state, self.plan.goal.sign * self.plan.goal.required(scores)
                )
                progress = progress._replace(carry=progress.carry._replace(opt_state=state))
            return progress, (log, scores)

        def periods(steps: int, progress: _Progress, number: Any, count: int) -> tuple[_Progress, Any]:
            starts = done + (number + np.arange(count, dtype=np.int32)) * steps
            return jax.lax.scan(lambda progress, start: period(progress, start, steps), progress, starts)

        # A run that is continued may begin within a period.
        for steps, count in zip(*np.unique(np.diff(due, prepend=0), return_counts=True), strict=True):
            progress, (log, scores) = _in_groups(functools.partial(periods, int(steps)), progress, int(count))
            logs.append(_merged(log))
            evaluations.append(scores)
            done += int(steps * count)
        if done < self.steps or not logs:
            progress, log = self._advance(progress, done, self.steps - done)
            logs.append(log)
        return progress, _joined(logs), _joined(evaluations) if evaluations else jnp.zeros(0)

    def _advance(self, progress: _Progress, done: Any, steps: int) -> tuple[_Progress, Log]:
        def stretch(carry: Carry, more: Any, length: int) -> tuple[Carry, Log]:
            rows, first = self._rows(done + more, length), self.first + done + more
            return take_steps(
                lambda carry, i: self._inputs.take(carry, rows(i), first + i), carry, None, (0, length)
            )

        carry, log = _in_groups(stretch, progress.carry, steps)
        start = jax.lax.stop_gradient(progress.carry), jnp.int32(done)
        held = _choose(progress.failed, progress[2:], start)
        return _Progress(carry, progress.failed | ~self._is_well(carry, log), *held), log

    def _last_finite(self, progress: _Progress, losses: Array) -> tuple[Carry, Array]:
        """Unlike a `cond`, a `while_loop` does no work under `vmap` unless some lane needs it."""
        inputs, is_bad = jax.lax.stop_gradient(self._inputs), ~jnp.isfinite(losses) & self._strict
        limit = jnp.argmax(jnp.append(is_bad, True))

        def careful_step(loop: Any) -> Any:
            _, carry, done = loop
            moved, log = inputs.take(carry, self._rows(done, 1)(0), self.first + done)
            is_well = self._is_well(moved, log)
            return is_well, *_choose(is_well, (moved, done + 1), (carry, done))

        return jax.lax.while_loop(
            lambda loop: loop[0] & (loop[2] < limit), careful_step, (progress.failed, *progress[2:])
        )[1:]

    def _is_well(self, carry: Carry, log: Log) -> Array:
        return all_finite(jax.lax.stop_gradient((carry.params, log.losses if self._strict else None)))

    def _rows(self, done: Any, steps: int) -> Callable[[Any], Any]:
        return self.shuffle.reader(done, steps) if self.shuffle else lambda number: None

    def _weights(self, carry: Carry, step: Any) -> Weights:
        objective, weights = self.plan.objective, carry.to_evaluate(self.plan.tx)
        if not objective.has_stale_statistics(carry, self.plan.tx):
            return weights
        table = self.shuffle and self.shuffle.table(0, REFRESH_BATCHES)
        return objective.refresh_on_rows(
            weights, functools.partial(take_rows, self.arrays), table, self.key, step
        )

    def _scores(self, weights: Weights) -> Any:
        assert self.plan.judge is not None
        try:
            return jax.tree.map(at_least_float32, self.plan.judge.scores(weights, self.plan.goal))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "Under jit, vmap or grad, fit cannot take an evaluate that needs the host, as NumPy and float() do. "
                "Write it with jax.numpy, or pass validation."
            ) from error


def _in_groups(run: Callable[[Any, Any, int], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
    """`run(carry, first, how many)` over `count` items, in groups of which a gradient keeps only the first carry."""
    if count <= _SHORTEST_GROUPED:
        return run(carry, 0, count)
    # A last group of another length would have to be compiled too.
    root = math.isqrt(count)
    divisors = (length for length in range(root // 2, 3 * root) if count % length == 0)
    length = min(divisors, key=lambda length: length + count / length - length / count, default=root)
    group = jax.checkpoint(lambda carry, first: run(carry, first, length), prevent_cse=False)
    carry, records = jax.lax.scan(group, carry, length * np.arange(count // length, dtype=np.int32))
    if not (left := count % length):
        return carry, _merged(records)
    carry, last = run(carry, count - left, left)
    return carry, _joined([_merged(records), last])


def _merged(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def _joined(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def _choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(functools.partial(jax.lax.select, condition), if_true, if_false)


def _blank_from(tree: Any, first: Array) -> Any:
    """What a plain call would not have: NaN, or 0 where the type has none."""

    def blank(column: Array) -> Array:
        kept = jnp.expand_dims(jnp.arange(len(column)) < first, range(1, column.ndim))
        return jnp.where(kept, column, jnp.full((), jnp.nan if is_trainable(column) else 0, column.dtype))

    return jax.tree.map(blank, tree)


def _unless(failed: Array, held: Array, last: Array) -> Array:
    return (_without_derivative if is_trainable(last) else jax.lax.select)(failed, held, last)


@jax.custom_jvp
def _without_derivative(failed: Array, held: Array, last: Array) -> Array:
    """A run that diverged has no derivative, and must not seem to have one of zero."""
    return jax.lax.select(failed, held, last)


@_without_derivative.defjvp
def _(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return _without_derivative(*primals), tangents[2] * jnp.where(primals[0], jnp.nan, 1).astype(
        primals[2].dtype
    )
