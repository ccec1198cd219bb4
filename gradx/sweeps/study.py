"""A sweep's problem, and one trial of it as three traced functions: start, step and score."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from gradx.core import eval_params
from gradx.sweeps.memory import Footprint, decompositions, intermediates
from gradx.training.arguments import key_words
from gradx.training.batches import Dataset
from gradx.training.leaves import Layout, Static, as_arrays, split_model
from gradx.training.objective import (
    Carry,
    Objective,
    as_optimizer,
    at_least_float32,
    require_trainable,
    score_of,
    survives_bad_steps,
)
from gradx.training.packing import Packing

_CURVE_POINTS = 100
_SCORING_ROWS = 4096


class Seeds:
    """The key of each seed. Seed 0 has the key that was passed in, and every point shares them all."""

    def __init__(self, key: Array, count: int) -> None:
        first = key_words(key)
        others = [
            np.random.SeedSequence(first.tolist(), spawn_key=(seed,)).generate_state(len(first))
            for seed in range(1, count)
        ]
        self.words = np.stack([first, *others])
        self._dtype: Any = key.dtype
        self.shape = jax.ShapeDtypeStruct(first.shape, first.dtype)

    def __len__(self) -> int:
        return len(self.words)

    def wrap(self, words: Any) -> Array:
        return jax.random.wrap_key_data(words, dtype=self._dtype)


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

    def optimizer_at(self, values: dict[str, Any]) -> Any:
        elsewhere = {"batch_size", *self.loss_args, *self.init_args, *self.evaluate_args}
        keywords = {name: value for name, value in values.items() if name not in elsewhere}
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
        if self.evaluate is not None:
            return Dataset(None, 0)
        if dataset.rows <= _SCORING_ROWS or self.batch_size is None:
            return dataset
        rows = np.sort(np.random.default_rng(0).choice(dataset.rows, _SCORING_ROWS, replace=False))
        return Dataset(jax.tree.map(lambda leaf: leaf[rows], dataset.arrays), _SCORING_ROWS)


class TracedTrial:
    """One trial of one structure. Making it traces the user's functions, and compiles nothing."""

    def __init__(self, study: Study, static: dict[str, Any], values: dict[str, Any]) -> None:
        self.study, self.values, self._static = study, values, static
        self.batch_size = study.dataset.check_batch_size(static.get("batch_size", study.batch_size))
        self.packing: Packing  # Known once `start` has been traced.
        self.start, self.step, self.score = jax.jit(self._start), jax.jit(self._step), jax.jit(self._score)

        key, index = study.seeds.shape, jax.ShapeDtypeStruct((), np.int32)
        start = self.start.trace(values, key)
        self.carry: Carry = start.out_info
        self.starts_alike = not any(_affected_outputs(start.jaxpr.jaxpr, len(values)))
        self.batch = study.dataset.batch_shapes(self.batch_size)
        self.scoring_batch = study.scoring_data.batch_shapes(None)
        self.layout = Layout(self.carry)
        varied = _affected_outputs(start.jaxpr.jaxpr, len(values) + 1)
        self.counters = [
            index
            for index, leaf in enumerate(self.layout.shapes)
            if not leaf.shape and leaf.dtype.kind in "iu" and not varied[index]
        ]
        self.weights_layout = Layout((self.carry.params, self.carry.model_state))
        self.strict = not survives_bad_steps(self.carry.opt_state)
        step = self.step.trace(self.carry, values, self.batch, key, index).jaxpr
        score = self.score.trace(self.carry, values, self.scoring_batch, key).jaxpr
        stored, largest = intermediates(step)
        hot = self.layout.bytes + stored + largest
        # A call's input and output both exist, and so does a copy on the host.
        peak = hot + 2 * self.layout.bytes + 3 * intermediates(score)[1] + 8 * _CURVE_POINTS
        self.footprint = Footprint(hot, peak, *decompositions(start.jaxpr, step, score))

    def _bind(self, fn: Any, names: tuple[str, ...], values: dict[str, Any]) -> Callable[..., Any]:
        return functools.partial(fn, **{name: (self._static | values)[name] for name in names})

    def objective(self, values: dict[str, Any]) -> Objective:
        study = self.study
        loss_fn = Static(self._bind(study.loss_fn, study.loss_args, values))
        return Objective(loss_fn, study.has_key, study.has_aux, study.model_state is not None, self.packing)

    def initialise(self, values: dict[str, Any], words: Array) -> tuple[Any, Any]:
        study = self.study
        model = self._bind(study.init_fn, study.init_args, values)(study.seeds.wrap(words))
        model_state = study.model_state
        if model_state is True:
            if not isinstance(model, tuple | list) or len(model) != 2:
                raise TypeError("With model_state=True, init_fn must return (params, model_state).")
            model, model_state = model
        params, skeleton = split_model(model)
        require_trainable("The result of init_fn", params)
        self.packing = Packing.of(params, skeleton, study.optimizer_at(self._static | values), fewest=3)
        return self.packing.pack(params), as_arrays(model_state)

    def measure(self, weights: tuple[Any, Any], values: dict[str, Any], batch: Any, words: Array) -> Array:
        study, (params, model_state) = self.study, weights
        if study.evaluate is None:
            loss, _ = self.objective(values)(params, batch, study.seeds.wrap(words), study.steps, model_state)
            return at_least_float32(loss)
        evaluate = self._bind(study.evaluate, study.evaluate_args, values)
        return score_of(evaluate, self.packing.fill(params), model_state)

    def _start(self, values: dict[str, Any], words: Array) -> Carry:
        tx = self.study.optimizer_at(self._static | values)
        params, model_state = self.initialise(values, words)
        return Carry(params, as_arrays(tx.init(params)), model_state)

    def _step(self, carry: Carry, values: dict[str, Any], batch: Any, words: Array, index: Array) -> tuple:
        tx = self.study.optimizer_at(self._static | values)
        return self.objective(values).step(carry, tx, batch, self.study.seeds.wrap(words), index)[:2]

    def _score(self, carry: Carry, values: dict[str, Any], batch: Any, words: Array) -> tuple[Array, Any]:
        tx = self.study.optimizer_at(self._static | values)
        weights = eval_params(tx, carry.opt_state, carry.params), carry.model_state
        return self.measure(weights, values, batch, words), weights


def _affected_outputs(jaxpr: Any, inputs: int) -> list[bool]:
    """For each result, whether the first `inputs` arguments may affect it."""
    affected = set(map(id, jaxpr.invars[:inputs]))
    for equation in jaxpr.eqns:
        if not affected.isdisjoint(map(id, equation.invars)):
            affected.update(map(id, equation.outvars))
    return [id(result) in affected for result in jaxpr.outvars]
