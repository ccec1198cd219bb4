"""The shuffled rows of each step, inside a traced function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.ranges import is_traced
from gradx.drivers.data import rows_at, shuffled

_WHOLE_RUN_ENTRIES = 2**20


class TracedShuffle:
    """`data.shuffled` for a run of `steps` from step `first`.

    A table is a constant if it is short and the key is known. Otherwise the program calls back for it.
    """

    def __init__(self, key: jax.Array, rows: int, batch_size: int, first: Any, steps: int) -> None:
        with jax.ensure_compile_time_eval():
            self._words = jax.random.key_data(key)
        self._rows, self._batch_size, self._first = rows, batch_size, first
        self._whole = self.table(first, max(steps, 1)) if steps * batch_size <= _WHOLE_RUN_ENTRIES else None

    def table(self, first: Any, steps: int) -> jax.Array:
        on_host = _tables(self._rows, self._batch_size, steps)
        if not is_traced(self._words, first):
            return jnp.asarray(on_host(self._words, first))
        shape = jax.ShapeDtypeStruct((steps, self._batch_size), np.int32)
        return jax.pure_callback(on_host, shape, self._words, jnp.int32(first), vmap_method="broadcast_all")

    def reader(self, start: Any, steps: int) -> Callable[[Any], Any]:
        """From one of the `steps` that begin at `start` to its rows."""
        table, origin = (
            (self.table(start, steps), start) if self._whole is None else (self._whole, self._first)
        )
        return lambda step: rows_at(table, jnp.int32(step - origin))


@functools.lru_cache(maxsize=8)
def _tables(rows: int, batch_size: int, steps: int) -> Callable[[Any, Any], np.ndarray]:
    """From keys' words and first steps to their tables. It is one object, so that programs which call it are equal."""

    def on_host(words: Any, first: Any) -> np.ndarray:
        words, first = np.asarray(words), np.asarray(first)
        keys = tuple(map(tuple, words.reshape(first.size, -1).tolist()))
        shuffles = _shuffles(keys, rows, batch_size)
        tables = [shuffles[key](step, steps) for key, step in zip(keys, first.ravel().tolist(), strict=True)]
        return np.reshape(tables, (*first.shape, steps, batch_size))

    return on_host


@functools.lru_cache(maxsize=2)
def _shuffles(keys: tuple, rows: int, batch_size: int) -> dict[tuple, Callable[[int, int], np.ndarray]]:
    """Those of all lanes are kept together, or each call would shuffle each lane's whole epoch again."""
    return {key: shuffled(key, rows, batch_size) for key in keys}
