"""Sets that bound or fix the sum of the entries' sizes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from gradx.core.boundary import lenient_promotion
from gradx.core.numerics import sign
from gradx.core.ranges import LIMIT, NONNEGATIVE, check_range
from gradx.losses.simplex import onto_simplex
from gradx.projections.leaves import in_one_precision, ordered, stored_like


def projection_l1_ball(tree: Any, scale: ArrayLike = 1) -> Any:
    """The nearest tree whose absolute values sum to `scale` or less. Small entries become exactly 0.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The radius. The smaller it is, the more entries become 0.
    """
    check_range(scale, LIMIT, "projection_l1_ball: `scale`")
    return _l1_ball(tree, scale)


def projection_l1_sphere(tree: Any, scale: ArrayLike = 1) -> Any:
    """The nearest tree whose absolute values sum to exactly `scale`. A zero that must grow becomes positive.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The radius, which a tree inside the sphere grows to reach.
    """
    check_range(scale, NONNEGATIVE, "projection_l1_sphere: `scale`")
    return _l1_sphere(tree, scale)


def projection_simplex(tree: Any, scale: ArrayLike = 1) -> Any:
    """The nearest tree whose entries are non-negative and sum to `scale`.

    Entries of -inf become 0, and entries of +inf share the sum.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The total. With 1, the entries are probabilities.
    """
    check_range(scale, NONNEGATIVE, "projection_simplex: `scale`")
    return _simplex(tree, scale)


@jax.jit
def _l1_ball(tree: Any, scale: Array) -> Any:
    def project(vector: Array, scale: Array) -> Array:
        return jax.lax.cond(
            jnp.sum(jnp.abs(vector)) <= scale, lambda: vector, lambda: _onto_l1_sphere(vector, scale)
        )

    return _as_vector("projection_l1_ball", project, tree, scale)


@jax.jit
def _l1_sphere(tree: Any, scale: Array) -> Any:
    return _as_vector("projection_l1_sphere", _onto_l1_sphere, tree, scale)


def _onto_l1_sphere(vector: Array, scale: Array) -> Array:
    with lenient_promotion():
        return jnp.where(vector == 0, 1, sign(vector)) * onto_simplex(jnp.abs(vector), scale)


@jax.jit
def _simplex(tree: Any, scale: Array) -> Any:
    tree = jax.tree.map(partial(ordered, "projection_simplex"), tree)
    return _as_vector("projection_simplex", onto_simplex, tree, scale)


def _as_vector(name: str, project: Callable[[Array, Array], Array], tree: Any, scale: Array) -> Any:
    """Apply `project(vector, scale)` to all the entries of the tree, in one vector."""
    leaves, layout = jax.tree.flatten(tree)
    wide, scale = in_one_precision(name, leaves, scale)
    vector, unravel = ravel_pytree(wide)
    projected = unravel(project(vector, scale)) if vector.size else wide
    return jax.tree.unflatten(layout, map(stored_like, projected, leaves))
