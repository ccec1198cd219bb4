"""Clipping each example's gradient by itself, so that none can move their sum by more than a limit."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.boundary import lenient_promotion
from gradx.core.grouping import LARGE
from gradx.core.norms import global_norm, norm
from gradx.core.numerics import abs_square, divide, sqrt
from gradx.core.sharding import resharded
from gradx.core.shortcuts import with_shortcut
from gradx.core.types import Array
from gradx.core.xla import add_up, by_platform, opaque

HOW_TO_TAKE = "Take them with jax.vmap(jax.grad(loss), (None, 0))(params, batch)."
_LONG = 1024

Groups = list[list[Array]]


def count_examples(asker: str, leaves: list[Any]) -> int:
    lengths = {jnp.shape(leaf)[:1] for leaf in leaves}
    if len(lengths) != 1 or () in lengths:
        raise ValueError(
            f"{asker}: the leaves of the gradients must share a first axis of examples, but their shapes begin "
            f"{sorted(lengths)}. {HOW_TO_TAKE}"
        )
    return lengths.pop()[0]


def clipped_sums(groups: Groups, limits: list[Array]) -> tuple[Groups, list[Array]]:
    """For each group of leaves that share a limit, their sums in 32 bits or more, and how many were clipped."""
    with lenient_promotion():
        if any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in jax.tree.leaves(groups)):
            return _as_they_are(groups, limits)
        return by_platform(groups, limits, cpu=_as_rows, accelerator=_as_they_are)


def _as_they_are(groups: Groups, limits: list[Array]) -> tuple[Groups, list[Array]]:
    return _clip(groups, _norms(groups), limits, _sum_at_once)


def _as_rows(groups: Groups, limits: list[Array]) -> tuple[Groups, list[Array]]:
    # Without the barrier, a CPU would compute the gradients again in another layout for each reader.
    rows = jax.tree.map(lambda leaf: opaque(leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))), groups)

    if sum(leaf.size for leaf in jax.tree.leaves(rows)) < LARGE:  # Kernels then cost more than their work.
        sizes = [norm(jnp.concatenate(list(map(_wide, group)), 1), 1) for group in rows]
    else:
        sizes = _norms_in_one_pass(rows, limits)
    sums, clipped = _clip(rows, sizes, limits, _sum_of_rows)
    return jax.tree.map(lambda total, leaf: total.reshape(leaf.shape[1:]), sums, groups), clipped


def _clip(
    groups: Groups, norms: list[Array], limits: list[Array], weighted_sum: Any
) -> tuple[Groups, list[Array]]:
    sums, clipped = [], []
    for group, sizes, limit in zip(groups, norms, limits, strict=True):
        limit, finite = limit.astype(sizes.dtype), jnp.isfinite(sizes)
        # A subnormal factor would have too few digits to keep the bound.
        kept = finite & (limit >= sizes * jnp.finfo(jnp.float32).tiny)
        over = kept & (sizes > limit)
        factors = divide(jnp.where(over, limit, kept), jnp.where(over, sizes, 1))
        sums.append([weighted_sum(factors, leaf) for leaf in group])
        clipped.append(jnp.sum(~finite | (sizes > limit)))
    return sums, clipped


def _norms(groups: Groups) -> list[Array]:
    def of_group(leaves: list[Array]) -> Array:
        like = jnp.sum(leaves[0], range(1, leaves[0].ndim))
        return resharded(jax.vmap(global_norm), like, leaves)

    return [of_group(list(map(_wide, group))) for group in groups]


def _norms_in_one_pass(rows: Groups, limits: list[Array]) -> list[Array]:
    """Only examples whose squares are out of range get the careful norm, so that none changes another's rounding."""
    plain = [sqrt(add_up(jnp.sum(abs_square(_wide(leaf)), 1) for leaf in group)) for group in rows]
    # Below such a limit, squares that underflow would matter.
    is_safe = [jnp.isfinite(sizes) & (limit > 1e-10) for sizes, limit in zip(plain, limits, strict=True)]
    careful = with_shortcut(lambda _: (jnp.stack(is_safe).all(), lambda: plain), _norms, rows)
    return list(map(jnp.where, is_safe, plain, careful))


def _kept(factors: Array, leaf: Array) -> Array:
    """`leaf` without the examples whose factor is 0, since multiplying by that would leave a NaN."""
    return jnp.where(jnp.expand_dims(factors, range(factors.ndim, leaf.ndim)) == 0, 0, _wide(leaf))


def _sum_at_once(factors: Array, leaf: Array) -> Array:
    leaf = _kept(factors, leaf)
    return jnp.sum(jnp.expand_dims(factors, range(1, leaf.ndim)).astype(leaf.dtype) * leaf, 0)


@jax.jit
def _sum_of_rows(factors: Array, rows: Array) -> Array:
    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return total + pair[0] * _kept(*pair), None

    wide = _wide(rows)
    factors = factors.astype(wide.dtype)
    if rows.shape[1] < _LONG:
        return factors @ _kept(factors, rows)
    # That product would write out a copy of all the examples.
    return jax.lax.scan(add, jnp.zeros_like(factors @ wide), (factors, rows))[0]


def _wide(leaf: Array) -> Array:
    return precision.widen(leaf if precision.is_float(leaf) else leaf.astype(float))
