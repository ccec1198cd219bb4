"""Data as users hold it: columns or batches, arrays or tables."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from gradx.drivers.arguments import optional_whole
from gradx.drivers.leaves import is_key, leaf_name, numeric_array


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
    return jax.tree.map_with_path(
        lambda path, leaf: numeric_array(_place(what, path), leaf), data, is_leaf=is_array
    )


def _place(what: str, path: tuple) -> str:
    return f"{what} at {leaf_name(path)!r}" if path else what


def shape_of(leaf: Any, rows: int | None = None) -> jax.ShapeDtypeStruct:
    """The shape and type that an array has in JAX, or that `rows` of its rows do."""
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct((rows, *leaf.shape[1:]) if rows else leaf.shape, dtype)


@dataclass(frozen=True)
class Dataset:
    """A pytree of arrays with one leading axis."""

    arrays: Any
    rows: int

    @classmethod
    def of(cls, data: Any, name: str = "data") -> "Dataset":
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
