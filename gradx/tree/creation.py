"""New trees in the shape of another."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.precision import dtype_of
from gradx.core.ranges import check_choice
from gradx.core.types import Array, ArrayTree, Scalar


def full_like(tree: ArrayTree, fill_value: Scalar, dtype: Any = None) -> ArrayTree:
    """A tree in which every entry is `fill_value`.

    Args:
        tree: Gives the structure and the shapes. Its values are not read.
        fill_value: A number, which is cast to each leaf's type.
        dtype: One type for all leaves. By default each keeps its own.
    """
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, fill_value, dtype), tree)


def zeros_like(tree: ArrayTree, dtype: Any = None) -> ArrayTree:
    """A tree of zeros.

    Args:
        tree: Gives the structure and the shapes. Its values are not read.
        dtype: One type for all leaves. By default each keeps its own.
    """
    return full_like(tree, 0, dtype)


def ones_like(tree: ArrayTree, dtype: Any = None) -> ArrayTree:
    """A tree of ones.

    Args:
        tree: Gives the structure and the shapes. Its values are not read.
        dtype: One type for all leaves. By default each keeps its own.
    """
    return full_like(tree, 1, dtype)


def batch_shape(tree: ArrayTree, shape: tuple[int, ...] = ()) -> ArrayTree:
    """Copies of every leaf, stacked along new first axes, as for `vmap`.

    Args:
        tree: Any pytree of arrays, such as params or a state.
        shape: The lengths of the new axes.
    """
    return jax.tree.map(lambda leaf: jax.lax.broadcast(jnp.asarray(leaf), shape), tree)


def split_key_like(rng_key: Array, target_tree: ArrayTree) -> ArrayTree:
    """An independent key for each leaf.

    Args:
        rng_key: A JAX key, which is split among the leaves. Do not use it again.
        target_tree: Gives the structure of the result. Its leaves are not read.
    """
    structure: Any = jax.tree.structure(target_tree)
    return structure.unflatten(list(jax.random.split(rng_key, structure.num_leaves)))


def unwrap_random_key_data(input_tree: ArrayTree) -> ArrayTree:
    """The tree with each typed JAX key as its plain integers, which NumPy can compare and store.

    Args:
        input_tree: Any pytree. Its other leaves stay as they are.
    """

    def plain(leaf: Any) -> Any:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    return jax.tree.map(plain, input_tree)


def random_like(
    rng_key: Array,
    target_tree: ArrayTree,
    sampler: Callable[..., Array] = jax.random.normal,
    dtype: Any = None,
) -> ArrayTree:
    """A tree of draws from `sampler(key, shape, dtype)`.

    Args:
        rng_key: A JAX key, which is split among the leaves. Do not use it again.
        target_tree: Gives the structure, the shapes and the types. Its values are not read.
        sampler: The distribution, such as `jax.random.uniform`. By default it is the standard normal.
        dtype: One type for all leaves. By default each keeps its own.
    """

    def draw(key: Array, leaf: Any) -> Array:
        return sampler(key, jnp.shape(leaf), dtype or dtype_of(leaf))

    return jax.tree.map(draw, split_key_like(rng_key, target_tree), target_tree)


def dtype(tree: ArrayTree, mixed_dtype_handler: str | None = None) -> Any:
    """The type of a tree's leaves, or JAX's default float if it has none.

    Args:
        tree: Any pytree of arrays or numbers.
        mixed_dtype_handler: What to return if they differ, which by default is an error: "promote" for the type
            of their sum, "highest" for the leaf's type that all others promote to, or "lowest" for the one that
            promotes to all others.
    """
    check_choice(
        mixed_dtype_handler, (None, "promote", "highest", "lowest"), "tree.dtype: mixed_dtype_handler"
    )
    kinds = list(dict.fromkeys(map(dtype_of, jax.tree.leaves(tree)))) or [jnp.result_type(float)]
    if mixed_dtype_handler == "promote" or len(kinds) == 1:
        return functools.reduce(jnp.promote_types, kinds[1:], kinds[0])
    for kind in kinds if mixed_dtype_handler else ():
        wanted = kinds if mixed_dtype_handler == "lowest" else [kind] * len(kinds)
        if [jnp.promote_types(kind, other) for other in kinds] == wanted:
            return kind
    raise ValueError(
        f"tree.dtype: the leaves have the types {', '.join(map(str, kinds))}, and none is the "
        f'{mixed_dtype_handler or "only one"}. With mixed_dtype_handler="promote" it gives one that holds them all.'
    )


def cast(tree: ArrayTree, dtype: Any) -> ArrayTree:
    """Every leaf as `dtype`, or the tree itself if that is `None`.

    Args:
        tree: Any pytree of arrays. Integer and bool leaves are cast too.
        dtype: The new type, such as `jnp.bfloat16`, or `None` to change nothing.
    """
    return tree if dtype is None else jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def cast_like(tree: ArrayTree, other_tree: ArrayTree) -> ArrayTree:
    """Every leaf in the type of its partner in `other_tree`.

    Args:
        tree: The values to convert, such as updates worked out in float32.
        other_tree: A tree of the same structure, such as the params. Only its types are read.
    """
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, dtype_of(other)), tree, other_tree)
