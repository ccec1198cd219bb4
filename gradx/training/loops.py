"""The compiled loops of `fit`.

A run is a series of short stretches. Their bounds are traced, so one program serves them all. None gives
up the carry that it starts from, so a stretch can be run again to find the step at which it went wrong.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.training.arguments import key_words
from gradx.training.batches import Dataset, Shuffle, take_batch, window_length
from gradx.training.leaves import all_finite, size_in_bytes
from gradx.training.objective import Carry, Objective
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
        """The shapes of a batch."""

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch | None:
        """Runs from step `start` to `stop` or short of it. None means that the data has run out."""

    def skip(self, steps: int) -> None:
        """Passes over the batches of steps that a checkpoint already holds."""

    def close(self) -> None: ...


class _Programs:
    """If the objective packs small leaves, `step` takes a carry from `pack`, and `unpack` undoes that."""

    def __init__(self, objective: Objective, placement: Placement) -> None:
        self._placement, packing = placement, objective.packing
        self.step = jax.jit(objective.step)
        self.step_in_place = jax.jit(self._counted_step, donate_argnums=(0, 1), static_argnums=2)
        self.loop = jax.jit(self.train, static_argnames="window")
        self.pack = jax.jit(packing.pack_carry) if packing.groups else lambda carry, _: carry
        self.unpack = jax.jit(packing.unpack_carry) if packing.groups else lambda carry, _: carry

    def _counted_step(self, carry: Carry, index: Array, structure: Any, constants: Any, batch: Any) -> tuple:
        """The optimizer comes flattened and the index stays on the device, which makes each call quicker."""
        tx, key = structure.unflatten(constants)
        return index + 1, *self.step(carry, tx, batch, key, index)

    def record(self, carry: Carry, tx: Any, batch: Any, key: Array) -> Any:
        return self.step.eval_shape(jax.eval_shape(self.pack, carry, tx), tx, batch, key, np.int32(0))[1:]

    def train(
        self, carry: Carry, tx: Any, arrays: Any, table: Any, key: Array, start: Any, stop: Any, window: int
    ) -> tuple[Carry, Any, Array]:
        def step(carry: Carry, index: Array) -> tuple[Carry, Array, Any]:
            batch = self._placement.split(take_batch(arrays, table, jax.lax.rem(index, np.int32(window))))
            return self.step(carry, tx, batch, key, index)

        def body(index: Array, loop: tuple[Carry, Any]) -> tuple[Carry, Any]:
            carry, *record = step(loop[0], index)
            write = functools.partial(
                jax.lax.dynamic_update_index_in_dim, index=index - start, axis=0, allow_negative_indices=False
            )
            return carry, jax.tree.map(write, loop[1], record)

        _, *record = jax.eval_shape(step, carry, start)
        history = jax.tree.map(lambda leaf: jnp.zeros((window, *leaf.shape), leaf.dtype), record)
        carry, history = jax.lax.fori_loop(start, stop, body, (carry, history))
        return carry, history, all_finite(carry.params)


_programs = functools.lru_cache(maxsize=32)(_Programs)
_all_finite = jax.jit(all_finite)


def trace_step(
    objective: Objective, placement: Placement, carry: Carry, tx: Any, batch: Any, key: Array
) -> Any:
    """The shapes of a step's loss and metrics. A bad loss fails here, before anything is compiled."""
    return _programs(objective, placement).record(carry, tx, batch, key)


class ArrayLoop:
    """Many steps a call, on minibatches gathered from arrays that stay on the device."""

    def __init__(
        self,
        objective: Objective,
        placement: Placement,
        tx: Any,
        key: Array,
        dataset: Dataset,
        batch_size: int | None,
    ) -> None:
        self._programs, self._tx, self._key = _programs(objective, placement), tx, key
        self._batch = dataset.batch_shapes(batch_size)
        self._arrays = placement.put(dataset.arrays)
        self._shuffle = (
            Shuffle(tuple(key_words(key).tolist()), dataset.rows, batch_size) if batch_size else None
        )
        self._batch_size, self._window = batch_size, 0
        self._table: tuple[int, Any] = (-1, None)

    def first_batch(self) -> Any:
        return self._batch

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch:
        if not self._window:
            record = self._programs.record(carry, self._tx, self._batch, self._key)
            self._window = max(
                1, min(window_length(self._batch_size), _HISTORY_BYTES // size_in_bytes(record))
            )
        first = start - start % self._window
        stop = min(stop, first + self._window)
        if self._shuffle and self._table[0] != first:
            self._table = (first, jax.device_put(self._shuffle.table(first, self._window)))
        bounds = np.int32(start), np.int32(stop)
        carry, history, finite = self._programs.loop(
            carry, self._tx, self._arrays, self._table[1], self._key, *bounds, window=self._window
        )
        losses, metrics = jax.tree.map(lambda column: np.asarray(column)[: stop - start].copy(), history)
        return Stretch(carry, losses, metrics, bool(finite))

    def skip(self, steps: int) -> None:
        """The step alone decides the batch."""

    def close(self) -> None:
        pass


class StreamLoop:
    """One step a call, on batches from an iterator, without waiting for results within a stretch."""

    def __init__(
        self, objective: Objective, placement: Placement, tx: Any, key: Array, batches: Prefetcher
    ) -> None:
        self._programs, self._key, self._batches = _programs(objective, placement), key, batches
        self._tx, self._put = placement.put(tx), placement.put
        self._start: int | None = None
        self._held: list[Any] = []

    def first_batch(self) -> Any:
        batch = self._batches.take()
        if batch is END:
            raise ValueError("data yielded no batch. If it is an iterator that was used up, make a new one.")
        self._held = [batch]
        return batch

    def _from(self, start: int) -> Iterator[Any]:
        """The batches from `start` on, which are held until a stretch starts elsewhere."""
        if self._start not in (None, start):
            self._held = []
        self._start = start
        yield from list(self._held)
        most = None
        while (most is None or len(self._held) < most) and (batch := self._batches.take()) is not END:
            most = most or min(_HELD_BATCHES, 1 + _HELD_BYTES // max(1, size_in_bytes(batch)))
            self._held.append(batch)
            yield batch

    def advance(self, carry: Carry, start: int, stop: int) -> Stretch | None:
        records: list[Any] = []
        step, index = self._programs.step_in_place, self._put(np.int32(start))
        constants, structure = jax.tree.flatten((self._tx, self._key))
        for batch in itertools.islice(self._from(start), stop - start):
            if not records:
                carry = jax.device_put(self._programs.pack(carry, self._tx), may_alias=False)
            index, carry, *record = step(carry, index, structure, constants, batch)
            records.append(record)
        if not records:
            return None
        losses, metrics = jax.tree.map(_stack_steps, *records)
        finite = bool(_all_finite(carry.params))
        return Stretch(self._programs.unpack(carry, np.int32(start)), losses, metrics, finite)

    def skip(self, steps: int) -> None:
        if steps:
            for _ in range(steps - len(self._held)):
                self._batches.take()
            self._held = []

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
