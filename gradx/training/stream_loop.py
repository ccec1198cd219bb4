"""The loop of `fit` for data that is an iterable of batches."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import Stage
from gradx.core.ranges import is_traced
from gradx.drivers import cache
from gradx.drivers.leaves import all_finite, shapes_of, size_in_bytes
from gradx.drivers.models import Weights
from gradx.drivers.objective import REFRESH_BATCHES, Carry, Objective, refresh_passes
from gradx.drivers.packing import Packing
from gradx.drivers.tracing import Traced, trace
from gradx.training.logbook import Log
from gradx.training.loops import Batch, Stretch, logged_step
from gradx.training.options import refuse_host_options
from gradx.training.placement import Placement
from gradx.training.streams import END, Prefetcher

_HELD_BYTES = 2**28
_HELD_BATCHES = 256


class ByShape:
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
        self._log: Log
        self._settings, self._settings_tree = jax.tree.flatten(placement.put((tx, key)))
        self._step = ByShape(self._flat_step, placement, donate=True)
        self._refresh = ByShape(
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
        carry, log = logged_step(self._objective, carry, tx, batch, key, index)
        # Each result of a call costs the host as much as a tiny step does, so the numbers go in one.
        numbers = jnp.stack([log.losses, *(log.readings[name] for name in sorted(log.readings))])
        self._log = shapes_of(log)
        return jax.tree.leaves((index + 1, carry)), (numbers, log.metrics)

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
        place = step - (self._start or 0)
        return Batch(step, jax.device_get(self._held[place]), None) if 0 <= place < len(self._held) else None

    def record(self, carry: Carry) -> Log:
        if self._objective.has_stale_statistics(carry, self._tx):
            self._recent = collections.deque(maxlen=REFRESH_BATCHES)
        packing, index = self._objective.packing, self._put(np.int32(0))
        self._pack = self._unpack = lambda carry, _: carry
        if packing.groups:
            pack = trace(packing.pack_carry, carry, self._tx)
            carry = pack.shapes
            self._pack, self._unpack = map(cache.compiled, (pack, trace(packing.unpack_carry, carry, index)))
        moving, self._moving_tree = jax.tree.flatten((index, carry))
        traced = self._step.at(moving, self._settings, self.first_batch())[0]
        refuse_host_options(data=is_traced(traced.constants))
        return self._log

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
        numbers, metrics = jax.tree.map(_stack_steps, *records)
        losses, *values = (
            column.astype(leaf.dtype)
            for column, leaf in zip(numbers.T, jax.tree.leaves(self._log._replace(metrics=None)), strict=True)
        )
        log = Log(losses, metrics, dict(zip(sorted(self._log.readings), values, strict=True)))
        _, carry = self._moving_tree.unflatten(moving)
        params = jax.tree.leaves(carry.params)
        finite = cache.jitted(all_finite, like=params)(params)
        return Stretch(self._unpack(carry, index), log, bool(finite))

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
