"""Moving users' pytrees in and out of compiled programs and files."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import norms


def leaf_name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_trainable(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def all_finite(tree: Any) -> Array:
    return norms.all_finite([leaf for leaf in jax.tree.leaves(tree) if is_trainable(leaf)])


def as_arrays(tree: Any) -> Any:
    """Every leaf as a strongly typed JAX array, since a loop's carry may not change its type."""

    def convert(leaf: Any) -> Array:
        if isinstance(leaf, jax.core.Tracer):
            return leaf if is_key(leaf) else jax.lax.convert_element_type(leaf, leaf.dtype)
        if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
            return leaf
        return jax.device_put(np.array(leaf))

    return jax.tree.map(convert, tree)


class Static:
    """Any object as a cache key: by equality where it can be hashed, and otherwise by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            hash(value)
            self._key = (type(value), value)
        except TypeError:
            self._key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


@dataclass(frozen=True)
class Skeleton:
    """The leaves of a model that are not numbers, such as an Equinox module's activation functions."""

    structure: Any = None
    others: tuple[Static | None, ...] = ()

    def fill(self, arrays: Any) -> Any:
        if not self.others:
            return arrays
        leaves = zip(self.structure.flatten_up_to(arrays), self.others, strict=True)
        return self.structure.unflatten(leaf if other is None else other.value for leaf, other in leaves)


def split_model(model: Any) -> tuple[Any, Skeleton]:
    """The model's arrays, with None in place of its other leaves, and what puts those back."""
    leaves, structure = jax.tree.flatten(model)
    numeric = (Array, np.ndarray, np.number, np.bool_, int, float, complex)
    others = tuple(None if isinstance(leaf, numeric) else Static(leaf) for leaf in leaves)
    arrays = jax.tree.unflatten(
        structure, [None if other else x for x, other in zip(leaves, others, strict=True)]
    )
    return as_arrays(arrays), Skeleton(structure, others) if any(others) else Skeleton()


class Layout:
    """A pytree as a list of plain arrays, random keys included, or as one row of bytes."""

    def __init__(self, tree: Any) -> None:
        self.structure: Any
        named, self.structure = jax.tree.flatten_with_path(tree)
        self.names = [leaf_name(path) for path, _ in named]
        self._key_types = [leaf.dtype if is_key(leaf) else None for _, leaf in named]
        self.shapes = [
            jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else shapes_of(leaf)
            for _, leaf in named
        ]
        self._edges = np.cumsum([0, *map(size_in_bytes, self.shapes)]).tolist()
        self.bytes = self._edges[-1]

    def flatten(self, tree: Any) -> list[Array]:
        return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]

    def unflatten(self, leaves: list[Any]) -> Any:
        return self.structure.unflatten(
            leaf if dtype is None else jax.random.wrap_key_data(leaf, dtype=dtype)
            for leaf, dtype in zip(leaves, self._key_types, strict=True)
        )

    def describe(self) -> list[str]:
        pairs = zip(self.names, self.shapes, strict=True)
        return [f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in pairs]

    @staticmethod
    def to_row(leaves: list[np.ndarray], index: tuple[int, ...]) -> np.ndarray:
        """A copy of one trial out of stacked leaves, which keeps none of the others alive."""
        return np.concatenate([np.ravel(leaf[index]).view(np.uint8) for leaf in leaves])

    def from_rows(self, rows: np.ndarray) -> list[np.ndarray]:
        """The leaves of rows that are stacked along any leading axes."""
        return [
            rows[..., start:stop].copy().view(leaf.dtype).reshape(rows.shape[:-1] + leaf.shape)
            for leaf, start, stop in zip(self.shapes, self._edges, self._edges[1:], strict=False)
        ]
