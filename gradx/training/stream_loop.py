"""The steps of `fit` for data that is an iterable of batches."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core.ranges import is_traced
from gradx.drivers import cache
from gradx.drivers.arguments import refuse_host_options
from gradx.drivers.leaves import shapes_of, size_in_bytes
from gradx.drivers.loop import History, TrainState
from gradx.drivers.models import Weights
from gradx.drivers.packing import Packing
from gradx.drivers.problem import REFRESH_BATCHES, Problem, refresh_passes
from gradx.drivers.readings import with_readings
from gradx.drivers.tracing import Traced, trace
from gradx.training.diagnosis import Batch
from gradx.training.streams import END, Prefetcher

# With fewer small leaves, or fewer steps between stops, packing and unpacking cost more than they save.
_FEWEST_PACKED_LEAVES, _FEWEST_PACKED_STEPS = 12, 8
_HELD_BYTES = 2**28
_HELD_BATCHES = 256


class ByShape:
    """A function whose last argument is a batch, traced and compiled for each shape of batch that comes."""

    def __init__(self, function: Callable[..., Any], put: Callable[[Any], Any], donate: bool = False) -> None:
        self._function, self._put, self._donate = function, put, donate
        self._programs: dict[Any, tuple[Traced, Callable[..., Any]]] = {}

    def at(self, *arguments: Any) -> tuple[Traced, Callable[..., Any]]:
        leaves, structure = jax.tree.flatten(arguments[-1])
        kind = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if kind not in self._programs:
            traced = trace(self._function, *arguments)
            traced = dataclasses.replace(traced, constants=self._put(traced.constants))
            self._programs[kind] = traced, cache.compiled(traced, self._donate)
        return self._programs[kind]


class StreamLoop:
    """One step a call, on batches from an iterator, without waiting for results within a stretch."""

    def __init__(
        self, problem: Problem, batches: Prefetcher, put: Callable[[Any], Any], shortest_period: float
    ) -> None:
        self._problem, self._batches, self._put = problem, batches, put
        self._may_pack = shortest_period >= _FEWEST_PACKED_STEPS
        self._packing: Packing | None = None
        self._inputs_tree: Any
        self._state_tree: Any
        self._record: History
        self._inputs, self._inputs_tree = jax.tree.flatten(put(problem.inputs))
        self._step = ByShape(self._flat_step, put, donate=True)
        self._refresh = ByShape(
            lambda key, weights, step, number, batch: problem.but(key=key).refresh(
                weights, batch, step, number
            ),
            put,
        )
        self._start: int | None = None
        self._held: list[Any] = []
        self._recent: collections.deque[Any] = collections.deque(maxlen=0)
        self._error: Exception | None = None

    def _flat_step(self, leaves: list[Array], inputs: list[Array], batch: Any) -> tuple:
        """Its arguments come flattened and the step count stays on the device, which makes each call quicker."""
        skeleton = dataclasses.replace(self._problem.skeleton, packing=self._packing)
        problem = self._problem.but(skeleton=skeleton, **self._inputs_tree.unflatten(inputs))
        state = self._state_tree.unflatten(leaves)
        state, record = with_readings(problem.tx, state, *problem.step(state, batch))
        self._record = shapes_of(record)
        # Each result of a call costs the host as much as a tiny step does, so the numbers go in one.
        numbers = jnp.stack(jax.tree.leaves(record._replace(metrics=None)))
        return jax.tree.leaves(state), (numbers, record.metrics)

    def _take(self) -> Any:
        batch = self._batches.take()
        if batch is not END and self._recent.maxlen:
            self._recent.append(batch)
            if len(self._recent) > 1 + _HELD_BYTES // max(1, size_in_bytes(batch)):
                self._recent.popleft()
        return batch

    def first_batch(self) -> Any:
        if not self._held:
            self._held = [self._take()]
        if self._held[0] is END:
            raise ValueError("data yielded no batch. If it is an iterator that was used up, make a new one.")
        return self._held[0]

    def batch_at(self, step: int) -> Batch | None:
        place = 0 if self._start is None else step - self._start
        if not 0 <= place < len(self._held):
            return None
        return Batch(
            step, jax.device_get(self._held[place]), lambda row: f"row {row} of the batch of step {step}"
        )

    def prepare(self, state: TrainState) -> History:
        if self._problem.needs_refresh(state):
            self._recent = collections.deque(maxlen=REFRESH_BATCHES)
        state, tx = self._on_device(state), self._problem.tx.as_argument()
        # This loop makes one call a step, and so pays for each leaf at each step.
        if self._may_pack and all(len(leaf.devices()) == 1 for leaf in jax.tree.leaves(state)):
            self._packing = Packing.of(state.weights.params, tx, _FEWEST_PACKED_LEAVES)
        self._pack = self._unpack = lambda state: state
        if self._packing:
            packing, outline = self._packing, self._packing.outline(state.weights.params, tx)
            pack = trace(lambda state: packing.pack_state(state, outline), state)
            self._pack = cache.compiled(pack)
            state = pack.shapes
            self._unpack = cache.compiled(trace(lambda state: packing.unpack_state(state, state.step), state))
        leaves, self._state_tree = jax.tree.flatten(state)
        traced = self._step.at(leaves, self._inputs, self.first_batch())[0]
        refuse_host_options(data=is_traced(traced.constants))
        return self._record

    def _on_device(self, state: TrainState) -> TrainState:
        step, saw_finite_loss = self._put((np.int32(state.step), state.saw_finite_loss))
        return state._replace(step=step, best=None, saw_finite_loss=saw_finite_loss)

    def _from(self, start: int) -> Iterator[Any]:
        """The batches from `start` on, which are held until a stretch starts elsewhere."""
        if self._start not in (None, start):
            self._held = []
        self._start = start
        yield from list(self._held)
        if self._error:
            raise self._error
        most = None
        while (most is None or len(self._held) < most) and (batch := self._take()) is not END:
            most = most or min(_HELD_BATCHES, 1 + _HELD_BYTES // max(1, size_in_bytes(batch)))
            self._held.append(batch)
            yield batch

    def advance(self, state: TrainState, stop: int) -> tuple[TrainState, History] | None:
        records: list[Any] = []
        leaves = jax.device_put(jax.tree.leaves(self._pack(self._on_device(state))), may_alias=False)
        batches = itertools.islice(self._from(state.step), stop - state.step)
        while True:
            try:
                if (batch := next(batches, END)) is END:
                    break
                step = self._step.at(leaves, self._inputs, batch)[1]
            except Exception as error:
                if not records:
                    raise
                self._error = error  # The next stretch raises it, once these steps are in the history.
                break
            leaves, record = step(leaves, self._inputs, batch)
            records.append(record)
        if not records:
            return None
        numbers, metrics = jax.tree.map(_stack_steps, *records)
        shapes, structure = jax.tree.flatten(self._record._replace(metrics=None))
        columns = [column.astype(shape.dtype) for column, shape in zip(numbers.T, shapes, strict=True)]
        history = jax.tree.unflatten(structure, columns)._replace(metrics=metrics)
        moved = self._state_tree.unflatten(leaves)
        return self._unpack(moved)._replace(step=state.step + len(records), best=state.best), history

    def refresh(self, weights: Weights, step: int) -> Weights:
        for number, batch in zip(range(refresh_passes(step)), itertools.cycle(self._recent)):
            arguments = self._problem.key, weights, np.int32(step), np.int32(number), batch
            weights = self._refresh.at(*arguments)[1](*arguments)
        return weights

    def skip(self, steps: int) -> None:
        for _ in range(steps - len(self._held)):
            self._take()
        self._held = self._held[steps:]
        self._start = None

    def close(self) -> None:
        self._batches.close()


def _stack_steps(*values: Array) -> np.ndarray:
    if len({value.shape for value in values}) > 1:
        raise ValueError("The metrics of loss_fn change shape with the batch. Return means or sums.")
    return np.array([np.asarray(value) for value in values])
