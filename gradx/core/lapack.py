"""Decompositions of batches of matrices that cannot hang a CPU.

jaxlib 0.10 hands the parts of a large batch to XLA's thread pool and waits for them, on a thread of that pool.
When every thread waits so, none is left to do the work. It does not split a batch of little work, so a CPU is
given only such batches, under `vmap` too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import norms
from gradx.core.products import exact_product
from gradx.core.types import Array
from gradx.core.xla import OWN_VMAP_RULE, by_platform

# jaxlib splits above 200,000 operations, and a decomposition counts as some tens of n³.
MOST_WORK = 200_000 // 32
CAN_HANG = jax.__version_info__ < (0, 12, 2)
"""Whether this JAX is older than the first that was seen not to."""


def _over_leading_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which under `vmap` is given one more leading axis, and so sees the whole batch."""
    whole = jax.custom_batching.custom_vmap(function)

    @whole.def_vmap
    def _(size: int, batched: Any, *matrices: Array) -> tuple[Any, Any]:
        pairs = zip(matrices, batched, strict=True)
        results = whole(*(x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs))
        return results, jax.tree.map(lambda _: True, results)

    return whole


def in_small_batches(function: Callable[..., Any], accelerator: Any = None) -> Callable[..., Any]:
    """`function`, for matrices with any leading axes in common. Its results must have those axes too.

    `accelerator` is a quicker way to the same there.
    """

    @_over_leading_axes
    def in_turn(*matrices: Array) -> Any:
        lead, longest = matrices[0].shape[:-2], max(max(x.shape[-2:]) for x in matrices)
        count, most = math.prod(lead), max(1, MOST_WORK // max(longest, 1) ** 3)
        if count <= most:
            return function(*matrices)
        rows = [x.reshape(count, *x.shape[-2:]) for x in matrices]
        results = jax.lax.map(lambda row: function(*row), rows, batch_size=most if most > 1 else None)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), results)

    @jax.custom_jvp
    @jax.named_scope(OWN_VMAP_RULE)
    def anywhere(*matrices: Array) -> Any:
        return by_platform(*matrices, cpu=in_turn, accelerator=accelerator or function)

    anywhere.defjvp(functools.partial(jax.jvp, function))
    return anywhere


def _by_reflections(x: Array) -> Array:
    return jnp.linalg.qr(x)[0]


@_over_leading_axes
def _by_cholesky(x: Array) -> Array:
    """Shifted Cholesky QR (Fukaya et al., 2020), which a GPU runs on a whole batch at once, unlike reflections.

    It fails on columns that are nearly dependent, and reflections then take over.
    """

    def inner_products(basis: Array) -> Array:
        return exact_product(basis.conj().mT, basis)

    identity, eps = jnp.eye(x.shape[-1], dtype=x.dtype), jnp.finfo(x.dtype).eps
    basis = x / norms.norm(x, -2, keepdims=True)
    for shift in (1000 * eps, 10 * eps, 0):
        lower = jnp.linalg.cholesky(inner_products(basis) + shift * identity, symmetrize_input=False)
        basis = jax.lax.linalg.triangular_solve(lower, basis, lower=True, transpose_a=True, conjugate_a=True)
    is_orthonormal = jnp.all(jnp.abs(inner_products(basis) - identity) < 100 * eps)
    return jax.lax.cond(is_orthonormal, lambda: basis, lambda: _by_reflections(x))


def _by_svd(x: Array, rank: int) -> Array:
    left, _, right = jnp.linalg.svd(x, full_matrices=False)
    return (left if x.shape[-2] >= x.shape[-1] else right.conj().mT)[..., :rank]


def _by_gram(x: Array, rank: int) -> Array:
    """From the eigenvectors of the shorter side. An accelerator's own SVD is slow, and on a TPU a loop."""
    tall = x if x.shape[-2] >= x.shape[-1] else x.conj().mT
    unit = 1 / jnp.maximum(jnp.max(jnp.abs(x), (-2, -1), keepdims=True), jnp.finfo(x.dtype).tiny)
    tall = tall * unit
    vectors = jnp.linalg.eigh(exact_product(tall.conj().mT, tall))[1][..., ::-1]
    return _by_reflections(exact_product(tall, vectors[..., :rank]))


def leading_vectors(x: Array, rank: int) -> Array:
    """As columns, the first `rank` singular vectors of the longer side. Their signs differ by platform."""
    return in_small_batches(*(functools.partial(way, rank=rank) for way in (_by_svd, _by_gram)))(x)


eigh = in_small_batches(jnp.linalg.eigh)
"""Eigenvalues in ascending order, and eigenvectors."""
orthonormal_basis = in_small_batches(_by_reflections, _by_cholesky)
"""The Q of a QR decomposition. The signs of its columns differ by platform."""
singular_values = in_small_batches(jnp.linalg.svdvals)
