"""A training problem, and every decision about it, as pure methods.

Plain `fit`, `fit` under a transformation and `sweep` only schedule these methods, which is why they agree.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage, apply_updates, eval_params
from gradx.core.ranges import is_traced
from gradx.drivers import accumulating, privacy, scoring
from gradx.drivers.arguments import real_scalar
from gradx.drivers.data import rows_at, rows_in, take_rows
from gradx.drivers.leaves import all_finite, as_arrays, at_least_float32, is_key, keep_dtype
from gradx.drivers.loop import (
    ALL_SKIPPED,
    DIVERGED,
    FINISHED,
    STOPPED_EARLY,
    Best,
    History,
    TrainState,
    choose,
    new_statistics,
)
from gradx.drivers.models import Skeleton, Weights, fresh, matching
from gradx.drivers.readings import loss_scale, skipped_all, survives_bad_steps
from gradx.drivers.scoring import Goal, Scores
from gradx.rules.plateau import with_value
from gradx.wrappers.accumulation import MultiSteps

# These set random streams apart from the keys that an initialiser splits off the same key.
_LOSS_STREAM, _VALIDATION_STREAM = 0x1055_1055, 0x7A11_DA7E
# Statistics are refreshed on a cycle of this many batches.
REFRESH_BATCHES = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """What to train, on what, and how to judge it. Fields that `fit` also takes mean what they do there.

    Attributes:
        data: The training arrays, or None if batches come from an iterable or there is no data.
        rows: How many rows of `data` are trained on.
        read_batch: From `data` and some of those rows, or None for all of them, to a batch.
        takes_batch: False for a plain function of the params.
        steps_per_check: Without evaluations, how many losses make one check for `reduce_on_plateau`.
        validation: Held-out arrays, which are read in batches of `validation_batch_size`.
        scores_training_loss: Whether `validation` is really training data, which is scored in training mode.
        noise_entropy: Under DP-SGD, the words that set this run's noise and batches apart from any other's.
    """

    loss_fn: Callable[..., Any]
    tx: Stage
    skeleton: Skeleton
    key: Array
    data: Any = None
    rows: int = 0
    batch_size: int | None = None
    read_batch: Callable[[Any, Any], Any] = take_rows
    takes_batch: bool = True
    has_key: bool = False
    has_aux: bool = False
    has_step: bool = False
    batch_weight: Callable[[Any], Any] | None = None
    steps_per_check: int = 1
    validation: Any = None
    validation_batch_size: int | None = None
    scores_training_loss: bool = False
    evaluate_fn: Callable[..., Any] | None = None
    evaluate_every: int | None = None
    evaluate_at: tuple[int, ...] = ()
    goal: Goal = Goal()  # noqa: RUF009
    patience: float | None = None
    min_delta: float = 0.0
    noise_entropy: Any = None

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    @property
    def inputs(self) -> dict[str, Any]:
        """The fields to pass into a compiled step, and on to `but`, so that other values compile nothing."""
        return {
            "tx": self.tx.as_argument(),
            "key": self.key,
            "data": self.data,
            "noise_entropy": self.noise_entropy,
        }

    @property
    def is_private(self) -> bool:
        return privacy.PER_EXAMPLE in self.tx.needs

    @property
    def sampling_rate(self) -> float | None:
        """Under DP-SGD on arrays, each row's chance to be in a batch."""
        return (self.batch_size or self.rows) / self.rows if self.is_private and self.rows else None

    @property
    def shuffles(self) -> bool:
        """Whether steps read their rows from a shuffled order. A private step draws its own."""
        return self.batch_size is not None and not self.is_private

    # Training

    def init(self, weights: Weights, opt_state: Any = None, step: Any = 0) -> TrainState:
        if opt_state is None:
            opt_state = as_arrays(self.tx.init(weights.params))
        if self.batch_weight is not None:
            accumulating.require_weighable(opt_state)
        best = None
        if self.patience is not None:
            worst = np.float64(self.goal.score(math.inf))
            best = Best(worst, np.int32(-1), np.int32(0), *weights, to_beat=worst)
        saw_finite_loss: Any = None
        if self.is_private:
            saw_finite_loss = np.True_  # The loss has no noise, so it must decide nothing.
        elif survives_bad_steps(opt_state):
            saw_finite_loss = np.False_
        return TrainState(step, weights, opt_state, best, saw_finite_loss)

    def loss(
        self, weights: Weights, batch: Any, step: Any, draw: Any = None, inference: bool = False
    ) -> tuple[Array, tuple[Any, Weights]]:
        """The loss, its metrics, and what the call made of the weights. Params that it left alone are `None`.

        `draw` numbers the loss's key, if `step` does not.
        """
        return self._loss_at(self.skeleton.unpack(weights.params), weights, batch, step, draw, inference)

    def _loss_at(
        self, params: Any, weights: Weights, batch: Any, step: Any, draw: Any = None, inference: bool = False
    ) -> tuple[Array, tuple[Any, Weights]]:
        """`loss`, at unpacked `params` in place of those of `weights`."""
        has_state = weights.model_state is not None
        model = self.skeleton.fill(params, weights.buffers, inference)
        arguments = [model, batch] if self.takes_batch else [model]
        if self.has_key:
            stream = jax.random.fold_in(self.key, _LOSS_STREAM)
            arguments.append(jax.random.fold_in(stream, step if draw is None else draw))
        if has_state:
            arguments.append(fresh(weights.model_state))
        keywords = {"step": jnp.asarray(step, jnp.int32)} if self.has_step else {}
        loss, metrics, model_state = scoring.parts_of(
            self.loss_fn(*arguments, **keywords), self.has_aux, has_state
        )
        params, buffers = self.skeleton.after_call(model, params, weights.buffers)
        after = Weights(
            None if params is None else self.skeleton.pack(params),
            matching("model_state", model_state, weights.model_state),
            matching("model", buffers, weights.buffers),
        )
        return loss, (metrics, after)

    def gradient(self, state: TrainState, batch: Any) -> tuple[tuple[Array, Any], Any]:
        """What `loss` gives, and the gradient of the loss times any scale that the optimizer's state holds."""
        scale = loss_scale(state.opt_state)

        def scaled(params: Any) -> tuple[Array, Any]:
            loss, rest = self._loss_at(params, state.weights, batch, state.step)
            return loss if scale is None else at_least_float32(loss) * scale, (loss, rest)

        params = self.skeleton.unpack(state.weights.params, state.step)
        grads, results = jax.grad(scaled, has_aux=True, allow_int=True)(params)
        grads = jax.tree.map(lambda grad: jnp.conj(grad) if jnp.iscomplexobj(grad) else grad, grads)
        return results, self.skeleton.pack(grads)

    def weight_of(self, batch: Any) -> Any:
        """What a batch counts for in a mean."""
        if self.batch_weight is None:
            return np.float32(rows_in(batch) or 1)
        return at_least_float32(real_scalar("batch_weight", self.batch_weight(batch), kind=jnp.number))

    def optimizer_inputs(self, state: TrainState, batch: Any) -> tuple[History, Weights, Any, dict[str, Any]]:
        """A step's record, what its loss made of the weights, its gradient, and the keywords that `tx` needs."""
        (loss, (metrics, after)), grads = self.gradient(state, batch)
        extra = {}
        weight = None
        if self.batch_weight is not None:
            weight = extra["weight"] = self.weight_of(batch)
            loss, grads = scoring.zero_if_weightless(weight, (loss, grads))
        elif self.data is None and batch is not None:  # An iterable's batches may differ in size.
            weight = self.weight_of(batch)
            if not self._sums_gradients():
                extra["weight"] = weight
        extra["value"], extra["grad"] = loss, grads
        extra["value_fn"] = lambda params: self.loss(
            state.weights._replace(params=params), batch, state.step
        )[0]
        extra["check_every"] = self.check_every
        extra = {name: value for name, value in extra.items() if name in self.tx.needs}
        return History(loss, metrics, {}, weight), after, grads, extra

    @property
    def check_every(self) -> int:
        """How many losses make one check for `reduce_on_plateau`, or 0 if it watches the evaluations."""
        return 0 if self.evaluates_on_the_way else self.steps_per_check

    def _sums_gradients(self) -> bool:
        stages = self.tx.pipeline.descendants()
        return any(isinstance(stage, MultiSteps) and not stage.use_grad_mean for stage in stages)

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, History]:
        """The next state, and the loss and metrics at this one."""
        if self.is_private:
            return privacy.step(self, state, batch)
        return self.update(state, *self.optimizer_inputs(state, batch))

    def step_on_rows(self, state: TrainState, rows: Array | None) -> tuple[TrainState, History]:
        if self.is_private and self.batch_size:
            return privacy.step_on_a_sample(self, state)
        return self.step(state, self.read_batch(self.data, rows))

    def update(
        self, state: TrainState, record: History, after: Weights, grads: Any, extra: dict[str, Any]
    ) -> tuple[TrainState, History]:
        """The optimizer's half of a step, given what `optimizer_inputs` returns."""
        params = state.weights.params if after.params is None else after.params
        updates, opt_state = self.tx.update(grads, state.opt_state, params, **extra)
        saw_finite_loss = state.saw_finite_loss
        if saw_finite_loss is not None:
            is_finite = jnp.isfinite(record.losses)
            is_bad = skipped_all(state.opt_state, opt_state, 1) | ~is_finite
            after = self._unless_bad(is_bad, after, state.weights)
            saw_finite_loss = saw_finite_loss | is_finite
        weights = after._replace(params=apply_updates(params, updates))
        weights, opt_state = jax.tree.map(keep_dtype, (weights, opt_state), (state.weights, state.opt_state))
        moved = TrainState(state.step + 1, weights, opt_state, state.best, saw_finite_loss)
        return moved, record._replace(
            losses=at_least_float32(record.losses), metrics=as_arrays(record.metrics)
        )

    def _unless_bad(self, is_bad: Any, new: Weights, old: Weights) -> Weights:
        """The new statistics, unless they or their batch were bad. Random streams go on, or it might come again."""
        is_bad = is_bad | ~all_finite(new_statistics(old, new))

        def select(after: Array, before: Array) -> Array:
            return after if is_key(after) or after is before else jnp.where(is_bad, before, after)

        model_state, buffers = jax.tree.map(select, new[1:], old[1:])
        streams = {name: new.buffers[name] for name in self.skeleton.streams}
        return Weights(new.params, model_state, buffers | streams)

    # The weights to score

    def weights_to_score(self, state: TrainState, refresh: Callable[[Weights, Any], Weights]) -> Weights:
        """The optimizer's point to evaluate. If training ran elsewhere, `refresh(weights, step)` gives statistics."""
        weights = state.weights._replace(params=eval_params(self.tx, state.opt_state, state.weights.params))
        if weights.params is state.weights.params or not self._has_statistics(weights):
            return weights
        return refresh(weights, state.step)

    def needs_refresh(self, state: TrainState) -> bool:
        """Whether `weights_to_score` calls its `refresh`."""

        def params_if_elsewhere(params: Any, opt_state: Any) -> Any:
            scored = eval_params(self.tx, opt_state, params)
            return None if scored is params else scored

        if not self._has_statistics(state.weights):
            return False
        return jax.eval_shape(params_if_elsewhere, state.weights.params, state.opt_state) is not None

    def _has_statistics(self, weights: Weights) -> bool:
        if self.is_private:  # There no call may change them.
            return False
        return bool(jax.tree.leaves(weights.model_state)) or self.skeleton.has_statistics

    def refresh(self, weights: Weights, batch: Any, step: Any, number: Any) -> Weights:
        """`weights`, with statistics that have seen one more batch."""
        loss, (_, after) = self.loss(weights, batch, step, draw=number)
        return self._unless_bad(~jnp.isfinite(loss), after, weights)._replace(params=weights.params)

    def refresh_on_rows(self, table: Any, weights: Weights, step: Any, latest: int | None = None) -> Weights:
        """All the passes of a refresh, on the rows that `table` lists. A bound on `step` gives it a gradient."""
        passes = refresh_passes(step)

        def once(number: Array, weights: Weights) -> Weights:
            refreshed = self.refresh(
                weights, self.read_batch(self.data, rows_at(table, number)), step, number
            )
            return refreshed if latest is None else choose(number < passes, refreshed, weights)

        most = passes if latest is None else np.int32(refresh_passes(latest))
        return jax.lax.fori_loop(np.int32(0), most, once, weights)

    # Evaluating

    @property
    def evaluates_on_the_way(self) -> bool:
        return bool(self.evaluate_every or self.evaluate_at)

    @property
    def learns_from_evaluations(self) -> bool:
        """Whether `after_evaluation` changes anything."""
        return self.patience is not None or self._tells_a_plateau

    @property
    def _tells_a_plateau(self) -> bool:
        return "check_every" in self.tx.needs and not self.check_every

    def next_evaluation(self, step: int) -> float:
        return scoring.next_evaluation(step, self.evaluate_every, self.evaluate_at)

    def evaluates_the_end(self, has_diverged: bool = False) -> bool:
        """Whether a last step that is not on the schedule is evaluated all the same."""
        return not self.evaluates_on_the_way or (self.patience is not None and not has_diverged)

    def validate_batch(self, weights: Weights, step: Any, number: Any, batch: Any) -> tuple[Scores, Any]:
        """A held-out batch's scores and its weight. Every evaluation draws the same random numbers."""
        held_out = self.but(key=jax.random.fold_in(self.key, _VALIDATION_STREAM))
        loss, (metrics, _) = held_out.loss(weights, batch, step, draw=number, inference=True)
        return scoring.of_loss(loss, metrics, self.has_aux), self.weight_of(batch)

    def validate(self, weights: Weights, step: Any) -> Scores | None:
        """The weighted means over the batches of `validation`, the last of which is as short as it has to be."""
        if self.scores_training_loss:
            loss, (metrics, _) = self.loss(weights, self.validation, step)
            return scoring.of_loss(loss, metrics, self.has_aux and self.goal.monitor is not None)
        if self.validation is None:
            return None
        return scoring.mean_over_rows(
            lambda number, batch: self.validate_batch(weights, step, number, batch),
            self.validation,
            self.validation_batch_size,
        )

    def call_evaluate(self, weights: Weights) -> Any:
        assert self.evaluate_fn is not None
        model = self.skeleton.model(weights, inference=True)
        if weights.model_state is None:
            return self.evaluate_fn(model)
        return self.evaluate_fn(model, fresh(weights.model_state))

    def evaluate(self, weights: Weights, validated: Scores | None) -> Scores:
        """The scores of the validation data, joined by those of the user's `evaluate`."""
        scores = validated
        if self.evaluate_fn is not None:
            scores = scoring.joined(validated, scoring.checked(self.call_evaluate(weights)))
        self.goal.watched(scores)
        return scores

    def after_evaluation(self, state: TrainState, weights: Weights, scores: Scores) -> TrainState:
        """The state once early stopping and each `reduce_on_plateau` have seen the scores of these weights."""
        if not self.learns_from_evaluations:
            return state
        score = self.goal.required(scores)
        if self._tells_a_plateau:
            state = state._replace(opt_state=with_value(state.opt_state, self.goal.cost(score)))
        if state.best is None:
            return state
        best = self._best_after(state.best, weights, score, state.step)
        return state._replace(best=choose(self.has_patience_left(state), best, state.best))

    def _best_after(self, best: Best, weights: Weights, score: Any, step: Any) -> Best:
        """Small gains add up: patience runs out only if they never reach `min_delta` together."""
        score, step = keep_dtype(score, best.evaluation), keep_dtype(step, best.step)
        cost = self.goal.cost(score)
        is_finite = abs(cost) < math.inf
        is_gain = is_finite & (cost < self.goal.cost(best.to_beat) - self.min_delta)
        is_best = is_finite & (cost < self.goal.cost(best.evaluation))
        best = best._replace(waited=best.waited + 1)
        best = choose(is_gain, best._replace(waited=np.int32(0), to_beat=score), best)
        return choose(is_best, best._replace(evaluation=score, step=step, **weights._asdict()), best)

    # Ending

    def has_patience_left(self, state: TrainState) -> Any:
        if state.best is None or self.patience == math.inf:
            return np.True_
        return state.best.waited < self.patience

    def status(self, first: TrainState, last: TrainState, diverged: Any, is_at_end: Any) -> Any:
        """Why a run that went from one state to another has stopped, as a place in `ENDINGS`."""
        status = choose(self.has_patience_left(last) | is_at_end, FINISHED, STOPPED_EARLY)
        if last.saw_finite_loss is not None:
            steps = last.step - first.step
            learned_nothing = skipped_all(first.opt_state, last.opt_state, steps) | ~last.saw_finite_loss
            status = choose(learned_nothing & (steps > 0), ALL_SKIPPED, status)
        return choose(diverged, DIVERGED, status)


def weights_to_use(best: Best | None, last: Callable[[], Weights]) -> Weights:
    """The best weights if early stopping has found any, and otherwise the last that were scored."""
    if best is None:
        return last()
    if not is_traced(best.step) and best.step >= 0:
        return best.weights
    return choose(best.step >= 0, best.weights, last())


def refresh_passes(step: Any) -> Any:
    """Enough to renew all but 1% of an average of momentum 0.99, yet not far more work than the run so far."""
    return 5 * (min(step, 100) if isinstance(step, int | np.integer) else jnp.minimum(step, 100))
