"""Euclidean projections: the nearest point of a convex set, for a whole pytree taken as one vector.

Apply one to the params after `apply_updates` to keep them in the set. Arithmetic is float32 at least, and
float leaves keep their types.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from gradx.core.boundary import lenient_promotion
from gradx.core.norms import global_norm
from gradx.core.numerics import divide, sign
from gradx.core.ranges import LIMIT, NONNEGATIVE, check_range
from gradx.core.xla import add_up
from gradx.losses.inputs import compiled, known, spread
from gradx.vocabulary import explain_missing

__all__ = [
    "projection_box",
    "projection_l1_ball",
    "projection_l2_ball",
    "projection_linf_ball",
    "projection_non_negative",
    "projection_simplex",
]

if not TYPE_CHECKING:
    __getattr__ = explain_missing(__name__)


@compiled()
def projection_non_negative(tree: Any) -> Any:
    """Replace negative entries with 0.

    Args:
        tree: An array or a pytree of them, such as the params after a step. The entries must be real.
    """
    return jax.tree.map(lambda leaf: jax.nn.relu(_ordered("projection_non_negative", leaf)), tree)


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
        lows, highs = _for_each_leaf("lower", lower, tree), _for_each_leaf("upper", upper, tree)
    for low, high in zip(lows, highs, strict=True):
        if isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
            continue  # The usual case, which NumPy would take longer to check than XLA to clip.
        low, high = known(low), known(high)
        if low is not None and high is not None and not (low <= high).all():
            raise ValueError(
                f"projection_box: `lower` must not exceed `upper`, but they hold {low} and {high}."
            )
    return projected


def projection_linf_ball(tree: Any, scale: ArrayLike = 1) -> Any:
    """Clip each entry to `[-scale, scale]`.

    Args:
        tree: An array or a pytree of them, such as the params after a step. The entries must be real.
        scale: The largest size that an entry may have: one number for the whole tree.
    """
    check_range(scale, LIMIT, "projection_linf_ball: `scale`")
    return _linf_ball(tree, scale)


def projection_l2_ball(tree: Any, scale: ArrayLike = 1) -> Any:
    """Shrink the tree to a Euclidean norm of `scale`, if its norm is greater.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The radius. To bound each leaf apart, map this function over the tree.
    """
    check_range(scale, LIMIT, "projection_l2_ball: `scale`")
    return _l2_ball(tree, scale)


def projection_l1_ball(tree: Any, scale: ArrayLike = 1) -> Any:
    """The nearest tree whose absolute values sum to `scale` or less. Small entries become exactly 0.

    Args:
        tree: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        scale: The radius. The smaller it is, the more entries become 0.
    """
    check_range(scale, LIMIT, "projection_l1_ball: `scale`")
    return _l1_ball(tree, scale)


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
def _box(tree: Any, lower: Any, upper: Any) -> Any:
    lower, upper = _for_each_leaf("lower", lower, tree), _for_each_leaf("upper", upper, tree)
    leaves, layout = jax.tree.flatten(tree)
    return jax.tree.unflatten(layout, map(partial(_clip, "projection_box"), leaves, lower, upper))


@jax.jit
def _linf_ball(tree: Any, scale: Array) -> Any:
    _require_scalar("projection_linf_ball", scale)
    return jax.tree.map(lambda leaf: _clip("projection_linf_ball", leaf, -scale, scale), tree)


@jax.jit
def _l2_ball(tree: Any, scale: Array) -> Any:
    leaves, layout = jax.tree.flatten(tree)
    wide, scale = _in_one_precision("projection_l2_ball", leaves, scale)
    if not leaves:
        return tree
    root = _root_of_norm([jnp.abs(leaf) if jnp.iscomplexobj(leaf) else leaf for leaf in wide])
    inside = root <= jnp.sqrt(scale)
    root = jnp.where(inside, 1, root)
    # scale / norm in two factors, neither of which underflows. The second carries the whole derivative.
    first = jax.lax.stop_gradient(1 / root)
    second = divide(divide(jnp.where(inside, 1, scale), root), root * first)
    shrunk = [leaf * first.astype(leaf.dtype) * second.astype(leaf.dtype) for leaf in wide]
    return jax.tree.unflatten(layout, map(_stored_like, shrunk, leaves))


@jax.custom_jvp
def _root_of_norm(leaves: list[Array]) -> Array:
    """Finite for finite entries, even where the norm itself overflows."""
    norm = global_norm(leaves)
    return jax.lax.cond(
        jnp.isinf(norm),
        lambda: jnp.sqrt(global_norm([leaf * 2.0**-32 for leaf in leaves])) * 2.0**16,
        lambda: jnp.sqrt(norm),
    )


@_root_of_norm.defjvp
def _root_of_norm_jvp(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[Array, Array]:
    root = _root_of_norm(*primals)
    inverse = divide(1, root)
    pairs = zip(primals[0], tangents[0], strict=True)
    return root, 0.5 * inverse * add_up(
        jnp.sum(leaf * inverse * inverse * tangent) for leaf, tangent in pairs
    )


@jax.jit
def _l1_ball(tree: Any, scale: Array) -> Any:
    def project(vector: Array, scale: Array) -> Array:
        def shrink() -> Array:
            with lenient_promotion():
                return sign(vector) * _onto_simplex(jnp.abs(vector), scale)

        return jax.lax.cond(jnp.sum(jnp.abs(vector)) <= scale, lambda: vector, shrink)

    return _as_vector("projection_l1_ball", project, tree, scale)


@jax.jit
def _simplex(tree: Any, scale: Array) -> Any:
    tree = jax.tree.map(partial(_ordered, "projection_simplex"), tree)
    return _as_vector("projection_simplex", _onto_simplex, tree, scale)


def _onto_simplex(vector: Array, scale: Array) -> Array:
    """`max(vector - level, 0)`, at the level where that sums to `scale`.

    Michelot's (1986) iteration finds the entries that stay positive in a few passes, far sooner than a sort.
    """
    peak = jnp.max(jax.lax.stop_gradient(vector))
    # Entries that dwarf `scale` would round it away, so measure them from their peak.
    origin = jnp.where(jnp.abs(peak) > 2 * scale, peak, 0)
    vector = jnp.where(jnp.isinf(peak) & (vector == peak), 0, vector - origin)
    peak = jnp.where(origin == 0, peak, 0)

    def level_for(kept: Array, vector: Array, scale: Array) -> Array:
        return (jnp.sum(jnp.where(kept, vector, 0)) - scale) / jnp.sum(kept, dtype=vector.dtype)

    fixed_vector, fixed_scale = jax.lax.stop_gradient((vector, scale))

    def above(level: Array) -> Array:
        return ~((fixed_vector <= level) & (fixed_vector < peak))  # Keeps the peak, and NaN.

    def raise_level(levels: tuple[Array, Array]) -> tuple[Array, Array]:
        return levels[1], level_for(above(levels[1]), fixed_vector, fixed_scale)

    start = raise_level((peak, peak - fixed_scale))
    level, _ = jax.lax.while_loop(lambda levels: levels[1] > levels[0], raise_level, start)
    kept = above(level)
    # Measured from the least kept entry the level is small, so its rounding does not add up.
    vector -= jnp.min(jnp.where(kept, fixed_vector, peak))
    excess = vector - level_for(kept, vector, scale)
    return jnp.where(~kept | (excess < 0), 0, excess)


def _as_vector(name: str, project: Callable[[Array, Array], Array], tree: Any, scale: Array) -> Any:
    """Apply `project(vector, scale)` to all the entries of the tree, in one vector."""
    leaves, layout = jax.tree.flatten(tree)
    wide, scale = _in_one_precision(name, leaves, scale)
    vector, unravel = ravel_pytree(wide)
    projected = unravel(project(vector, scale)) if vector.size else wide
    return jax.tree.unflatten(layout, map(_stored_like, projected, leaves))


def _in_one_precision(name: str, leaves: list[Array], scale: Array) -> tuple[list[Array], Array]:
    _require_scalar(name, scale)
    with lenient_promotion():
        dtype = jnp.result_type(jnp.float32, *leaves)
    return [leaf.astype(dtype) for leaf in leaves], scale.astype(jnp.finfo(dtype).dtype)


def _require_scalar(name: str, scale: Array) -> None:
    if scale.ndim:
        raise ValueError(f"{name}: `scale` must be a scalar, but it has shape {scale.shape}.")


def _stored_like(value: Array, leaf: Array) -> Array:
    value = value if jnp.iscomplexobj(leaf) else value.real
    return value.astype(leaf.dtype) if jnp.issubdtype(leaf.dtype, jnp.inexact) else value


def _ordered(name: str, leaf: Array) -> Array:
    if jnp.iscomplexobj(leaf):
        raise TypeError(f"{name}: complex numbers have no order. Project the real and imaginary parts apart.")
    return leaf


def _clip(name: str, leaf: Array, lower: Array | None, upper: Array | None) -> Array:
    leaf = _ordered(name, leaf)
    if not jnp.issubdtype(leaf.dtype, jnp.floating):
        with lenient_promotion():
            leaf = leaf.astype(jnp.result_type(*jax.tree.leaves((leaf, lower, upper))))
    bounds = {"lower": lower, "upper": upper}
    return jnp.clip(
        leaf, *(None if bound is None else spread(name, side, bound, leaf) for side, bound in bounds.items())
    )


def _for_each_leaf(side: str, bound: Any, tree: Any) -> list[Any]:
    bounds, layout = jax.tree.flatten(bound, is_leaf=lambda node: node is None)
    try:
        subtrees = layout.flatten_up_to(tree)  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(f"projection_box: `{side}` must be a number or be laid out like `tree`.") from error
    return [value for value, subtree in zip(bounds, subtrees, strict=True) for _ in jax.tree.leaves(subtree)]
