"""Minibatches from arrays.

Step t reads positions t·B to (t + 1)·B of an endless run of shuffled epochs. That depends on the key and
on t alone, so a run can resume anywhere. NumPy does the shuffling: a sort would be the slowest part of the
program to compile.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.ranges import is_traced

_LONGEST_WINDOW = 2048
_WINDOW_ENTRIES = 2**17
_BLOCK_ENTRIES = 2**13
_WHOLE_RUN_ENTRIES = 2**20


def window_length(indices_per_step: int | None) -> int:
    """How many steps one table of indices covers."""
    return max(1, min(_LONGEST_WINDOW, _WINDOW_ENTRIES // (indices_per_step or 1)))


def _block(key_words: tuple[int, ...], rows: int, epochs: int, number: int) -> np.ndarray:
    order = np.tile(np.arange(rows, dtype=np.int32), (epochs, 1))
    return np.random.default_rng([*key_words, number]).permuted(order, axis=1).ravel()


# Runs under one key share these, up to 4 MB. For a tiny model, shuffling takes longer than training.
_short_block = functools.lru_cache(maxsize=128)(_block)


class Shuffle:
    """The rows that each step reads under one key."""

    def __init__(self, key_words: tuple[int, ...], rows: int, batch_size: int) -> None:
        self._batch_size = batch_size
        # Short epochs are shuffled many at a time, as seeding a generator costs more than they do.
        epochs = max(1, _BLOCK_ENTRIES // rows)
        self._block_size = epochs * rows
        shuffled = _short_block if rows <= _BLOCK_ENTRIES else functools.lru_cache(maxsize=2)(_block)
        self._block = functools.partial(shuffled, key_words, rows, epochs)

    def table(self, first_step: int, steps: int) -> np.ndarray:
        start, stop = first_step * self._batch_size, (first_step + steps) * self._batch_size
        size = self._block_size
        pieces = [
            self._block(number)[max(start - number * size, 0) : stop - number * size]
            for number in range(start // size, -(-stop // size))
        ]
        return np.concatenate(pieces).reshape(steps, self._batch_size)


class TracedShuffle:
    """`Shuffle` for a run of `steps` from step `first`, inside a traced function.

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

    def reader(self, done: Any, steps: int) -> Callable[[Any], Any]:
        """From a number below `steps` to the rows of that step after the first `done`."""
        if self._whole is None:
            return functools.partial(rows_at, self.table(self._first + done, steps))
        return lambda number: rows_at(self._whole, jnp.int32(done + number))


@functools.lru_cache(maxsize=8)
def _tables(rows: int, batch_size: int, steps: int) -> Callable[[Any, Any], np.ndarray]:
    """From keys' words and first steps to their tables. It is one object, so that programs which call it are equal."""

    def on_host(words: Any, first: Any) -> np.ndarray:
        words, first = np.asarray(words), np.asarray(first)
        lanes = zip(words.reshape(first.size, -1).tolist(), first.ravel().tolist(), strict=True)
        tables = [_shuffle(tuple(key), rows, batch_size).table(step, steps) for key, step in lanes]
        return np.reshape(tables, (*first.shape, steps, batch_size))

    return on_host


_shuffle = functools.lru_cache(maxsize=4)(Shuffle)


def rows_at(table: jax.Array | None, index: Any) -> jax.Array | None:
    """The rows that step `index` reads, from a table that repeats. None stands for all of them."""
    if table is None:
        return None
    position = jax.lax.rem(index, np.int32(len(table)))
    return jax.lax.dynamic_index_in_dim(table, position, keepdims=False, allow_negative_indices=False)


def take_rows(arrays: Any, rows: jax.Array | None) -> Any:
    if rows is None:
        return arrays
    return jax.tree.map(
        lambda leaf: leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), arrays
    )
