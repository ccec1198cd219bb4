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
_FULL_PRECISION = "highest", "float32", "F32_F32_F32", "F64_F64_F64", "BF16_BF16_F32_X6", "BF16_BF16_F32_X9"


def exact_product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=EXACT)


@jax.custom_jvp
def quick_product(a: Array, b: Array) -> Array:
    """`a @ b` for entries of modest size, from float16 operands summed in float32.

    That keeps the digits of TensorFloat-32, at twice its speed on a GPU. JAX's setting may ask for more.
    """
    if a.dtype != jnp.float32 or jax.config.jax_default_matmul_precision in _FULL_PRECISION:  # type: ignore[attr-defined]
        return exact_product(a, b)
    narrow = (x.astype(jnp.float16) for x in (a, b))
    return jnp.matmul(*narrow, precision=EXACT, preferred_element_type=jnp.float32)


# Tangents may be of any size.
quick_product.defjvps(
    lambda tangent, _, a, b: exact_product(tangent, b),
    lambda tangent, _, a, b: exact_product(a, tangent),
)


def gram(x: Array, side: int) -> Array:
    """`x` times its own adjoint, contracted over the other side."""
    return jnp.einsum("bik,bjk->bij" if side == 1 else "bki,bkj->bij", x, x.conj(), precision=EXACT)


def along(factor: Array | None, x: Array, side: int, adjoint: bool = False) -> Array:
    """`factor` applied to one side of `x`. `None` is the identity, and a batch of vectors is diagonal."""
    if factor is None:
        return x
    factor = factor.conj() if adjoint else factor
    if factor.ndim == 2:
        return x * jnp.expand_dims(factor, 3 - side)
    own = "bki" if adjoint else "bik"
    if side == 1:
        return jnp.einsum(f"{own},bkj->bij", factor, x, precision=EXACT)
    return jnp.einsum(f"bjk,{own}->bji", x, factor, precision=EXACT)


def both_sides(factors: Any, x: Array, adjoint: bool = False) -> Array:
    """`x` with one of two `factors` applied to each side."""
    return along(factors[1], along(factors[0], x, 1, adjoint=adjoint), 2, adjoint=adjoint)


def size(x: Array) -> Array:
    """The Frobenius norm of each matrix, shaped to divide it."""
    return norms.norm(x, SIDES, keepdims=True)


def diagonal_like(zeros: Array, side: int, value: float) -> Array:
    """A square factor for one side of a batch of zeros, with `value` on its diagonal."""
    return zeros[:, :1, :1] + value * jnp.eye(zeros.shape[side], dtype=zeros.dtype)
