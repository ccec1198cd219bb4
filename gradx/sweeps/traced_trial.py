"""One trial of a sweep as three traced functions: start, step and score."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage
from gradx.drivers import scoring
from gradx.drivers.batches import rows_at, take_rows
from gradx.drivers.data import Dataset
from gradx.drivers.fingerprints import displaced
from gradx.drivers.guards import skipped_all, survives_bad_steps
from gradx.drivers.leaves import Flat, as_arrays, from_rows, shapes_of
from gradx.drivers.loop import take_steps
from gradx.drivers.models import Skeleton, Weights, fresh, split_model
from gradx.drivers.objective import (
    REFRESH_BATCHES,
    Carry,
    Objective,
    at_least_float32,
)
from gradx.drivers.packing import Packing
from gradx.drivers.scoring import Scores
from gradx.drivers.tracing import Traced
from gradx.sweeps.memory import Footprint, decompositions, intermediates
from gradx.sweeps.study import CURVE_POINTS, Study
from gradx.sweeps.trials import draws_by_batch, trace_trial

INDEX = jax.ShapeDtypeStruct((), np.int32)
# An `evaluate` that runs on the host need not be safe in threads.
_ONE_AT_A_TIME = threading.RLock()


class TracedTrial:
    """One trial of one structure. Making it traces the user's functions, and compiles nothing.

    Its three programs take and give the carry as the plain arrays of `layout`.

    Attributes:
        span: The optimizer's steps in one of the sweep's.
        evaluates_on_host: Whether `evaluate` cannot be traced, so that `score` leaves it to `on_host`.
    """

    def __init__(self, study: Study, static: dict[str, Any], values: dict[str, Any]) -> None:
        self.study, self.values, self.static = study, values, static
        self._training = Dataset(None, study.training_rows)
        self.batch_size = self._training.check_batch_size(static.get("batch_size", study.batch_size))
        self.span = self._training.steps_to_cover(self.batch_size) if study.counts_epochs else 1
        self.rows_a_step = self.batch_size and self.batch_size * self.span
        self.evaluates_on_host = self._is_evaluating = False
        # Known once `start` has been traced.
        self.skeleton: Skeleton
        self.packing: Packing
        self.carry: Carry
        self.refreshes: bool

        words, arrays = study.seeds.shape, study.dataset.batch_shapes(None)
        self.start = trace_trial(self._start, values, words)
        self.layout, self.weights_layout = Flat(self.carry), Flat(self.carry.weights)
        self.strict = not survives_bad_steps(self.carry.opt_state)
        self.starts_alike = not any(_affected_outputs(self.start, len(values)))
        varied = _affected_outputs(self.start, len(values) + 1)
        self.counters = [
            index
            for index, leaf in enumerate(self.layout.shapes)
            if not leaf.shape and leaf.dtype.kind in "iu" and not varied[index]
        ]
        rows = self.rows_a_step and jax.ShapeDtypeStruct((self.rows_a_step,), np.int32)
        self.step = trace_trial(self._step, values, words, self.layout.shapes, arrays, rows, INDEX)
        self.refresh_table = None
        if self.refreshes and self.batch_size:
            self.refresh_table = jax.ShapeDtypeStruct((REFRESH_BATCHES, self.batch_size), np.int32)
        self.scoring_arrays = study.scoring_data.batch_shapes(None), arrays if self.refreshes else None
        scoring_inputs = values, words, self.layout.shapes, self.scoring_arrays, self.refresh_table, INDEX
        try:
            self.score = trace_trial(self._score, *scoring_inputs)
        except Exception as error:
            if not self._needs_the_host(error):
                raise
            self.evaluates_on_host = True
            self.score = trace_trial(self._score, *scoring_inputs)

        self.functions = [self.start, self.step, self.score]
        jaxprs = _, step, score = [traced.program.jaxpr for traced in self.functions]
        stored, largest = intermediates(step)
        hot = self.layout.bytes + stored + largest
        # A call's input and output both exist, and so does a copy on the host.
        peak = hot + 2 * self.layout.bytes + 3 * intermediates(score)[1] + 8 * CURVE_POINTS
        self.footprint = Footprint(hot, peak, *decompositions(*jaxprs), draws_by_batch(*jaxprs))

    def _needs_the_host(self, error: Exception) -> bool:
        """Whether `error` came from tracing `evaluate`, and does not come again on real arrays."""
        if not self._is_evaluating or self.values.keys() & self.study.evaluate_args:
            return False  # Those values are then tried as plain numbers.
        blank = self.weights_of(np.zeros(self.weights_layout.bytes, np.uint8))
        try:
            scores = self.on_host(
                blank._replace(params=jax.device_put(displaced(blank.params, absolute=0.1))), 0
            )
        except Exception as again:
            if self._is_evaluating:  # The made-up weights may be to blame.
                return str(again) != str(error)
            raise
        if not self.study.validation:
            self.study.goal.required(scores)
        return True

    def _bind(self, fn: Any, names: tuple[str, ...], values: dict[str, Any]) -> Callable[..., Any]:
        point = self.static | values
        return functools.partial(fn, **{name: point[name] for name in names if name in point})

    def optimizer(self, values: dict[str, Any]) -> Stage:
        return self.study.optimizer_at(self.static | values)

    def objective(self, values: dict[str, Any], packed: bool = True) -> Objective:
        study = self.study
        return Objective(
            self._bind(study.loss_fn, study.loss_args, values),
            study.has_key,
            study.has_aux,
            self.skeleton,
            self._training.steps_per_epoch(self.batch_size),
            self.packing if packed else Packing(),
            study.takes_batch,
        )

    def first_model(self, values: dict[str, Any], words: Array) -> tuple[Any, Any]:
        """What `init_fn` makes, and the first model state."""
        study = self.study
        try:
            model = self._bind(study.init_fn, study.init_args, values)(study.seeds.wrap(words))
        except Exception as error:
            error.add_note(
                "sweep called init_fn(key). To start every trial from one model, pass lambda key: model."
            )
            raise
        if study.model_state is not True:
            return model, fresh(study.model_state)
        if not isinstance(model, tuple | list) or len(model) != 2:
            raise TypeError("With model_state=True, init_fn must return (params, model_state).")
        return model[0], model[1]

    def first_weights(self, values: dict[str, Any], words: Array) -> tuple[Weights, Skeleton]:
        model, model_state = self.first_model(values, words)
        params, buffers, skeleton = split_model("The result of init_fn", model)
        return Weights(params, as_arrays(model_state), buffers), skeleton

    def measure(
        self, objective: Objective, values: dict[str, Any], weights: Weights, batch: Any, key: Array | None
    ) -> Scores:
        """The scores of `evaluate`, or without it those of the loss on `batch`."""
        study = self.study
        if study.evaluate is None:
            assert key is not None
            objective = replace(objective, inference=bool(study.folds))
            scores = scoring.on_batch(objective, weights, batch, key, study.steps * self.span)
            return scores["loss"] if study.has_aux and study.goal.monitor is None else scores
        evaluate, held_out = (
            self._bind(study.evaluate, study.evaluate_args, values),
            [batch] * bool(study.folds),
        )
        self._is_evaluating = True
        scores = objective.score(lambda model, *state: evaluate(model, *held_out, *state), weights)
        self._is_evaluating = False
        return scoring.checked(scores)

    def on_host(self, weights: Weights, seed: int) -> Scores:
        """What `evaluate` gives when it is called as plain Python."""
        folds = self.study.folds
        batch = folds and self.study.dataset.take(folds.held_out(seed % folds.count))
        objective = Objective(self.study.loss_fn, False, False, self.skeleton)
        with _ONE_AT_A_TIME:
            return jax.tree.map(float, self.measure(objective, {}, weights, batch, None))

    def weights_of(self, row: np.ndarray) -> Weights:
        """The weights that `score` gave, out of their row of bytes."""
        weights = self.weights_layout.unflatten(from_rows(row, self.weights_layout.shapes))
        return jax.device_put(weights._replace(params=self.packing.unpack(weights.params)))

    def _start(self, values: dict[str, Any], words: Array) -> list[Array]:
        tx, (weights, self.skeleton) = self.optimizer(values), self.first_weights(values, words)
        self.packing = Packing.of(weights.params, tx, fewest=3) if self.study.packs else Packing()
        params = self.packing.pack(weights.params)
        carry = Carry(params, as_arrays(tx.init(params)), weights.model_state, weights.buffers)
        self.carry, self.refreshes = shapes_of(carry), self.objective(values).has_stale_statistics(carry, tx)
        return Flat(carry).flatten(carry)

    def _step(
        self, values: dict[str, Any], words: Array, leaves: list[Array], arrays: Any, rows: Any, index: Array
    ) -> tuple[list[Array], Array]:
        objective, tx, key = self.objective(values), self.optimizer(values), self.study.seeds.wrap(words)

        def step(carry: Carry, rows: Any, index: Array) -> tuple[Carry, Array]:
            batch = take_rows(arrays, self.study.rows_to_train(words, rows))
            return objective.step(carry, tx, batch, key, index)[:2]

        def part(carry: Carry, number: Array) -> tuple[Carry, Array]:
            return step(carry, rows_at(rows.reshape(self.span, -1), number), index * self.span + number)

        carry = self.layout.unflatten(leaves)
        if self.span == 1:
            carry, loss = step(carry, rows, index)
        else:
            carry, losses = take_steps(part, carry, None, (0, self.span))
            loss = losses.mean()
        return self.layout.flatten(carry), loss

    def _score(
        self, values: dict[str, Any], words: Array, leaves: list[Array], arrays: Any, table: Any, step: Array
    ) -> tuple[Scores | None, Any, list[Array]]:
        """The scores; whether the optimizer skipped every step, if it can skip; and the weights that were scored."""
        study, step = self.study, step * self.span
        carry, objective, key = (
            self.layout.unflatten(leaves),
            self.objective(values),
            self.study.seeds.wrap(words),
        )
        weights = carry.to_evaluate(self.optimizer(values))
        if self.refreshes:
            weights = objective.refresh_on_rows(
                weights,
                lambda rows: take_rows(arrays[1], self.study.rows_to_train(words, rows)),
                table,
                key,
                step,
            )
        validated = measured = None
        if study.validation:
            validated = scoring.on_all_rows(objective, weights, key, arrays[0], self.batch_size)
        if not self.evaluates_on_host and (study.evaluate or not study.validation):
            held_out = study.folds.held_out(words[-1].astype(np.int32), jnp) if study.folds else None
            measured = self.measure(objective, values, weights, take_rows(arrays[0], held_out), key)
        scores = jax.tree.map(at_least_float32, scoring.joined(validated, measured))
        if not self.evaluates_on_host:
            study.goal.required(scores)
        first = jax.tree.map(lambda leaf: 0, carry.opt_state)  # Guards count from zero.
        skipped = None if self.strict else jnp.asarray(skipped_all(first, carry.opt_state, step))
        return scores, skipped, self.weights_layout.flatten(weights)


def _affected_outputs(traced: Traced, inputs: int) -> list[bool]:
    """For each result, whether the first `inputs` arguments may affect it."""
    jaxpr, affected = traced.program.jaxpr, set(map(id, traced.arguments[:inputs]))
    for equation in jaxpr.eqns:
        if not affected.isdisjoint(map(id, equation.invars)):
            affected.update(map(id, equation.outvars))
    return [id(result) in affected for result in jaxpr.outvars]
