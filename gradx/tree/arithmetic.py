"""Arithmetic on whole trees. Reductions run in 32 bits or more."""

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import norms, precision
from gradx.core.boundary import lenient_promotion
from gradx.core.ranges import check_choice
from gradx.core.sharding import AxisName, axis_names, share
from gradx.core.types import Array, ArrayTree, Scalar
from gradx.core.xla import opaque


def _wide_leaves(tree: ArrayTree) -> list[Array]:
    leaves = jax.tree.leaves(tree)
    return [precision.widen(leaf) for leaf in leaves if getattr(leaf, "dtype", None) != jax.dtypes.float0]


def _reduce(
    each: Callable[..., Array], combine: Callable[..., Array], empty: float, *trees: ArrayTree
) -> Array:
    jax.tree.map(lambda *_: None, *trees)  # Raises if their structures differ.
    with lenient_promotion():
        parts = [each(*leaves) for leaves in zip(*map(_wide_leaves, trees), strict=True) if leaves[0].size]
        # As in `xla.add_up`, this has XLA combine the parts once, and not in each reader.
        return combine(opaque(jnp.stack(parts))) if parts else jnp.asarray(empty)


def map_present(function: Callable[..., Any], tree: ArrayTree, *others: ArrayTree) -> ArrayTree:
    """`jax.tree.map`, which keeps each `None` of the first tree whatever the others hold there."""
    return jax.tree.map(
        lambda leaf, *rest: None if leaf is None else function(leaf, *rest),
        *(tree, *others),
        is_leaf=lambda node: node is None,
    )


def add(tree_x: ArrayTree, tree_y: ArrayTree, *other_trees: ArrayTree) -> ArrayTree:
    """The sum of trees.

    Args:
        tree_x: An array, or any pytree of arrays.
        tree_y: A tree of the same structure, whose leaves broadcast against those of `tree_x`.
        *other_trees: Any further terms, of that structure too.
    """
    return jax.tree.map(lambda *leaves: functools.reduce(operator.add, leaves), tree_x, tree_y, *other_trees)


def sub(tree_x: ArrayTree, tree_y: ArrayTree) -> ArrayTree:
    """`tree_x - tree_y`.

    Args:
        tree_x: An array, or any pytree of arrays.
        tree_y: A tree of the same structure, whose leaves broadcast against those of `tree_x`.
    """
    return jax.tree.map(operator.sub, tree_x, tree_y)


def mul(tree_x: ArrayTree, tree_y: ArrayTree) -> ArrayTree:
    """`tree_x * tree_y`, entry by entry.

    Args:
        tree_x: An array, or any pytree of arrays.
        tree_y: A tree of the same structure, whose leaves broadcast against those of `tree_x`.
    """
    return jax.tree.map(operator.mul, tree_x, tree_y)


def div(tree_x: ArrayTree, tree_y: ArrayTree) -> ArrayTree:
    """`tree_x / tree_y`, entry by entry.

    Args:
        tree_x: An array, or any pytree of arrays.
        tree_y: The divisors, in the same structure. Zeros are not guarded against.
    """
    return jax.tree.map(operator.truediv, tree_x, tree_y)


def scale(scalar: Scalar, tree: ArrayTree) -> ArrayTree:
    """`scalar * tree`.

    Args:
        scalar: One factor for every leaf. It may be traced.
        tree: An array, or any pytree of arrays.
    """
    return jax.tree.map(functools.partial(operator.mul, scalar), tree)


def add_scale(tree_x: ArrayTree, scalar: Scalar, tree_y: ArrayTree) -> ArrayTree:
    """`tree_x + scalar * tree_y`, and `None` wherever `tree_x` has it.

    Args:
        tree_x: An array, or any pytree of arrays.
        scalar: One factor for every leaf. It may be traced.
        tree_y: A tree of the same structure, whose leaves broadcast against those of `tree_x`.
    """
    return map_present(lambda x, y: x + scalar * y, tree_x, tree_y)


def where(condition: Any, tree_x: ArrayTree, tree_y: ArrayTree) -> ArrayTree:
    """`tree_x` if `condition`, and otherwise `tree_y`.

    Args:
        condition: Usually one bool, which may be traced. An array must broadcast against every leaf.
        tree_x: An array, or any pytree of arrays.
        tree_y: A tree of the same structure, whose leaves broadcast against those of `tree_x`.
    """
    return jax.tree.map(functools.partial(jnp.where, condition), tree_x, tree_y)


def clip(tree: ArrayTree, min_value: Scalar | None = None, max_value: Scalar | None = None) -> ArrayTree:
    """Each entry, limited to the bounds that are given.

    Args:
        tree: An array, or any pytree of arrays.
        min_value: The floor for every entry, or `None` for no floor.
        max_value: The ceiling for every entry, or `None` for no ceiling.
    """
    return jax.tree.map(functools.partial(jnp.clip, min=min_value, max=max_value), tree)


def conj(tree: ArrayTree) -> ArrayTree:
    """The complex conjugate, which turns what `jax.grad` returns into the direction of ascent.

    Args:
        tree: Any pytree of arrays. Real leaves keep their values.
    """
    return jax.tree.map(jnp.conj, tree)


def real(tree: ArrayTree) -> ArrayTree:
    """The real part.

    Args:
        tree: Any pytree of arrays. Real leaves keep their values.
    """
    return jax.tree.map(jnp.real, tree)


def size(tree: ArrayTree) -> int:
    """The number of entries.

    Args:
        tree: Any pytree of arrays. Only shapes are read, so the result is a Python int under `jit` too.
    """
    return builtins.sum(map(jnp.size, jax.tree.leaves(tree)))


def sum(tree: ArrayTree) -> Array:
    """The sum of all entries.

    Args:
        tree: Any pytree of arrays. 16-bit floats are summed in float32, and an empty tree gives 0.
    """
    return _reduce(jnp.sum, jnp.sum, 0, tree)


def max(tree: ArrayTree) -> Array:
    """The largest entry.

    Args:
        tree: Any pytree of real arrays. An empty one gives -inf.
    """
    return _reduce(jnp.max, jnp.max, -jnp.inf, tree)


def min(tree: ArrayTree) -> Array:
    """The smallest entry.

    Args:
        tree: Any pytree of real arrays. An empty one gives inf.
    """
    return _reduce(jnp.min, jnp.min, jnp.inf, tree)


def vdot(tree_x: ArrayTree, tree_y: ArrayTree) -> Array:
    """The inner product, which conjugates `tree_x`.

    Args:
        tree_x: An array, or any pytree of arrays.
        tree_y: A tree of the same structure, with as many entries in each leaf.
    """
    return _reduce(lambda x, y: jnp.sum(x.conj() * y.reshape(x.shape)), jnp.sum, 0, tree_x, tree_y)


def norm(
    tree: ArrayTree,
    ord: int | float | str | None = None,
    squared: bool = False,
    *,
    axis_name: AxisName = None,
) -> Array:
    """The norm of all entries as one vector, accurate over the whole float range.

    Args:
        tree: An array, or any pytree of arrays.
        ord: 2 or `None` for the Euclidean norm, 1 for the sum of sizes, or `jnp.inf` for the largest size.
        squared: Whether to return the norm's square, as for an L2 penalty.
        axis_name: Inside `shard_map` or `pmap`, the axis or axes along which the leaves are split.
    """
    check_choice(ord, (None, 1, 2, jnp.inf, "inf", "infinity"), "tree.norm: ord")
    across = axis_names(axis_name)
    with lenient_promotion():
        leaves = [leaf if precision.is_float(leaf) else leaf.astype(float) for leaf in _wide_leaves(tree)]
        if ord in (None, 2):
            result = norms.global_norm(leaves, across)
        elif ord == 1:
            result = jax.lax.psum(sum([jnp.abs(leaf) * share(leaf, across) for leaf in leaves]), across)
        else:
            result = jax.lax.pmax(max([jnp.zeros(()), *map(jnp.abs, leaves)]), across)
    return result**2 if squared else result


def allclose(
    a: ArrayTree, b: ArrayTree, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Array:
    """Whether all entries of two trees are close, as `jnp.allclose` judges.

    Args:
        a: The tree to check.
        b: The reference, of the same structure. An entry may be off by `atol + rtol * abs(b)`.
        rtol: The error allowed, as a share of the reference. 16-bit floats need about 1e-2.
        atol: The error allowed on top, which decides for entries near zero.
        equal_nan: Whether two NaNs in the same place count as close.
    """
    return _reduce(lambda x, y: jnp.allclose(x, y, rtol, atol, equal_nan), jnp.all, True, a, b)
