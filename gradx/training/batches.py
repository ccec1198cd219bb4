"""Minibatches from arrays.

Step t reads positions t·B to (t + 1)·B of an endless run of shuffled epochs. That depends on the key and
on t alone, so a run can resume anywhere. NumPy does the shuffling: a sort would be the slowest part of the
program to compile.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.training.arguments import optional_whole
from gradx.training.leaves import leaf_name

_LONGEST_WINDOW = 2048
_WINDOW_ENTRIES = 2**17
_BLOCK_ENTRIES = 2**13


def is_stream(data: Any, batch_size: Any) -> bool:
    """Whether `data` is an iterable of batches, rather than a pytree of arrays."""
    if not isinstance(data, list):
        is_tree = jax.tree_util.is_tree_node(type(data)) or is_array(data)
        return isinstance(data, Iterable) and not (is_tree or isinstance(data, str))
    # A list is both. It holds batches if its items are alike, and columns such as [x, y] if not.
    if not data or not all(map(is_array, data)):
        return len(set(map(type, data))) <= 1 and not any(map(np.isscalar, data))
    if batch_size is not None or len({(item.shape[1:], item.dtype) for item in data}) > 1:
        return False
    if len(data) <= 3 and len({item.shape for item in data}) == 1:
        raise ValueError(
            f"data is a list of {len(data)} arrays of one shape, which could be columns or batches. "
            "Pass tuple(data) for columns, or itertools.cycle(data) for batches."
        )
    return True


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def numeric_array(where: str, leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf)
    if array.dtype.kind in "OUSMm":
        raise TypeError(
            f"{where} must be an array of numbers, but is a {type(leaf).__name__} of {array.dtype}."
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@dataclass(frozen=True)
class Dataset:
    """A pytree of arrays with one leading axis."""

    arrays: Any
    rows: int

    @classmethod
    def of(cls, data: Any) -> "Dataset":
        named, structure = jax.tree.flatten_with_path(data, is_leaf=is_array)
        places = [f"data at {leaf_name(path)!r}" if path else "data" for path, _ in named]
        leaves = [numeric_array(place, leaf) for place, (_, leaf) in zip(places, named, strict=True)]
        for place, leaf in zip(places, leaves, strict=True):
            if not leaf.ndim:
                raise ValueError(
                    f"{place} is a scalar, but every leaf of data needs a leading axis of examples. "
                    "Turn lists of numbers into arrays, and let loss_fn close over constants."
                )
            if len(leaf) != len(leaves[0]):
                raise ValueError(
                    f"The arrays in data must have one length, but {places[0]} has {len(leaves[0])} rows "
                    f"and {place} has {len(leaf)}."
                )
            if not len(leaf):
                raise ValueError(f"{place} is empty: there are no examples to train on.")
        return cls(jax.tree.unflatten(structure, leaves), len(leaves[0]) if leaves else 0)

    def check_batch_size(self, batch_size: Any) -> int | None:
        size = optional_whole("batch_size", batch_size)
        if size is not None and size > self.rows:
            raise ValueError(
                f"batch_size is {size}, but data has only {self.rows} rows. "
                "Pass a smaller one, or None for the full batch."
            )
        return size

    def batch_shapes(self, batch_size: int | None) -> Any:
        def shape(leaf: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct((batch_size or self.rows, *leaf.shape[1:]), dtype)

        return jax.tree.map(shape, self.arrays)


def window_length(indices_per_step: int | None) -> int:
    """How many steps one table of indices covers."""
    return max(1, min(_LONGEST_WINDOW, _WINDOW_ENTRIES // (indices_per_step or 1)))


class Shuffle:
    """The rows that each step reads under one key."""

    def __init__(self, key_words: tuple[int, ...], rows: int, batch_size: int) -> None:
        self._batch_size = batch_size
        # Short epochs are shuffled many at a time, as seeding a generator costs more than they do.
        epochs = max(1, _BLOCK_ENTRIES // rows)
        self._block_size = epochs * rows

        @functools.lru_cache(maxsize=2)
        def block(number: int) -> np.ndarray:
            order = np.tile(np.arange(rows, dtype=np.int32), (epochs, 1))
            return np.random.default_rng([*key_words, number]).permuted(order, axis=1).ravel()

        self._block = block

    def table(self, first_step: int, steps: int) -> np.ndarray:
        start, stop = first_step * self._batch_size, (first_step + steps) * self._batch_size
        size = self._block_size
        pieces = [
            self._block(number)[max(start - number * size, 0) : stop - number * size]
            for number in range(start // size, -(-stop // size))
        ]
        return np.concatenate(pieces).reshape(steps, self._batch_size)


def take_batch(arrays: Any, table: jax.Array | None, position: Any) -> Any:
    if table is None:
        return arrays
    rows = jax.lax.dynamic_index_in_dim(table, position, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(
        lambda leaf: leaf.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False), arrays
    )
