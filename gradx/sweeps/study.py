"""A sweep's problem, and one trial of it as three traced functions: start, step and score."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage
from gradx.drivers.arguments import key_words
from gradx.drivers.batches import take_rows
from gradx.drivers.data import Dataset
from gradx.drivers.guards import skipped_all, survives_bad_steps
from gradx.drivers.leaves import Flat, as_arrays, from_rows, shapes_of
from gradx.drivers.models import Skeleton, Weights, fresh, split_model
from gradx.drivers.objective import (
    REFRESH_BATCHES,
    Carry,
    Objective,
    as_optimizer,
    at_least_float32,
    real_scalar,
)
from gradx.drivers.packing import Packing
from gradx.drivers.tracing import Traced
from gradx.sweeps.memory import Footprint, decompositions, intermediates, require_memory
from gradx.sweeps.trials import draws_by_batch, trace_trial

_CURVE_POINTS = 100
_SCORING_ROWS = 4096
INDEX = jax.ShapeDtypeStruct((), np.int32)


class Seeds:
    """The key of each seed. Seed 0 has the key that was passed in, and every point shares them all.

    With `folds`, each key comes that many times in a row, and its words end in the number of the fold.
    """

    def __init__(self, key: Array, count: int, folds: int | None = None) -> None:
        require_memory(f"{count:,} seeds", 1000 * count, "Use fewer.")
        first = key_words(key)
        others = [
            np.random.SeedSequence(first.tolist(), spawn_key=(seed,)).generate_state(len(first))
            for seed in range(1, count)
        ]
        self.words = np.stack([first, *others])
        self.count, self.folds, self._width = count, folds, len(first)
        if folds:
            numbers = np.tile(np.arange(folds, dtype=first.dtype), count)
            self.words = np.column_stack([self.words.repeat(folds, axis=0), numbers])
        self._dtype: Any = key.dtype
        self.shape = jax.ShapeDtypeStruct(self.words.shape[1:], first.dtype)

    def __len__(self) -> int:
        return len(self.words)

    def wrap(self, words: Any) -> Array:
        return jax.random.wrap_key_data(words[: self._width] if self.folds else words, dtype=self._dtype)

    def key_words(self, seed: int) -> tuple[int, ...]:
        return tuple(self.words[seed, : self._width].tolist())


class Folds:
    """The rows of the data, shuffled once and cut into equal parts. The few that are left over always train."""

    def __init__(self, count: int, rows: int) -> None:
        if count > rows:
            raise ValueError(f"folds is {count}, but data has only {rows} rows. Use fewer folds.")
        self.count, self.size = count, rows // count
        self._order = np.random.RandomState(0).permutation(rows).astype(np.int32)

    def training(self, fold: Any, places: Any = None, xp: Any = np) -> Any:
        """The rows at these places of the fold's training data, or all of them."""
        places = xp.arange(len(self._order) - self.size) if places is None else places
        return xp.asarray(self._order)[places + self.size * (places >= fold * self.size)]

    def held_out(self, fold: Any, xp: Any = np) -> Any:
        return xp.asarray(self._order)[fold * self.size + xp.arange(self.size)]


@dataclass(frozen=True, eq=False)
class Study:
    loss_fn: Callable[..., Any]
    init_fn: Callable[..., Any]
    optimizer: Callable[..., Any]
    evaluate: Callable[..., Any] | None
    dataset: Dataset
    steps: int
    batch_size: int | None
    seeds: Seeds
    has_key: bool
    has_aux: bool
    model_state: Any
    loss_args: tuple[str, ...]
    init_args: tuple[str, ...]
    evaluate_args: tuple[str, ...]
    folds: Folds | None = None
    packs: bool = True

    @property
    def training_rows(self) -> int:
        return self.dataset.rows - (self.folds.size if self.folds else 0)

    def rows_to_train(self, words: Array, places: Any) -> Any:
        """The rows of the data at these places of what a trial trains on. None stands for all of them."""
        return self.folds.training(words[-1].astype(np.int32), places, jnp) if self.folds else places

    def for_optimizer(self, values: dict[str, Any]) -> dict[str, Any]:
        elsewhere = {"batch_size", *self.loss_args, *self.init_args, *self.evaluate_args}
        return {name: value for name, value in values.items() if name not in elsewhere}

    def optimizer_at(self, values: dict[str, Any]) -> Stage:
        keywords = self.for_optimizer(values)
        try:
            tx = self.optimizer(**keywords)
        except TypeError as error:
            error.add_note(
                f"sweep called the optimizer with the keywords {list(keywords)}. Send a name elsewhere with "
                "loss_args or init_args, and fix other arguments with functools.partial."
            )
            raise
        return as_optimizer("The result of optimizer(...)", tx)

    @property
    def curve_stride(self) -> int:
        """The steps that each point of a learning curve averages over."""
        return -(-self.steps // _CURVE_POINTS)

    @property
    def curve_length(self) -> int:
        return -(-self.steps // self.curve_stride)

    @functools.cached_property
    def scoring_data(self) -> Dataset:
        """Without `evaluate`, a trial's score is its loss on these rows."""
        dataset = self.dataset
        if self.folds:
            return dataset
        if self.evaluate is not None:
            return Dataset(None, 0)
        if dataset.rows <= _SCORING_ROWS or self.batch_size is None:
            return dataset
        rows = np.sort(np.random.default_rng(0).choice(dataset.rows, _SCORING_ROWS, replace=False))
        return Dataset(jax.tree.map(lambda leaf: leaf[rows], dataset.arrays), _SCORING_ROWS)


class TracedTrial:
    """One trial of one structure. Making it traces the user's functions, and compiles nothing.

    Its three programs take and give the carry as the plain arrays of `layout`.
    """

    def __init__(self, study: Study, static: dict[str, Any], values: dict[str, Any]) -> None:
        self.study, self.values, self.static = study, values, static
        self._training = Dataset(None, study.training_rows)
        self.batch_size = self._training.check_batch_size(static.get("batch_size", study.batch_size))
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
        rows = self.batch_size and jax.ShapeDtypeStruct((self.batch_size,), np.int32)
        self.step = trace_trial(self._step, values, words, self.layout.shapes, arrays, rows, INDEX)
        self.refresh_table = None
        if self.refreshes and self.batch_size:
            self.refresh_table = jax.ShapeDtypeStruct((REFRESH_BATCHES, self.batch_size), np.int32)
        self.scoring_arrays = study.scoring_data.batch_shapes(None), arrays if self.refreshes else None
        self.score = trace_trial(
            self._score, values, words, self.layout.shapes, self.scoring_arrays, self.refresh_table, INDEX
        )

        self.functions = [self.start, self.step, self.score]
        jaxprs = _, step, score = [traced.program.jaxpr for traced in self.functions]
        stored, largest = intermediates(step)
        hot = self.layout.bytes + stored + largest
        # A call's input and output both exist, and so does a copy on the host.
        peak = hot + 2 * self.layout.bytes + 3 * intermediates(score)[1] + 8 * _CURVE_POINTS
        self.footprint = Footprint(hot, peak, *decompositions(*jaxprs), draws_by_batch(*jaxprs))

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
        )

    def first_model(self, values: dict[str, Any], words: Array) -> tuple[Any, Any]:
        """What `init_fn` makes, and the first model state."""
        study = self.study
        model = self._bind(study.init_fn, study.init_args, values)(study.seeds.wrap(words))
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
        self, objective: Objective, values: dict[str, Any], weights: Weights, batch: Any, key: Array
    ) -> Array:
        study = self.study
        if study.evaluate is None:
            if study.folds:
                loss_fn, model = objective.loss_fn, objective.model(weights, inference=True)
                objective = replace(objective, loss_fn=lambda _, *rest: loss_fn(model, *rest))
            return at_least_float32(objective(weights, batch, key, study.steps)[0])
        evaluate, held_out = (
            self._bind(study.evaluate, study.evaluate_args, values),
            [batch] * bool(study.folds),
        )
        score = objective.score(lambda model, *state: evaluate(model, *held_out, *state), weights)
        return at_least_float32(real_scalar("evaluate", score, kind=jnp.number))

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
        carry, batch, key = (
            self.layout.unflatten(leaves),
            take_rows(arrays, self.study.rows_to_train(words, rows)),
            self.study.seeds.wrap(words),
        )
        carry, loss, _ = self.objective(values).step(carry, self.optimizer(values), batch, key, index)
        return self.layout.flatten(carry), loss

    def _score(
        self, values: dict[str, Any], words: Array, leaves: list[Array], arrays: Any, table: Any, step: Array
    ) -> tuple[Array, list[Array]]:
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
        folds = self.study.folds
        held_out = folds.held_out(words[-1].astype(np.int32), jnp) if folds else None
        score = self.measure(objective, values, weights, take_rows(arrays[0], held_out), key)
        if not self.strict:
            # Guards count from zero. A trial that has skipped every step has failed, whatever its first weights score.
            first = jax.tree.map(lambda leaf: 0, carry.opt_state)
            score = jnp.where(skipped_all(first, carry.opt_state, step), jnp.inf, score)
        return score, self.weights_layout.flatten(weights)


def _affected_outputs(traced: Traced, inputs: int) -> list[bool]:
    """For each result, whether the first `inputs` arguments may affect it."""
    jaxpr, affected = traced.program.jaxpr, set(map(id, traced.arguments[:inputs]))
    for equation in jaxpr.eqns:
        if not affected.isdisjoint(map(id, equation.invars)):
            affected.update(map(id, equation.outvars))
    return [id(result) in affected for result in jaxpr.outvars]
