"""Sets that one direction defines: its line, a plane across it, and one side of that plane."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradx.core.boundary import lenient_promotion
from gradx.losses.inputs import compiled
from gradx.projections.leaves import ordered, require_scalar, stored_like
from gradx.projections.products import products


@compiled()
def projection_vector(x: Any, a: Any) -> Any:
    """The multiple of `a` that is nearest to `x`.

    Args:
        x: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        a: The direction, shaped like `x` and of any length. If it is zero, so is the result.
    """
    return _moved("projection_vector", x, a, None)


@compiled()
def projection_hyperplane(x: Any, a: Any, b: ArrayLike) -> Any:
    """The nearest tree whose inner product with `a` is `b`.

    Args:
        x: An array or a pytree of them, such as the params after a step. All leaves count as one vector.
        a: The plane's normal, shaped like `x`. If it is zero and `b` is not, no tree fits, and the result is NaN.
        b: The value of `sum(conj(a) * x)` on the plane.
    """
    return _moved("projection_hyperplane", x, a, b)


@compiled()
def projection_halfspace(x: Any, a: Any, b: ArrayLike) -> Any:
    """The nearest tree whose inner product with `a` is at most `b`.

    Args:
        x: An array or a pytree of them, such as the params after a step. The entries must be real.
        a: The outward normal, shaped like `x`. If it is zero and `b` is negative, no tree fits, and the result
            is NaN.
        b: The largest value that `sum(a * x)` may have.
    """
    jax.tree.map(partial(ordered, "projection_halfspace"), (x, a, b))
    return _moved("projection_halfspace", x, a, b, one_sided=True)


def _moved(name: str, x: Any, a: Any, b: ArrayLike | None, one_sided: bool = False) -> Any:
    """`x`, moved along `a` until their product is `b`. Without `b`, the part of `x` that lies along `a`."""
    (leaves, layout), (normal, other) = jax.tree.flatten(x), jax.tree.flatten(a)
    shapes = [[leaf.shape for leaf in tree] for tree in (leaves, normal)]
    if layout != other or shapes[0] != shapes[1]:  # type: ignore[operator]
        raise ValueError(
            f"{name}: `a` must be shaped like `x`, which is {jax.tree.map(jnp.shape, x)}, but it is "
            f"{jax.tree.map(jnp.shape, a)}."
        )
    if any(map(jnp.iscomplexobj, jax.tree.leaves((a, b)))) and not all(map(jnp.iscomplexobj, leaves)):
        raise TypeError(f"{name}: the set is complex, so every leaf of `x` must be. Cast it with `astype`.")
    if b is not None:
        require_scalar(name, jnp.asarray(b), "b")
    if not leaves:
        return x
    with lenient_promotion():
        dtype = jnp.result_type(jnp.float32, *leaves, *normal)
        wide, normal = ([leaf.astype(dtype) for leaf in tree] for tree in (leaves, normal))
        unit, inverse, across = products(normal, wide)
        if b is None:
            moved = [leaf * unit * (across * inverse * inverse) for leaf in normal]
        else:
            gap = jnp.asarray(b).astype(dtype) * unit - across
            gap = jnp.where(gap > 0, 0, gap) if one_sided else gap
            step = jnp.where((inverse == 0) & (gap != 0), jnp.nan, gap * inverse * inverse)
            moved = [start + leaf * unit * step for start, leaf in zip(wide, normal, strict=True)]
    return jax.tree.unflatten(layout, map(stored_like, moved, leaves))
