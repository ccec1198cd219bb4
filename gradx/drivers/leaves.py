"""Moving users' pytrees in and out of compiled programs and files."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradx.core import norms
from gradx.core.ranges import is_traced


def leaf_name(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    if not hasattr(leaf, "dtype") or isinstance(leaf.dtype, np.dtype):  # `issubdtype` is slow.
        return False
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def is_trainable(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def size_in_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def all_finite(tree: Any) -> Any:
    """Whether no float is a NaN or an infinity. NumPy's arrays are checked in NumPy, which compiles nothing."""
    leaves = list(filter(is_trainable, jax.tree.leaves(tree)))
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return np.bool_(all(np.isfinite(leaf).all() for leaf in leaves))
    # JAX never promotes a float of 8 bits by itself.
    wide = [leaf.astype(np.float32) if leaf.dtype.itemsize == 1 else leaf for leaf in leaves]
    return norms.all_finite(jax.lax.stop_gradient(wide))


def is_on_the_host(tree: Any) -> bool:
    """Whether the arrays are on a CPU, and nobody has chosen a device or a sharding for them."""
    if is_traced(tree) or jax.default_backend() != "cpu":
        return False
    return not any(isinstance(leaf, Array) and leaf.committed for leaf in jax.tree.leaves(tree))


def host_array(leaf: Any) -> np.ndarray:
    """A leaf in NumPy. A random key gives its words."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def digest(*parts: str | bytes | np.ndarray) -> str:
    """A short hash of texts and of arrays' bytes."""
    total = hashlib.sha256()
    for part in parts:
        raw = np.ravel(part).view(np.uint8).data if isinstance(part, np.ndarray) else part
        total.update(raw.encode() if isinstance(raw, str) else raw)
    return total.hexdigest()[:16]


def numeric_array(where: str, leaf: Any) -> Any:
    """`leaf` as an array that JAX can take without changing its meaning."""
    if isinstance(leaf, Array):
        return leaf
    if np.ma.is_masked(leaf):
        raise ValueError(
            f"{where} has masked entries, but JAX would drop the mask and use the values under it. "
            "Pass x.filled(0) and x.mask as two arrays, and apply the mask in the loss."
        )
    array = np.asarray(leaf)
    if array.dtype.kind in "OUSMm" or array.dtype.names:
        raise TypeError(
            f"{where} must be an array of numbers, but is a {type(leaf).__name__} of {array.dtype}."
        )
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype and array.size and (value := _unrepresentable(array, narrow)) is not None:
        raise ValueError(
            f"{where} holds {value}, which does not fit in JAX's {narrow}. "
            'Rescale or renumber it, or call jax.config.update("jax_enable_x64", True) first.'
        )
    return array


def _unrepresentable(array: np.ndarray, dtype: Any) -> Any:
    if array.dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return next((end for end in (array.min(), array.max()) if not limits.min <= end <= limits.max), None)
    with np.errstate(over="ignore"):
        infinite = array[np.isinf(array.astype(dtype))]
    return next(iter(infinite[np.isfinite(infinite)]), None)


def as_arrays(tree: Any, what: str = "A value") -> Any:
    """Every leaf as a strongly typed JAX array, since a loop's carry may not change its type."""

    def convert(path: tuple, leaf: Any) -> Array:
        if isinstance(leaf, Array) and not jax.typeof(leaf).weak_type:
            return leaf
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.convert_element_type(leaf, leaf.dtype)
        return jax.device_put(np.array(numeric_array(f"{what} at {leaf_name(path)!r}", leaf)))

    return jax.tree.map_with_path(convert, tree)


def at_least_float32(value: Any) -> Array:
    value = jnp.asarray(value)
    return value if value.dtype == jnp.float64 else value.astype(jnp.float32)


def keep_dtype(new: Any, old: Any) -> Any:
    """`new` in the type of `old`. A number that is kept on the host stays there."""
    if isinstance(old, np.generic) and not isinstance(new, jax.core.Tracer):
        return old.dtype.type(new)
    new = as_arrays(new)
    return new if new.dtype == old.dtype else new.astype(jax.dtypes.canonicalize_dtype(old.dtype))


class Flat:
    """A pytree as a list of plain arrays, random keys included, or as one row of bytes."""

    def __init__(self, tree: Any) -> None:
        self.structure: Any
        named, self.structure = jax.tree.flatten_with_path(tree)
        self.names = [leaf_name(path) for path, _ in named]
        self._key_types = [leaf.dtype if is_key(leaf) else None for _, leaf in named]
        self.shapes = [
            shapes_of(jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf)
            for _, leaf in named
        ]
        self.bytes = size_in_bytes(self.shapes)

    def flatten(self, tree: Any) -> list[Array]:
        return [jax.random.key_data(leaf) if is_key(leaf) else leaf for leaf in jax.tree.leaves(tree)]

    def unflatten(self, leaves: list[Any]) -> Any:
        return self.structure.unflatten(
            leaf if dtype is None else jax.random.wrap_key_data(leaf, dtype=dtype)
            for leaf, dtype in zip(leaves, self._key_types, strict=True)
        )

    def by_name(self, tree: Any) -> Mapping[str, Any]:
        return dict(zip(self.names, self.flatten(tree), strict=True))

    def describe(self) -> list[str]:
        pairs = zip(self.names, self.shapes, strict=True)
        return [f"{name}: {leaf.dtype}{list(leaf.shape)}" for name, leaf in pairs]


def matched_by_name(saved: Mapping[str, Any], like: Any, untrained: tuple[str, ...]) -> Any:
    """A tree `like` this one, with the `saved` leaves of the same names. A KeyError names one that has no partner.

    Buffers are found among the params, and slots for what is no longer trained are dropped. A 16-bit param's carry
    may be missing: from zero, it catches up with the param at the next step.
    """
    layout, leaves = Flat(like), []
    dropped = tuple(f"/{name}" for name in untrained)
    if strays := [name for name in saved.keys() - set(layout.names) if not name.endswith(dropped)]:
        raise KeyError(min(strays))
    for name, shape in zip(layout.names, layout.shapes, strict=True):
        found = saved.get(name, saved.get(name.replace("buffers/", "params/", 1)))
        if found is None and "opt_state/carry" in name:
            found = np.zeros(shape.shape, shape.dtype)
        if found is None or (found.shape, found.dtype) != (shape.shape, shape.dtype):
            raise KeyError(name)
        leaves.append(found)
    return layout.unflatten(leaves)


def to_row(leaves: list[Any], index: tuple[int, ...] = ()) -> np.ndarray:
    """A copy of one trial out of stacked leaves, which keeps none of the others alive."""
    return np.concatenate([np.ravel(np.asarray(leaf)[index]).view(np.uint8) for leaf in leaves])


def from_rows(rows: np.ndarray, shapes: list[Any]) -> list[np.ndarray]:
    """The leaves of rows that are stacked along any leading axes."""
    edges = np.cumsum([0, *map(size_in_bytes, shapes)]).tolist()
    return [
        rows[..., start:stop].copy().view(leaf.dtype).reshape(rows.shape[:-1] + leaf.shape)
        for leaf, start, stop in zip(shapes, edges, edges[1:], strict=False)
    ]
