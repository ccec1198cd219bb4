"""The compiled loops of `fit`.

A run is a series of short stretches. Their bounds are traced, so one program serves them all. None gives
up the carry that it starts from, so a stretch can be run again to find the step at which it went wrong.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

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
from gradx.drivers.objective import REFRESH_BATCHES, Carry, Objective, refresh_passes
from gradx.drivers.packing import Packing
from gradx.drivers.tracing import Program, Traced, trace
from gradx.training.placement import Placement
from gradx.training.streams import END, Prefetcher

_HISTORY_BYTES = 2**22
_HELD_BYTES = 2**28
_HELD_BATCHES = 256


class Stretch(NamedTuple):
    carry: Carry
    losses: np.ndarray
    metrics: Any
    finite_params: bool


class Loop(Protocol):
    def first_batch(self) -> Any:
        """The batch of the first step."""

    def record(self, carry: Carry) -> Any:
        """The shapes of a step's loss and metrics. A bad loss fails here, before anything is compiled."""

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch | None:
        """Runs from step `start` to `stop` or short of it. None means that the data has run out."""

    def refresh(self, weights: Weights, step: int) -> Weights:
        """`weights`, with statistics gathered at their own params."""

    def skip(self, steps: int) -> None:
        """Passes over the batches of steps that a checkpoint already holds."""

    def close(self) -> None: ...


class ArrayLoop:
    """Many steps a call, on minibatches gathered from arrays that stay on the device."""

    def __init__(
        self,
        objective: Objective,
        placement: Placement,
        tx: Stage,
        key: Array,
        dataset: Dataset,
        batch_size: int | None,
        steps: int,
    ) -> None:
        self._steps = steps
        self._objective, self._placement, self._tx, self._key = objective, placement, tx, key
        self._dataset, self._arrays, self._batch_size = dataset, placement.put(dataset.arrays), batch_size
        self._shuffle = (
            Shuffle(tuple(key_words(key).tolist()), dataset.rows, batch_size) if batch_size else None
        )
        self._table: tuple[int, Any] = (-1, None)
        self._refresh: Callable[..., Weights] | None = None

    def first_batch(self) -> Any:
        return self._dataset.take(self._shuffle.table(0, 1)[0] if self._shuffle else slice(None))

    def _batch(self, arrays: Any, rows: Array | None) -> Any:
        return self._placement.split(take_rows(arrays, rows))

    def record(self, carry: Carry) -> Any:
        def step(carry: Carry, tx: Stage, arrays: Any, key: Array, rows: Any, index: Array) -> Any:
            return self._objective.step(carry, tx, self._batch(arrays, rows), key, index)

        rows = self._batch_size and np.zeros(self._batch_size, np.int32)
        self._step = trace(step, carry, self._tx, self._arrays, self._key, rows, np.int32(0))
        self._inputs = (
            self._placement.put(self._step.constants),
            jax.tree.leaves((self._tx, self._arrays, self._key)),
        )
        record = self._step.shapes[1:]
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
        carry, losses, metrics = self._step.results.unflatten(leaves + columns)
        return Stretch(carry, losses, metrics, bool(finite))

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


class _ByShape:
    """A function whose last argument is a batch, traced and compiled for each shape of batch that comes."""

    def __init__(self, function: Callable[..., Any], placement: Placement, donate: bool = False) -> None:
        self._function, self._put, self._donate = function, placement.put, donate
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
        self,
        objective: Objective,
        placement: Placement,
        tx: Stage,
        key: Array,
        batches: Prefetcher,
        packing: Packing,
    ) -> None:
        self._objective, self._tx, self._key = dataclasses.replace(objective, packing=packing), tx, key
        self._batches, self._put = batches, placement.put
        self._settings_tree: Any
        self._moving_tree: Any
        self._settings, self._settings_tree = jax.tree.flatten(placement.put((tx, key)))
        self._step = _ByShape(self._flat_step, placement, donate=True)
        self._refresh = _ByShape(
            lambda weights, key, index, batch: objective.refresh(weights, batch, key, index), placement
        )
        self._start: int | None = None
        self._held: list[Any] = []
        self._recent: collections.deque[Any] = collections.deque(maxlen=0)
        self._error: Exception | None = None

    def _flat_step(self, moving: list[Array], settings: list[Array], batch: Any) -> tuple:
        """Its arguments come flattened and the index stays on the device, which makes each call quicker."""
        (tx, key), (index, carry) = (
            self._settings_tree.unflatten(settings),
            self._moving_tree.unflatten(moving),
        )
        carry, *record = self._objective.step(carry, tx, batch, key, index)
        return jax.tree.leaves((index + 1, carry)), record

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

    def record(self, carry: Carry) -> Any:
        if self._objective.has_stale_statistics(carry, self._tx):
            self._recent = collections.deque(maxlen=REFRESH_BATCHES)
        packing, index = self._objective.packing, self._put(np.int32(0))
        self._pack = self._unpack = lambda carry, _: carry
        if packing.groups:
            pack = trace(packing.pack_carry, carry, self._tx)
            carry = pack.shapes
            self._pack, self._unpack = map(cache.compiled, (pack, trace(packing.unpack_carry, carry, index)))
        moving, self._moving_tree = jax.tree.flatten((index, carry))
        return self._step.at(moving, self._settings, self.first_batch())[0].shapes[1]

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

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch | None:
        records: list[Any] = []
        index = self._put(np.int32(start))
        moving = jax.device_put(jax.tree.leaves((index, self._pack(carry, self._tx))), may_alias=False)
        batches = itertools.islice(self._from(start), stop - start)
        while True:
            try:
                if (batch := next(batches, END)) is END:
                    break
                step = self._step.at(moving, self._settings, batch)[1]
            except Exception as error:
                if not records:
                    raise
                self._error = error  # The next stretch raises it, once these steps are in the books.
                break
            moving, record = step(moving, self._settings, batch)
            records.append(record)
        if not records:
            return None
        losses, metrics = jax.tree.map(_stack_steps, *records)
        _, carry = self._moving_tree.unflatten(moving)
        params = jax.tree.leaves(carry.params)
        finite = cache.jitted(all_finite, like=params)(params)
        return Stretch(self._unpack(carry, index), losses, metrics, bool(finite))

    def refresh(self, weights: Weights, step: int) -> Weights:
        for index, batch in zip(range(refresh_passes(step)), itertools.cycle(self._recent)):
            arguments = weights, self._key, np.int32(index), batch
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


def last_finite(loop: Loop, carry: Carry, start: int, failed: Stretch, strict: bool) -> Stretch:
    """The longest part of a failed stretch with finite params and, if `strict`, finite losses."""
    bad_losses = np.flatnonzero(~np.isfinite(failed.losses) & strict)
    good = Stretch(carry, failed.losses[:0], jax.tree.map(lambda column: column[:0], failed.metrics), True)
    low, high = 0, int(bad_losses[0]) if len(bad_losses) else len(failed.losses) - 1
    # Params usually fail on the step before the loss does, so bisection starts with those two.
    guesses = [high - 1, high]
    while low < high:
        length = guesses.pop() if guesses else (low + high + 1) // 2
        stretch = loop.advance(carry, start, start + length)
        assert stretch is not None
        if stretch.finite_params:
            low, good = length, stretch
        else:
            high = length - 1
    return good
