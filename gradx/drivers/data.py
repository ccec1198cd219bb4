"""Data as users hold it, and the minibatches that are read from it.

Step t reads positions t·B to (t + 1)·B of an endless run of shuffled epochs. That depends on the key and
on t alone, so a run can resume anywhere. NumPy does the shuffling: a sort would be the slowest part of the
program to compile.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from gradx.drivers import tables
from gradx.drivers.arguments import optional_whole
from gradx.drivers.leaves import is_key, leaf_name, numeric_array

# With a longer log, XLA's CPU backend takes up to twice as long over a tiny model's step.
_LONGEST_WINDOW = 1024
_WINDOW_ENTRIES = 2**17
_BLOCK_ENTRIES = 2**13
# A column is suspect if float32 has fewer values than this within its range.
_FEWEST_LEVELS = 1000
_SAMPLED_ROWS = 256


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def is_stream(data: Any, batch_size: Any, takes: Callable[[Any], bool] | None = None) -> bool:
    """Whether `data` is an iterable of batches, rather than a pytree of arrays.

    A list of arrays of one length can be either. If there is no `batch_size` to settle it, `takes(batch)` says which
    of the two the loss accepts.
    """
    if not isinstance(data, list):
        is_tree = jax.tree_util.is_tree_node(type(data)) or is_array(data)
        return isinstance(data, Iterable) and not (is_tree or isinstance(data, str))
    if not data or not all(map(is_array, data)):
        return len(set(map(type, data))) <= 1 and not any(map(np.isscalar, data))
    if batch_size is not None or takes is None:
        return False
    shapes = {np.shape(item) for item in data}
    if () in shapes or len({shape[0] for shape in shapes}) > 1:
        return len({shape[1:] for shape in shapes}) == 1 or takes(data[0])
    if len({(np.shape(item), getattr(item, "dtype", None)) for item in data}) > 1:
        return not takes(data) and takes(data[0])
    if (as_batches := takes(data[0])) == takes(data):
        raise ValueError(
            f"data is a list of {len(data)} arrays of one shape, which could be columns or batches, and loss_fn "
            f"accepts {'both' if as_batches else 'neither'}. "
            "Pass tuple(data) for columns, or itertools.cycle(data) for batches."
        )
    return as_batches


def _is_table(data: Any) -> bool:
    return is_array(data) and bool(_column_names(data))


def _column_names(table: Any) -> list[Any]:
    names = getattr(getattr(table, "dtype", None), "names", None) or getattr(table, "column_names", None)
    return list(names or getattr(table, "columns", ()))


def as_tree(what: str, data: Any) -> Any:
    """`data` as a pytree of arrays of numbers. A table, such as a DataFrame, becomes a dict of its columns."""
    if _is_table(data):
        names = _column_names(data)
        if len(set(names)) < len(names):
            raise ValueError(f"{what} has two columns named {max(names, key=names.count)!r}. Rename one.")
        data = {name: data[name] for name in names}
    if labelled := _labelled(data):
        tables.require_one_order([(_place(what, path), table) for path, table in labelled.items()])

    def convert(path: tuple, leaf: Any) -> Any:
        place = _place(what, path)
        return numeric_array(place, tables.as_array(place, leaf) if path in labelled else leaf)

    return jax.tree.map_with_path(convert, data, is_leaf=is_array)


def _labelled(data: Any) -> dict[tuple, Any]:
    """The pandas objects in a tree, by path."""
    pandas = sys.modules.get("pandas")
    kinds = (pandas.DataFrame, pandas.Series) if pandas else ()
    leaves = jax.tree.leaves_with_path(data, is_leaf=is_array)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, kinds)}


def _require_precision(place: str, array: Any) -> None:
    """Raises if float32 would merge a column's values, as it does times in seconds since 1970."""
    if array.dtype != np.float64 or jax.dtypes.canonicalize_dtype(np.float64) == np.float64:
        return
    sample = array[:: max(1, len(array) // _SAMPLED_ROWS)]
    sample = sample.reshape(len(sample), -1)
    low, high = np.fmin.reduce(sample), np.fmax.reduce(sample)
    with np.errstate(invalid="ignore"):
        span, size = high - low, np.maximum(abs(low), abs(high))
        is_narrow = (span > 1e-12 * size) & (span < _FEWEST_LEVELS * np.finfo(np.float32).eps * size)
        is_count = (size > 2**24) & (sample == np.floor(sample)).all(axis=0)
    for index in np.flatnonzero(is_narrow | is_count).tolist():
        values = np.unique(array.reshape(len(array), -1)[:, index])
        if (kept := len(np.unique(values.astype(np.float32)))) < 0.9 * len(values):
            column = f"Column {index} of {place}" if array.ndim > 1 else place
            raise ValueError(
                f"{column} has {len(values)} different values near {values[0]:.3g}, of which JAX's float32 would "
                f'keep {kept}. Subtract an offset, or call jax.config.update("jax_enable_x64", True) first.'
            )


def rows_in(batch: Any) -> int | None:
    """The length that all of a batch's arrays have, if there is one."""
    lengths = {leaf.shape[0] for leaf in jax.tree.leaves(batch) if leaf.ndim}
    return lengths.pop() if len(lengths) == 1 else None


def _place(what: str, path: tuple) -> str:
    return f"{what} at {leaf_name(path)!r}" if path else what


def shape_of(leaf: Any, rows: int | None = None) -> jax.ShapeDtypeStruct:
    """The shape and type that an array has in JAX, or that `rows` of its rows do."""
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]) if rows else leaf.shape, dtype)


@dataclass(frozen=True)
class Dataset:
    """A pytree of arrays with one leading axis.

    Attributes:
        labels: pandas' label of each row, if there are any.
        columns: By path, the column names of each DataFrame that became a matrix.
    """

    arrays: Any
    rows: int
    labels: Any = None
    columns: dict[tuple, list[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Any, name: str = "data", like: Any = None) -> "Dataset":
        """If `like` is a Dataset, the columns of DataFrames are put in its order."""
        labelled = _labelled(data)
        columns = {path: list(table.columns) for path, table in labelled.items() if path and table.ndim == 2}
        if isinstance(like, Dataset) and (shared := columns.keys() & like.columns.keys()):

            def aligned(path: tuple, leaf: Any) -> Any:
                return (
                    tables.with_columns(_place(name, path), leaf, like.columns[path])
                    if path in shared
                    else leaf
                )

            data = jax.tree.map_with_path(aligned, data, is_leaf=is_array)
        named, structure = jax.tree.flatten_with_path(as_tree(name, data))
        places, leaves = [_place(name, path) for path, _ in named], [leaf for _, leaf in named]
        for place, leaf in zip(places, leaves, strict=True):
            if not leaf.ndim:
                raise ValueError(
                    f"{place} is a scalar, but every leaf of {name} needs a leading axis of examples. "
                    "Turn lists of numbers into arrays, and let loss_fn close over constants."
                )
            if len(leaf) != len(leaves[0]):
                raise ValueError(
                    f"The arrays in {name} must have one length, but {places[0]} has {len(leaves[0])} rows "
                    f"and {place} has {len(leaf)}."
                )
            if not len(leaf):
                raise ValueError(f"{place} is empty: it has no examples.")
            _require_precision(place, leaf)
        labels = next((table.index for table in labelled.values()), None)
        return cls(jax.tree.unflatten(structure, leaves), len(leaves[0]) if leaves else 0, labels, columns)

    def describe_row(self, row: int, name: str = "data") -> str:
        if self.labels is None or self.labels.tolist()[row] == row:
            return f"row {row} of {name}"
        return f"row {row} (labelled {self.labels.tolist()[row]!r}) of {name}"

    def check_batch_size(self, batch_size: Any) -> int | None:
        size = optional_whole("batch_size", batch_size)
        if size is not None and size > self.rows:
            raise ValueError(
                f"batch_size is {size}, but data has only {self.rows} rows. "
                "Pass a smaller one, or None for the full batch."
            )
        return size

    def batch_shapes(self, batch_size: int | None) -> Any:
        return jax.tree.map(lambda leaf: shape_of(leaf, batch_size), self.arrays)

    def take(self, rows: Any) -> Any:
        """Some rows, on the host unless they are random keys."""
        return jax.tree.map(lambda leaf: (leaf if is_key(leaf) else np.asarray(leaf))[rows], self.arrays)

    def steps_per_epoch(self, batch_size: int | None) -> int:
        """The whole batches in one pass."""
        return self.rows // batch_size if batch_size else 1

    def steps_to_cover(self, batch_size: int | None) -> int:
        """The steps that `epochs` counts as one, as Keras and PyTorch do."""
        return -(-self.rows // batch_size) if batch_size else 1


def window_length(indices_per_step: int | None) -> int:
    """How many steps one table of indices covers."""
    return max(1, min(_LONGEST_WINDOW, _WINDOW_ENTRIES // (indices_per_step or 1)))


def _block(key_words: tuple[int, ...], rows: int, epochs: int, number: int) -> np.ndarray:
    order = np.tile(np.arange(rows, dtype=np.int32), (epochs, 1))
    return np.random.default_rng([*key_words, number]).permuted(order, axis=1).ravel()


# Runs under one key share these, up to 4 MB. For a tiny model, shuffling takes longer than training.
_short_block = functools.lru_cache(maxsize=128)(_block)


def shuffled(key_words: tuple[int, ...], rows: int, batch_size: int) -> Callable[[int, int], np.ndarray]:
    """From a first step and a number of steps to the rows that each of them reads under this key."""
    # Short epochs are shuffled many at a time, as seeding a generator costs more than they do.
    epochs = max(1, _BLOCK_ENTRIES // rows)
    size = epochs * rows
    block = _short_block if rows <= _BLOCK_ENTRIES else functools.lru_cache(maxsize=2)(_block)

    def table(first_step: int, steps: int) -> np.ndarray:
        start, stop = first_step * batch_size, (first_step + steps) * batch_size
        pieces = [
            block(key_words, rows, epochs, number)[max(start - number * size, 0) : stop - number * size]
            for number in range(start // size, -(-stop // size))
        ]
        return np.concatenate(pieces).reshape(steps, batch_size)

    return table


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
