"""Products with one side of a batch of matrices, written so that both sides share their arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import norms
from gradx.core.types import Array

SIDES = (1, 2)
"""The axes of the inputs and of the outputs."""

# By default a TPU multiplies in bfloat16 and a GPU in TensorFloat-32, which would bury small eigenvalues.
EXACT = jax.lax.Precision.HIGHEST


def gram(x: Array, side: int, precision: Any = EXACT) -> Array:
    """`x` times its own adjoint, contracted over the other side."""
    return jnp.einsum("bik,bjk->bij" if side == 1 else "bki,bkj->bij", x, x.conj(), precision=precision)


def along(factor: Array | None, x: Array, side: int, precision: Any = EXACT, adjoint: bool = False) -> Array:
    """`factor` applied to one side of `x`. `None` is the identity, and a batch of vectors is diagonal."""
    if factor is None:
        return x
    factor = factor.conj() if adjoint else factor
    if factor.ndim == 2:
        return x * jnp.expand_dims(factor, 3 - side)
    own = "bki" if adjoint else "bik"
    if side == 1:
        return jnp.einsum(f"{own},bkj->bij", factor, x, precision=precision)
    return jnp.einsum(f"bjk,{own}->bji", x, factor, precision=precision)


def both_sides(factors: Any, x: Array, adjoint: bool = False) -> Array:
    """`x` with one of two `factors` applied to each side."""
    return along(factors[1], along(factors[0], x, 1, adjoint=adjoint), 2, adjoint=adjoint)


def size(x: Array) -> Array:
    """The Frobenius norm of each matrix, shaped to divide it."""
    return norms.norm(x, SIDES, keepdims=True)


def diagonal_like(zeros: Array, side: int, value: float) -> Array:
    """A square factor for one side of a batch of zeros, with `value` on its diagonal."""
    return zeros[:, :1, :1] + value * jnp.eye(zeros.shape[side], dtype=zeros.dtype)
