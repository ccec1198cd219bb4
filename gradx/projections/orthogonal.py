"""The nearest matrix with orthonormal rows or columns."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gradx.core.boundary import lenient_promotion
from gradx.core.lapack import in_small_batches
from gradx.core.products import exact_product
from gradx.core.ranges import NONNEGATIVE, check_range
from gradx.core.sharding import resharded
from gradx.projections.leaves import in_one_precision, stored_like

_svd = in_small_batches(partial(jnp.linalg.svd, full_matrices=False))


def projection_orthogonal(tree: Any, scale: ArrayLike = 1) -> Any:
    """Replace each matrix `U S Vᴴ` by `U Vᴴ`, the nearest with orthonormal columns, or rows if it is wide.

    Below full rank several are equally near, and the result is one of them. Derivatives are finite everywhere, and
    exact at full rank, where singular values repeat too.

    Args:
        tree: An array or a pytree of them. A leaf's last two axes are its matrices, so reshape a convolution's
            kernel first. Leaves with fewer axes, such as biases, stay as they are.
        scale: What each singular value becomes.
    """
    check_range(scale, NONNEGATIVE, "projection_orthogonal: `scale`")
    return _orthogonal(tree, scale)


@jax.jit
def _orthogonal(tree: Any, scale: Array) -> Any:
    def project(leaf: Array) -> Array:
        (wide,), gain = in_one_precision("projection_orthogonal", [leaf], scale)
        if leaf.ndim < 2 or not leaf.size:
            return leaf
        return stored_like(gain * resharded(_polar_factor, wide, wide), leaf)

    with lenient_promotion():
        return jax.tree.map(project, tree)


def _polar_factor(matrices: Array) -> Array:
    if matrices.shape[-2] < matrices.shape[-1]:
        return _polar_factor(matrices.mT).mT
    size = jnp.max(jnp.abs(jax.lax.stop_gradient(matrices)), (-2, -1), keepdims=True)
    tiny = jnp.finfo(size.dtype).tiny
    matrices *= 1 / jnp.clip(jnp.where(size == 0, 1, size), tiny, 1 / tiny)
    # LAPACK may never return from a matrix that is not finite.
    finite = jnp.all(jnp.isfinite(matrices), (-2, -1), keepdims=True)
    matrices = jnp.where(finite, matrices, 0)
    return jnp.where(finite, _from_svd(matrices, *_svd(jax.lax.stop_gradient(matrices))), jnp.nan)


@jax.custom_jvp
def _from_svd(tall: Array, u: Array, s: Array, vh: Array) -> Array:
    """`u @ vh`, differentiated as a function of `tall`: the SVD itself has no derivative at an orthogonal matrix."""
    return exact_product(u, vh)


@_from_svd.defjvp
def _from_svd_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    (tall, _, s, vh), change = primals, tangents[0]
    q = _from_svd(*primals)
    stretch = exact_product(_adjoint(q), tall)
    sums = s[..., :, None] + s[..., None, :]
    # Where singular values are lost in rounding the result is arbitrary, and is held still.
    inverse = 1 / jnp.where(sums > 8 * jnp.finfo(s.dtype).eps * s[..., :1, None], sums, jnp.inf)

    def in_singular_basis(_: Any, right: Array) -> Array:
        rotated = exact_product(exact_product(vh, right), _adjoint(vh))
        return exact_product(exact_product(_adjoint(vh), rotated * inverse.astype(vh.dtype)), vh)

    def solve(right: Array) -> Array:
        """The x for which `stretch @ x + x @ stretch = right`, in a form that can be differentiated again."""
        return jax.lax.custom_linear_solve(
            lambda x: exact_product(stretch, x) + exact_product(x, stretch),
            right,
            in_singular_basis,
            lambda _, right: in_singular_basis(_, right.conj()).conj(),
        )

    within = exact_product(_adjoint(q), change)
    turn = exact_product(q, solve(within - _adjoint(within)))
    if tall.shape[-2] == tall.shape[-1]:
        return q, turn
    inverse_stretch = solve(jnp.broadcast_to(2 * jnp.eye(s.shape[-1], dtype=q.dtype), stretch.shape))
    return q, turn + exact_product(change - exact_product(q, within), inverse_stretch)


def _adjoint(matrices: Array) -> Array:
    return matrices.conj().mT
