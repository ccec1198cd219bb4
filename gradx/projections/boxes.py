"""Sets that bound each entry by itself."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.boundary import lenient_promotion
from gradx.core.ranges import LIMIT, check_range
from gradx.losses.inputs import compiled, known, spread
from gradx.projections.leaves import ordered, require_scalar

_BOX = "projection_box"


@compiled()
def projection_non_negative(tree: Any) -> Any:
    """Replace negative entries with 0.

    Args:
        tree: An array or a pytree of them, such as the params after a step. The entries must be real.
    """
    return jax.tree.map(lambda leaf: jax.nn.relu(ordered("projection_non_negative", leaf)), tree)


def projection_box(tree: Any, lower: Any, upper: Any) -> Any:
    """Clip each entry to `[lower, upper]`.

    Args:
        tree: An array or a pytree of them, such as the params after a step. The entries must be real.
        lower: A number, or a tree (or a prefix of one) of numbers or arrays. `None` leaves that side open.
        upper: Given in the same way, and nowhere below `lower`.
    """
    projected = _box(tree, lower, upper)
    (lows, low_layout), (highs, high_layout) = jax.tree.flatten(lower), jax.tree.flatten(upper)
    if low_layout != high_layout:  # type: ignore[operator]
        lows, highs = _for_each_leaf(_BOX, "lower", lower, tree), _for_each_leaf(_BOX, "upper", upper, tree)
    for low, high in zip(lows, highs, strict=True):
        if isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
            continue  # The usual case, which NumPy would take longer to check than XLA to clip.
        low, high = known(low), known(high)
        if low is not None and high is not None and not (low <= high).all():
            raise ValueError(
                f"projection_box: `lower` must not exceed `upper`, but they hold {low} and {high}."
            )
    return projected


def projection_hypercube(tree: Any, scale: Any = 1) -> Any:
    """Clip each entry to `[0, scale]`.

    Args:
        tree: An array or a pytree of them, such as the params after a step. The entries must be real.
        scale: The upper bound: a number, or a tree (or a prefix of one) of numbers or arrays.
    """
    for bound in jax.tree.leaves(scale):
        if not (isinstance(bound, int | float) and bound >= 0):  # NumPy would take longer than XLA to clip.
            check_range(bound, LIMIT, "projection_hypercube: `scale`")
    return _hypercube(tree, scale)


def projection_linf_ball(tree: Any, scale: ArrayLike = 1) -> Any:
    """Clip each entry to `[-scale, scale]`.

    Args:
        tree: An array or a pytree of them, such as the params after a step. The entries must be real.
        scale: The largest size that an entry may have: one number for the whole tree.
    """
    check_range(scale, LIMIT, "projection_linf_ball: `scale`")
    return _linf_ball(tree, scale)


@jax.jit
def _box(tree: Any, lower: Any, upper: Any) -> Any:
    lower, upper = _for_each_leaf(_BOX, "lower", lower, tree), _for_each_leaf(_BOX, "upper", upper, tree)
    leaves, layout = jax.tree.flatten(tree)
    return jax.tree.unflatten(layout, map(partial(_clip, _BOX), leaves, lower, upper))


@jax.jit
def _hypercube(tree: Any, scale: Any) -> Any:
    name, (leaves, layout) = "projection_hypercube", jax.tree.flatten(tree)
    bounds = _for_each_leaf(name, "scale", scale, tree)
    return jax.tree.unflatten(
        layout, map(lambda leaf, bound: _clip(name, leaf, 0, bound, "scale"), leaves, bounds)
    )


@jax.jit
def _linf_ball(tree: Any, scale: Array) -> Any:
    require_scalar("projection_linf_ball", scale)
    return jax.tree.map(lambda leaf: _clip("projection_linf_ball", leaf, -scale, scale), tree)


def _clip(
    name: str, leaf: Array, lower: ArrayLike | None, upper: Array | None, called: str = "upper"
) -> Array:
    leaf = ordered(name, leaf)
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        with lenient_promotion():
            leaf = leaf.astype(jnp.result_type(*jax.tree.leaves((leaf, lower, upper))))
    bounds = {"lower": lower, called: upper}
    return jnp.clip(
        leaf, *(None if bound is None else spread(name, side, bound, leaf) for side, bound in bounds.items())
    )


def _for_each_leaf(name: str, side: str, bound: Any, tree: Any) -> list[Any]:
    bounds, layout = jax.tree.flatten(bound, is_leaf=lambda node: node is None)
    try:
        subtrees = layout.flatten_up_to(tree)  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(f"{name}: `{side}` must be a number or be laid out like `tree`.") from error
    return [value for value, subtree in zip(bounds, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]
