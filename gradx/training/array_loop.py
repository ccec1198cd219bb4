"""The steps of `fit` for data that is arrays."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import grouping, xla
from gradx.drivers import cache
from gradx.drivers.arguments import key_words
from gradx.drivers.data import Dataset, rows_at, shuffled, window_length
from gradx.drivers.leaves import is_on_the_host, size_in_bytes
from gradx.drivers.loop import History, TrainState, take_steps
from gradx.drivers.models import Weights
from gradx.drivers.packing import Members, Packing, has_packed
from gradx.drivers.problem import REFRESH_BATCHES, Problem
from gradx.drivers.readings import with_readings
from gradx.drivers.tracing import Program, Traced, trace
from gradx.training.diagnosis import Batch

_HISTORY_BYTES = 2**22
_LARGE_STATE_BYTES = 2**22
# A leaf of more entries is quicker apart, since a second core updates it while the gradient goes on.
_LARGEST_PACKED = 1024


def traced_step(problem: Problem, state: TrainState) -> Traced:
    """A step, as a function of the state without its best weights, of `problem.inputs` and of the batch's rows."""

    def step(state: TrainState, inputs: dict[str, Any], rows: Any) -> tuple[TrainState, History]:
        own = problem.but(**inputs)
        return with_readings(own.tx, state, *own.step_on_rows(state, rows))

    rows = np.zeros(problem.batch_size or 0, np.int32) if problem.shuffles else None
    return trace(step, state._replace(step=np.int32(0), best=None), problem.inputs, rows)


class ArrayLoop:
    """Many steps a call, on minibatches gathered from arrays that stay on the device.

    Attributes:
        step: The traced step, which on a CPU may keep the small leaves of its state packed.
    """

    def __init__(
        self, problem: Problem, dataset: Dataset, state: TrainState, put: Callable[[Any], Any]
    ) -> None:
        self._problem, self._dataset, self._put = problem, dataset, put
        state = state._replace(step=None, best=None)
        self._is_large = size_in_bytes(state) >= _LARGE_STATE_BYTES
        self._structure: Any = jax.tree.structure(state)
        problem, shapes, self._members = _packed_if_quicker(problem, state)
        self.step = traced_step(problem, shapes)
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
        record = self.step.shapes[1]
        fitting = _HISTORY_BYTES // size_in_bytes(record)
        self._window = max(1, min(window_length(self._problem.batch_size), fitting))
        self._inputs = self._put((self.step.constants, jax.tree.leaves(self._problem.inputs)))
        device = next(iter(jax.tree.leaves(state.weights)[0].devices()))
        on_cpu = xla.platform_of(device) == "cpu"
        options = xla.light_optimisation(device, self.step.program.has_loop)
        self._train = cache.jitted(
            train, self.step.program, self._members, self._window, not on_cpu, compiler_options=options
        )
        return record

    def advance(self, state: TrainState, stop: int) -> tuple[TrainState, History]:
        leaves = jax.tree.leaves(state._replace(step=None, best=None))
        step, logs = state.step, []
        while step < stop:
            first = step - step % self._window
            end = min(stop, first + self._window)
            if self._rows and self._table[0] != first:
                self._table = (first, jax.device_put(self._rows(first, self._window)))
            leaves, log = self._train(leaves, *self._inputs, self._table[1], np.int32(step), np.int32(end))
            logs.append((log, end - step))
            step = end
            if self._is_large:  # Going on into a second window would hold one more copy of the state.
                break
        pieces = [[np.asarray(column)[:steps] for column in log] for log, steps in logs]
        columns = map(np.concatenate, zip(*pieces, strict=True))
        history = self.step.results.children()[1].unflatten(columns)
        return self._structure.unflatten(leaves)._replace(step=step, best=state.best), history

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


def _packed_if_quicker(problem: Problem, state: TrainState) -> tuple[Problem, TrainState, Members]:
    """The problem and the state as the loop holds them, and which leaves of `state` make each of those arrays.

    On a CPU, a toy model's first result is mostly compiling, and half of its kernels are the optimizer's.
    """
    params, tx = state.weights.params, problem.tx
    packing = Packing.of(params, tx, fewest=2, largest=_LARGEST_PACKED)
    if packing and is_on_the_host((state, problem.inputs)):
        outline = packing.outline(params, tx)
        # An optimizer without slots has one kernel for each leaf, and unpacking would only take its place.
        if has_packed(outline):
            skeleton = dataclasses.replace(problem.skeleton, packing=packing)
            return problem.but(skeleton=skeleton), *packing.layout(state, outline)
    return problem, state, tuple((position,) for position in range(len(jax.tree.leaves(state))))


def train(
    step: Program,
    members: Members,
    window: int,
    in_blocks: bool,
    leaves: list[Array],
    constants: list[Any],
    inputs: list[Any],
    table: Any,
    start: Array,
    stop: Array,
) -> tuple[list[Any], list[Array]]:
    """The leaves of the state at `stop`, without its step, and the log with the history in its first rows."""
    shapes = [leaf.shape for leaf in leaves]
    arrays: Any = grouping.pack(leaves, members)

    def one_step(state: TrainState) -> tuple[TrainState, list[Array]]:
        arguments = jax.tree.leaves((state, inputs, rows_at(table, state.step)))
        count, *results = step(constants, arguments)
        moved: Any = results[: len(arrays)]
        return TrainState(count, moved, None), list(map(_whole, results[len(arrays) :]))

    columns = [var.aval for var in step.jaxpr.outvars[1 + len(arrays) :]]
    log = [jnp.zeros((window, *column.shape), column.dtype) for column in columns]
    first = TrainState(start, arrays, None)
    last, log = take_steps(one_step, first, stop - start, log, origin=start, in_blocks=in_blocks)
    return grouping.unpack(list(last.weights), members, shapes, stop), log


def _whole(metric: Array) -> Array:
    """On explicit mesh axes, a metric for each row is split as the batch is."""
    return jax.sharding.reshard(metric, jax.P()) if any(jax.typeof(metric).sharding.spec) else metric
