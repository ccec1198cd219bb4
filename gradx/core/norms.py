"""Euclidean norms that neither overflow nor underflow, and the test for non-finite entries."""

import collections
import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from gradx.core.grouping import LARGE, joined
from gradx.core.numerics import abs_square, divide, nan_unless_finite, sqrt
from gradx.core.sharding import Axes, share, split_axes, varying
from gradx.core.types import Array
from gradx.core.xla import add_up, opaque


def norm(
    x: Array, axis: int | Sequence[int] | None = None, keepdims: bool = False, across: Axes = ()
) -> Array:
    """The norm of one array, or of its slices along `axis`. Its other shards may lie `across` mapped axes."""
    info, x, across = jnp.finfo(x.dtype), opaque(x), split_axes(x, across)
    magnitude = jax.lax.psum(jnp.sum(jnp.abs(jax.lax.stop_gradient(x)), axis, keepdims=True), across)
    unit = jnp.clip(magnitude, info.tiny * 2**8, 2**-8 / info.tiny)
    result = unit * sqrt(jax.lax.psum(jnp.sum(abs_square(x * (1 / unit)), axis, keepdims=True), across))
    return result if keepdims else jnp.squeeze(result, axis)


def rms(x: Array, across: Axes = ()) -> Array:
    """The root mean square of an array's entries, and 0 if it has none."""
    return norm(x, across=across) * max(x.size * jax.lax.axis_size(split_axes(x, across)), 1) ** -0.5


def global_norm(leaves: Sequence[Array | None], across: Axes = ()) -> Array:
    """The norm of all entries of all leaves, which must be of 32 bits or more."""
    present = [leaf for leaf in leaves if leaf is not None]
    if not present:
        return jnp.zeros((), jnp.float32)
    dtype = jnp.finfo(jnp.result_type(*present)).dtype
    wide = [leaf.astype(jnp.promote_types(leaf.dtype, dtype)) for leaf in present]
    return _global_norm(wide if across else joined(wide), across)


def _total(parts: Iterable[Array], leaves: Sequence[Array], across: Axes) -> Array:
    """The sum of one number for each leaf, over all shards."""
    if not across:
        return add_up(parts)
    return jax.lax.psum(
        add_up(part * share(leaf, across) for part, leaf in zip(parts, leaves, strict=True)), across
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _global_norm(leaves: list[Array], across: Axes) -> Array:
    """Sum the squares once, and again on a shifted scale only if that sum left the safe range.

    A loop rather than a `cond`: the pass is compiled once, and under `vmap` it repeats only if some lane
    needs it.
    """
    info = jnp.finfo(leaves[0].dtype)
    shift, smallest_accurate = 2.0 ** (info.maxexp * 5 // 8), 2.0 ** (-info.maxexp * 9 // 16)

    # Leaves of one shape would share a broadcast scale, which XLA then writes out in full. So large ones
    # each read their own copy of it.
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    copies = []
    for leaf in leaves:
        copies.append(seen[leaf.shape])
        seen[leaf.shape] += leaf.size >= LARGE

    def sum_squares(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scales = loop[1]
        own = jnp.unstack(scales)
        total = _total(map(_scaled_squares, leaves, (own[copy] for copy in copies)), leaves, across)
        rescale = jnp.where(total > info.max, 1 / shift, jnp.where(total < smallest_accurate, shift, 1))
        again = (own[0] == 1) & (rescale != 1)
        return again, jnp.where(again, rescale.astype(info.dtype), scales), total

    # Inside `shard_map`, the loop's values must vary along the same axes from the start.
    differing = frozenset().union(*map(varying, leaves)) - set(across)
    one = jax.lax.pcast(jnp.ones((), info.dtype), tuple(differing), to="varying")
    first = one == 1, jnp.broadcast_to(one, (max(copies) + 1,)), one
    _, scales, total = jax.lax.while_loop(lambda loop: loop[0], sum_squares, first)
    return jnp.sqrt(total) / scales[0]


@jax.jit
def _scaled_squares(leaf: Array, scale: Array) -> Array:
    return jnp.sum(abs_square(opaque(leaf) * scale))


@_global_norm.defjvp
def _global_norm_jvp(
    across: Axes, primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Array, Array]:
    result = _global_norm(*primals, across)
    pairs = zip(primals[0], tangents[0], strict=True)
    slopes = (jnp.sum((divide(leaf, result).conj() * tangent).real) for leaf, tangent in pairs)
    return result, _total(slopes, primals[0], across)


def all_finite(leaves: Sequence[Array | None], across: Axes = ()) -> Array:
    """Whether no leaf holds a NaN or an infinity."""
    # A sum is four times as fast as `isfinite(x).all()`, and needs no temporary.
    sums = [jnp.sum(nan_unless_finite(leaf)).astype(jnp.float32) for leaf in joined(leaves)]
    return jnp.isfinite(jax.lax.psum(add_up(sums), across))
