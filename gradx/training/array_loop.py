"""The steps of `fit` for data that is arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import xla
from gradx.drivers import cache
from gradx.drivers.arguments import key_words
from gradx.drivers.data import Dataset, rows_at, shuffled, window_length
from gradx.drivers.leaves import size_in_bytes
from gradx.drivers.loop import History, TrainState, has_diverged, take_steps
from gradx.drivers.models import Weights
from gradx.drivers.problem import REFRESH_BATCHES, Problem
from gradx.drivers.readings import with_readings
from gradx.drivers.tracing import Program, Traced, trace
from gradx.training.diagnosis import Batch

_HISTORY_BYTES = 2**22


def traced_step(problem: Problem, state: TrainState) -> Traced:
    """A step, as a function of the state without its best weights, of `problem.inputs` and of the batch's rows."""

    def step(state: TrainState, inputs: dict[str, Any], rows: Any) -> tuple[TrainState, History]:
        own = problem.but(**inputs)
        return with_readings(own.tx, state, *own.step_on_rows(state, rows))

    rows = np.zeros(problem.batch_size or 0, np.int32) if problem.shuffles else None
    return trace(step, state._replace(step=np.int32(0), best=None), problem.inputs, rows)


class ArrayLoop:
    """Many steps a call, on minibatches gathered from arrays that stay on the device."""

    def __init__(self, problem: Problem, dataset: Dataset, step: Traced, put: Callable[[Any], Any]) -> None:
        self._problem, self._dataset, self._step, self._put = problem, dataset, step, put
        self._rows = None
        if problem.shuffles and problem.batch_size:
            self._rows = shuffled(tuple(key_words(problem.key).tolist()), problem.rows, problem.batch_size)
        self._table: tuple[int, Any] = (-1, None)
        self._refresh: Callable[..., Weights] | None = None

    def batch_at(self, step: int) -> Batch:
        """Under DP-SGD, whose batches are secret, it is as many of the first rows."""
        size = self._problem.batch_size or self._dataset.rows
        rows = self._rows(step, 1)[0] if self._rows else np.arange(size)
        return Batch(step, self._dataset.take(rows), lambda place: self._dataset.describe_row(rows[place]))

    def prepare(self, state: TrainState) -> History:
        self._inputs = self._put(self._step.constants), jax.tree.leaves(self._problem.inputs)
        record = self._step.shapes[1]
        fitting = _HISTORY_BYTES // size_in_bytes(record)
        self._window = max(1, min(window_length(self._problem.batch_size), fitting))
        device = next(iter(jax.tree.leaves(state.weights)[0].devices()))
        on_cpu = xla.platform_of(device) == "cpu"
        options = xla.light_optimisation(device, self._step.program.has_loop)
        self._train = cache.jitted(
            train, self._step.program, self._window, not on_cpu, compiler_options=options
        )
        return record

    def advance(self, state: TrainState, stop: int) -> tuple[TrainState, History, bool]:
        first = state.step - state.step % self._window
        stop = min(stop, first + self._window)
        if self._rows and self._table[0] != first:
            self._table = (first, jax.device_put(self._rows(first, self._window)))
        steps = stop - state.step
        start = state._replace(step=np.int32(state.step), best=None).without_classes()
        leaves, log, diverged = self._train(start, *self._inputs, self._table[1], np.int32(steps))
        columns = [np.asarray(column)[:steps].copy() for column in log]
        moved, history = self._step.results.unflatten([stop, *leaves, *columns])
        return moved._replace(best=state.best), history, bool(diverged)

    def refresh(self, weights: Weights, step: int) -> Weights:
        def refresh(weights: Weights, inputs: dict[str, Any], table: Any, step: Array) -> Weights:
            return self._problem.but(**inputs).refresh_on_rows(table, weights, step)

        table = self._rows(0, REFRESH_BATCHES) if self._rows else None
        arguments = weights, self._problem.inputs, table, np.int32(step)
        self._refresh = self._refresh or cache.compiled(trace(refresh, *arguments))
        return self._refresh(*arguments)

    def skip(self, steps: int) -> None:
        """The step alone decides the batch."""

    def close(self) -> None:
        pass


def train(
    step: Program,
    window: int,
    in_blocks: bool,
    state: TrainState,
    constants: list[Any],
    inputs: list[Any],
    table: Any,
    steps: Array,
) -> tuple[list[Array], list[Array], Array]:
    """The leaves of the next state but its step, the columns of the history, and whether the steps diverged."""
    structure: Any = jax.tree.structure(state)
    size = structure.num_leaves

    def one_step(state: TrainState) -> tuple[TrainState, list[Array]]:
        results = step(constants, jax.tree.leaves((state, inputs, rows_at(table, state.step))))
        return structure.unflatten(results[:size]), list(map(_whole, results[size:]))

    log = [jnp.zeros((window, *var.aval.shape), var.aval.dtype) for var in step.jaxpr.outvars[size:]]
    moved, log = take_steps(one_step, state, steps, log, origin=state.step, in_blocks=in_blocks)
    return jax.tree.leaves(moved._replace(step=None)), log, has_diverged(state, moved, losses=log[0])


def _whole(metric: Array) -> Array:
    """On explicit mesh axes, a metric for each row is split as the batch is."""
    return jax.sharding.reshard(metric, jax.P()) if any(jax.typeof(metric).sharding.spec) else metric
