"""Sets that bound or fix the Euclidean length."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.boundary import lenient_promotion
from gradx.core.ranges import LIMIT, NONNEGATIVE, check_range
from gradx.projections.leaves import in_one_precision, stored_like
from gradx.projections.products import Products, products


def projection_l2_ball(tree: Any, scale: ArrayLike = 1) -> Any:
    """Shrink the tree to a Euclidean norm of `scale`, if its norm is greater.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The radius. To bound each leaf apart, map this function over the tree.
    """
    check_range(scale, LIMIT, "projection_l2_ball: `scale`")
    return _l2_ball(tree, scale)


def projection_l2_sphere(tree: Any, scale: ArrayLike = 1) -> Any:
    """Shrink or stretch the tree to a Euclidean norm of `scale`. A tree of zeros gets equal, positive entries.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The radius. To give each leaf that norm, map this function over the tree.
    """
    check_range(scale, NONNEGATIVE, "projection_l2_sphere: `scale`")
    return _l2_sphere(tree, scale)


@jax.jit
def _l2_ball(tree: Any, scale: Array) -> Any:
    def shrink(leaves: list[Array], scale: Array, found: Products) -> list[Array]:
        inside = (found.inverse == 0) | (scale * found.unit * found.inverse >= 1) | jnp.isinf(scale)
        factor = jnp.where(inside, 1, jnp.where(inside, 1, scale) * found.inverse)
        return [leaf * jnp.where(inside, 1, found.unit) * factor for leaf in leaves]

    return _rescaled("projection_l2_ball", shrink, tree, scale)


@jax.jit
def _l2_sphere(tree: Any, scale: Array) -> Any:
    def stretch(leaves: list[Array], scale: Array, found: Products) -> list[Array]:
        is_zero = found.inverse == 0
        factor = scale * jnp.where(is_zero, max(sum(leaf.size for leaf in leaves), 1) ** -0.5, found.inverse)
        return [(leaf * jnp.where(is_zero, 0, found.unit) + is_zero) * factor for leaf in leaves]

    return _rescaled("projection_l2_sphere", stretch, tree, scale)


def _rescaled(name: str, rescale: Callable[..., list[Array]], tree: Any, scale: Array) -> Any:
    leaves, layout = jax.tree.flatten(tree)
    wide, scale = in_one_precision(name, leaves, scale)
    if not leaves:
        return tree
    with lenient_promotion():
        return jax.tree.unflatten(
            layout, map(stored_like, rescale(wide, scale, products(wide, None)), leaves)
        )
