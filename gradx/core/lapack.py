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

from gradx.core.types import Array
from gradx.core.xla import by_platform

# jaxlib splits above 200,000 operations, and a decomposition counts as some tens of n³.
MOST_WORK = 200_000 // 32
CAN_HANG = jax.__version_info__ < (0, 12, 2)
"""Whether this JAX is older than the first that was seen not to."""


def in_small_batches(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for matrices with any leading axes in common. Its results must have those axes too."""

    @jax.custom_batching.custom_vmap
    def in_turn(*matrices: Array) -> Any:
        lead, longest = matrices[0].shape[:-2], max(max(x.shape[-2:]) for x in matrices)
        count, most = math.prod(lead), max(1, MOST_WORK // max(longest, 1) ** 3)
        if count <= most:
            return function(*matrices)
        rows = [x.reshape(count, *x.shape[-2:]) for x in matrices]
        results = jax.lax.map(lambda row: function(*row), rows, batch_size=most if most > 1 else None)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), results)

    @in_turn.def_vmap
    def _(size: int, batched: Any, *matrices: Array) -> tuple[Any, Any]:
        pairs = zip(matrices, batched, strict=True)
        results = in_turn(*(x if mapped else jnp.broadcast_to(x, (size, *x.shape)) for x, mapped in pairs))
        return results, jax.tree.map(lambda _: True, results)

    @jax.custom_jvp
    def anywhere(*matrices: Array) -> Any:
        return by_platform(*matrices, cpu=in_turn, accelerator=function)

    anywhere.defjvp(functools.partial(jax.jvp, function))
    return anywhere


eigh = in_small_batches(jnp.linalg.eigh)
"""Eigenvalues in ascending order, and eigenvectors."""
orthonormal_basis = in_small_batches(lambda x: jnp.linalg.qr(x)[0])
singular_values = in_small_batches(jnp.linalg.svdvals)
