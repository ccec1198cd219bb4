"""The loop of `fit` for data that is arrays."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage, xla
from gradx.drivers import cache, compiling
from gradx.drivers.arguments import key_words
from gradx.drivers.batches import Shuffle, rows_at, take_rows, window_length
from gradx.drivers.data import Dataset
from gradx.drivers.leaves import all_finite, size_in_bytes
from gradx.drivers.loop import take_steps
from gradx.drivers.models import Weights
from gradx.drivers.objective import REFRESH_BATCHES, Carry, Objective
from gradx.drivers.tracing import Program, Traced, trace
from gradx.training.logbook import Log
from gradx.training.loops import Batch, Stretch, logged_step
from gradx.training.placement import Placement

_HISTORY_BYTES = 2**22


def step_on_rows(
    objective: Objective,
    placement: Placement,
    carry: Carry,
    tx: Stage,
    arrays: Any,
    key: Array,
    batch_size: int | None,
) -> Traced:
    """A step, as a function of `(carry, tx, arrays, key, rows, index)`."""

    def step(carry: Carry, tx: Stage, arrays: Any, key: Array, rows: Any, index: Array) -> Any:
        return logged_step(objective, carry, tx, placement.split(take_rows(arrays, rows)), key, index)

    return trace(step, carry, tx, arrays, key, batch_size and np.zeros(batch_size, np.int32), np.int32(0))


class ArrayLoop:
    """Many steps a call, on minibatches gathered from arrays that stay on the device."""

    def __init__(
        self,
        objective: Objective,
        placement: Placement,
        step: Traced,
        tx: Stage,
        key: Array,
        dataset: Dataset,
        arrays: Any,
        batch_size: int | None,
        steps: int,
    ) -> None:
        self._step, self._steps = step, steps
        self._objective, self._placement, self._tx, self._key = objective, placement, tx, key
        self._dataset, self._arrays, self._batch_size = dataset, arrays, batch_size
        self._shuffle = (
            Shuffle(tuple(key_words(key).tolist()), dataset.rows, batch_size) if batch_size else None
        )
        self._table: tuple[int, Any] = (-1, None)
        self._refresh: Callable[..., Weights] | None = None

    def first_batch(self) -> Any:
        return self._dataset.take(self._shuffle.table(0, 1)[0] if self._shuffle else slice(None))

    def batch_at(self, step: int) -> Batch:
        rows = self._shuffle.table(step, 1)[0] if self._shuffle else np.arange(self._dataset.rows)
        return Batch(step, self._dataset.take(rows), rows)

    def _batch(self, arrays: Any, rows: Array | None) -> Any:
        return self._placement.split(take_rows(arrays, rows))

    def record(self, carry: Carry) -> Log:
        self._inputs = (
            self._placement.put(self._step.constants),
            jax.tree.leaves((self._tx, self._arrays, self._key)),
        )
        record = self._step.shapes[1]
        self._window = max(1, min(window_length(self._batch_size), _HISTORY_BYTES // size_in_bytes(record)))
        params = len(jax.tree.leaves(carry.params))
        device = next(iter(jax.tree.leaves(carry)[0].devices()))
        is_brief = compiling.is_brief(device, self._steps, size_in_bytes(carry.params))
        options = compiling.untuned(device, self._step) if is_brief else None
        static = self._step.program, self._window, params, xla.platform_of(device) != "cpu"
        self._train = cache.jitted(train, *static, compiler_options=options)
        return record

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch:
        first = start - start % self._window
        stop = min(stop, first + self._window)
        if self._shuffle and self._table[0] != first:
            self._table = (first, jax.device_put(self._shuffle.table(first, self._window)))
        leaves, history, finite = self._train(
            jax.tree.leaves(carry), *self._inputs, self._table[1], np.int32(start), np.int32(stop)
        )
        columns = [np.asarray(column)[: stop - start].copy() for column in history]
        carry, log = self._step.results.unflatten(leaves + columns)
        return Stretch(carry, log, bool(finite))

    def refresh(self, weights: Weights, step: int) -> Weights:
        def refresh(weights: Weights, arrays: Any, *rest: Any) -> Weights:
            return self._objective.refresh_on_rows(weights, functools.partial(self._batch, arrays), *rest)

        table = self._shuffle and self._shuffle.table(0, REFRESH_BATCHES)
        arguments = weights, self._arrays, table, self._key, np.int32(step)
        self._refresh = self._refresh or cache.compiled(trace(refresh, *arguments))
        return self._refresh(*arguments)

    def skip(self, steps: int) -> None:
        """The step alone decides the batch."""

    def close(self) -> None:
        pass


def train(
    step: Program,
    window: int,
    params: int,
    in_blocks: bool,
    carry: list[Array],
    constants: Any,
    inputs: Any,
    table: Any,
    start: Array,
    stop: Array,
) -> tuple[list[Array], list[Array], Array]:
    """The next carry, whose first `params` leaves are the params; each step's record; and whether those are finite."""

    def one_step(carry: list[Array], index: Array) -> tuple[list[Array], list[Array]]:
        results = step(constants, [*carry, *inputs, *jax.tree.leaves(rows_at(table, index)), index])
        return results[: len(carry)], list(map(_whole, results[len(carry) :]))

    log = [jnp.zeros((window, *var.aval.shape), var.aval.dtype) for var in step.jaxpr.outvars[len(carry) :]]
    carry, history = take_steps(one_step, carry, log, (start, stop), origin=start, in_blocks=in_blocks)
    return carry, history, all_finite(carry[:params])


def _whole(metric: Array) -> Array:
    """On explicit mesh axes, a metric for each row is split as the batch is."""
    return jax.sharding.reshard(metric, jax.P()) if any(jax.typeof(metric).sharding.spec) else metric
