"""One trial of a sweep: the methods of its `Problem`, traced as functions of plain arrays."""

import os
import threading
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.ranges import is_traced
from gradx.drivers import privacy, scoring
from gradx.drivers.data import rows_at, take_rows
from gradx.drivers.leaves import Flat, as_arrays, at_least_float32, from_rows, is_trainable, shapes_of
from gradx.drivers.loop import TrainState, choose, has_diverged, take_steps
from gradx.drivers.models import Skeleton, Weights
from gradx.drivers.packing import Packing
from gradx.drivers.problem import REFRESH_BATCHES, Problem, weights_to_use
from gradx.drivers.scoring import Scores
from gradx.drivers.tracing import Traced, trace
from gradx.sweeps.memory import Footprint, count_products, decompositions, intermediates
from gradx.sweeps.study import CURVE_POINTS, Study
from gradx.sweeps.trials import draws_by_batch, trace_trial

INDEX, FLAG = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), bool)
# An `evaluate` that runs on the host need not be safe in threads.
_ONE_AT_A_TIME = threading.RLock()


class Verdict(NamedTuple):
    """What an evaluation means for a trial. Fields are None where it changes nothing.

    Attributes:
        leaves: The state, now that early stopping and any plateau have seen the score.
        weights: The weights to use, which under `patience` are the best.
        status: How the trial ends if it stops here.
    """

    leaves: list[Array] | None
    weights: list[Array]
    status: Any
    has_patience_left: Any
    best_score: Any
    best_step: Any


class TracedTrial:
    """One trial of one structure. Making it traces the user's functions, and compiles nothing.

    Its programs take and give a `TrainState`, less its step, as the plain arrays of `layout`.

    Attributes:
        values: The shapes of the hyperparameters that are traced. The others are `static`.
        span: The optimizer's steps in one of the sweep's.
        counters: The leaves that count steps, and so may be the same in every trial.
        secret: Under DP-SGD, what the noise of all these trials comes from. It is empty if `tx` has a key.
        conclude: If `evaluate` cannot be traced, the second half of `score`, which follows the call on the host.
    """

    def __init__(self, study: Study, point: dict[str, Any], values: dict[str, Any]) -> None:
        self.study, self.values = study, values
        self.static = {name: value for name, value in point.items() if name not in values}
        self.batch_size, self.span = study.batch_size_at(point), study.span_at(point)
        self._point, self._tracing_error = point, Exception()
        self._traces_the_model = bool(values.keys() & study.init_args)
        self.evaluates_on_host = False
        # Known once `start` has been traced.
        self.skeleton: Skeleton
        self.state: TrainState
        self.refreshes: bool
        self.learns_from_evaluations: bool
        self.secret: bytes | None

        words, arrays = study.seeds.shape, study.dataset.batch_shapes(None)
        self.start = trace_trial(self._start, values, words)
        self.layout, self.weights_layout = Flat(self.state), Flat(self.state.weights)
        leaves, is_private = self.layout.shapes, self.secret is not None

        self.rows_a_step = None if is_private else self.batch_size and self.batch_size * self.span
        rows = self.rows_a_step and jax.ShapeDtypeStruct((self.rows_a_step,), np.int32)
        self.noise = privacy.ENTROPY if is_private else None
        self.step = trace_trial(self._step, values, words, leaves, arrays, rows, INDEX, self.noise)
        self.curve = jax.ShapeDtypeStruct((CURVE_POINTS,), jnp.result_type(float))
        self.has_diverged = trace(self._has_diverged, leaves, leaves, self.curve)

        self.refresh_table = None
        if self.refreshes and self.batch_size:
            self.refresh_table = jax.ShapeDtypeStruct((REFRESH_BATCHES, self.batch_size), np.int32)
        self.scoring_arrays = study.scoring_data.batch_shapes(None), arrays if self.refreshes else None
        self.is_running = None if study.patience is None else FLAG
        moment = self.is_running, INDEX, FLAG
        self.score = trace_trial(
            self._score, values, words, leaves, self.scoring_arrays, self.refresh_table, *moment
        )
        self.functions = [self.start, self.step, self.score]
        self._require_no_stored_tracers()
        self.score_shape = jax.ShapeDtypeStruct((), jnp.result_type(float))
        self.conclude = None
        if self.evaluates_on_host:
            self._try_on_host()
            weights = self.weights_layout.shapes
            self.conclude = trace_trial(
                self._conclude, values, words, leaves, weights, self.score_shape, *moment
            )

        self.starts_alike = not any(_affected_outputs(self.start, len(values)))
        self.counters = self._counters()
        jaxprs = _, step, score = [traced.program.jaxpr for traced in self.functions]
        stored, largest = intermediates(step)
        hot = self.layout.bytes + stored + largest
        # A call's input and output both exist, and so does a copy on the host.
        peak = hot + 2 * self.layout.bytes + 3 * intermediates(score)[1] + 8 * CURVE_POINTS
        products = count_products(step) // self.span
        self.footprint = Footprint(hot, peak, *decompositions(*jaxprs), draws_by_batch(*jaxprs), products)

    # The traced functions

    def _problem(
        self, values: dict[str, Any], words: Array, arrays: Any = None, held_out: Any = None
    ) -> Problem:
        study, folds = self.study, self.study.folds
        if folds is None:
            return study.problem(self.static | values, words, self.skeleton, held_out).but(data=arrays)
        fold = words[-1].astype(np.int32)
        if held_out is not None:
            held_out = take_rows(held_out, folds.held_out(fold, jnp))
        return study.problem(self.static | values, words, self.skeleton, held_out).but(
            data=arrays,
            read_batch=lambda arrays, places: take_rows(arrays, folds.training(fold, places, jnp)),
        )

    def _start(self, values: dict[str, Any], words: Array) -> list[Array]:
        with warnings.catch_warnings():
            # Libraries warn of a stored tracer. Other warnings come again on plain numbers.
            if self._traces_the_model:
                warnings.simplefilter("ignore")
            weights, self.skeleton = self.study.first_weights(self.static | values, words)
        self._first_leaves = Flat(weights).describe()
        problem = self._problem(values, words)
        self.secret = None
        if problem.is_private:
            _require_a_public_score(self.study)
            self.secret = os.urandom(16) if privacy.has_secret_key(problem.tx) else b""
        self.skeleton = replace(self.skeleton, packing=Packing.of(weights.params, problem.tx, fewest=3))
        state = as_arrays(
            problem.init(weights._replace(params=self.skeleton.pack(weights.params)), step=None)
        )
        self.state, self.refreshes = shapes_of(state), problem.needs_refresh(state)
        self.learns_from_evaluations = problem.learns_from_evaluations
        return Flat(state).flatten(state)

    def _step(
        self,
        values: dict[str, Any],
        words: Array,
        leaves: list[Array],
        arrays: Any,
        rows: Any,
        index: Array,
        noise: Any,
    ) -> tuple[list[Array], Array]:
        problem = self._problem(values, words, arrays).but(noise_entropy=noise)
        state = self.layout.unflatten(leaves)
        if self.span == 1:
            state, record = problem.step_on_rows(state._replace(step=index), rows)
            return self.layout.flatten(state._replace(step=None)), record.losses
        table = None if rows is None else rows.reshape(self.span, -1)
        state, history = take_steps(
            lambda state: problem.step_on_rows(state, rows_at(table, state.step)),
            state._replace(step=index * self.span),
            self.span,
        )
        return self.layout.flatten(state._replace(step=None)), history.losses.mean()

    def _has_diverged(self, before: list[Array], after: list[Array], curve: Array) -> Array:
        return has_diverged(self.layout.unflatten(before), self.layout.unflatten(after), curve)

    def _score(
        self, values: dict[str, Any], words: Array, leaves: list[Array], arrays: Any, table: Any, *moment: Any
    ) -> tuple[Scores | None, Any]:
        """The scores and the `Verdict`; or if `evaluate` needs the host, those of validation and the weights."""
        problem = self._problem(values, words, arrays[1], arrays[0])
        state = self.layout.unflatten(leaves)._replace(step=moment[1] * self.span)
        weights = problem.weights_to_score(state, lambda *at: problem.refresh_on_rows(table, *at))
        validated = problem.validate(weights, state.step)
        try:
            evaluated = problem.evaluate_fn and problem.call_evaluate(weights)
        except Exception as error:
            if self.values.keys() & self.study.evaluate_args:
                raise  # Those values are then tried as plain numbers.
            self.evaluates_on_host, self._tracing_error = True, error.with_traceback(None)
            return validated, self.weights_layout.flatten(weights)
        scores = (
            validated
            if problem.evaluate_fn is None
            else scoring.joined(validated, scoring.checked(evaluated))
        )
        scores = jax.tree.map(at_least_float32, scores)
        return scores, self._verdict(problem, state, weights, scores, moment[0], moment[2])

    def _conclude(
        self,
        values: dict[str, Any],
        words: Array,
        leaves: list[Array],
        weights: list[Array],
        score: Array,
        is_running: Any,
        step: Array,
        is_at_end: Array,
    ) -> Verdict:
        problem = self._problem(values, words).but(goal=replace(self.study.goal, monitor=None))
        state = self.layout.unflatten(leaves)._replace(step=step * self.span)
        return self._verdict(
            problem, state, self.weights_layout.unflatten(weights), score, is_running, is_at_end
        )

    def _verdict(
        self,
        problem: Problem,
        state: TrainState,
        weights: Weights,
        scores: Scores,
        is_running: Any,
        is_at_end: Any,
    ) -> Verdict:
        problem.goal.required(scores)
        after = problem.after_evaluation(state, weights, scores)
        best = after.best
        if best is not None:  # A trial that has stopped trains on beside the others of its chunk.
            best = choose(is_running, best, state.best)
        after = after._replace(best=best)
        # Guards count from zero.
        first = state._replace(step=0, opt_state=jax.tree.map(lambda leaf: 0, state.opt_state))
        return Verdict(
            self.layout.flatten(after._replace(step=None)) if problem.learns_from_evaluations else None,
            self.weights_layout.flatten(weights_to_use(best, lambda: weights)),
            problem.status(first, after, False, is_at_end),
            problem.has_patience_left(after),
            best and best.evaluation,
            best and best.step,
        )

    def _counters(self) -> list[int]:
        """The integers that start alike in every trial, and that no evaluation changes."""
        is_own = _affected_outputs(self.start, len(self.values) + 1)
        if self.learns_from_evaluations:
            judge = self.conclude or self.score
            outputs = judge.results.unflatten(judge.program.jaxpr.outvars)
            after = outputs.leaves if self.conclude else outputs[1].leaves
            before = judge.arguments[len(self.values) + 1 :]
            is_own = [own or new is not old for own, new, old in zip(is_own, after, before, strict=False)]
        return [
            index
            for index, leaf in enumerate(self.layout.shapes)
            if not leaf.shape and leaf.dtype.kind in "iu" and not is_own[index]
        ]

    # The model, outside the programs

    def _require_no_stored_tracers(self) -> None:
        """A number that a model keeps as a setting must be known. The error makes `find_structures` fix its value."""
        if not self._traces_the_model:
            return
        is_trained = Flat(self.study.first_shapes(self._point)[0]).describe() != self._first_leaves
        if is_trained or is_traced([function.constants for function in self.functions]):
            raise TypeError("The model stores a traced hyperparameter.")

    def weights_of(self, row: np.ndarray) -> Weights:
        """The weights that `score` gave, out of their row of bytes and unpacked."""
        weights = self.weights_layout.unflatten(from_rows(row, self.weights_layout.shapes))
        return jax.device_put(weights._replace(params=self.skeleton.unpack(weights.params)))

    def model_parts(self, weights: Weights, point: dict[str, Any]) -> tuple[Weights, Skeleton]:
        """Unpacked weights and their skeleton, with the point's own value of any setting that no program reads."""
        if not self._traces_the_model:
            return weights, replace(self.skeleton, packing=None)
        shapes, skeleton = self.study.first_shapes(point)
        return jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(weights)), skeleton

    def on_host(self, weights: Weights, point: dict[str, Any], seed: int) -> Scores:
        """What `evaluate` gives when it is called as plain Python."""
        return jax.tree.map(np.asarray, scoring.checked(self._call_evaluate(weights, point, seed)))

    def _call_evaluate(self, weights: Weights, point: dict[str, Any], seed: int) -> Any:
        study = self.study
        with _ONE_AT_A_TIME:
            weights, skeleton = self.model_parts(weights, point)
            return study.problem(
                point, study.seeds.words[seed], skeleton, study.held_out(seed)
            ).call_evaluate(weights)

    def _try_on_host(self) -> None:
        """Calls `evaluate` on made-up weights, so that a fault of its own is raised before any training."""
        generator = np.random.default_rng(0)

        def made_up(leaf: Array) -> Any:
            return (
                (0.1 * generator.normal(size=leaf.shape)).astype(leaf.dtype) if is_trainable(leaf) else leaf
            )

        blank = self.weights_of(np.zeros(self.weights_layout.bytes, np.uint8))
        weights = blank._replace(params=jax.device_put(jax.tree.map(made_up, blank.params)))
        try:
            result = self._call_evaluate(weights, self._point, 0)
        except Exception as error:
            if str(error) == str(self._tracing_error):
                raise
            return  # The made-up weights may be to blame.
        self.study.goal.required(scoring.joined(self.score.shapes[0], scoring.checked(result)))


def _require_a_public_score(study: Study) -> None:
    if study.scores_training_loss or study.folds:
        raise ValueError(
            "Under DP-SGD, a score on the training data has no noise, so it must not choose the winner. "
            "Pass validation or evaluate, on data that is not private, and leave out folds."
        )


def _affected_outputs(traced: Traced, inputs: int) -> list[bool]:
    """For each result, whether the first `inputs` arguments may affect it."""
    jaxpr, affected = traced.program.jaxpr, set(map(id, traced.arguments[:inputs]))
    for equation in jaxpr.eqns:
        if not affected.isdisjoint(map(id, equation.invars)):
            affected.update(map(id, equation.outvars))
    return [id(result) in affected for result in jaxpr.outvars]
