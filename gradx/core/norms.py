"""Euclidean norms that neither overflow nor underflow, and the test for non-finite entries."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.grouping import LARGE, joined
from gradx.core.numerics import abs_square, divide, nan_unless_finite, sqrt
from gradx.core.sharding import Axes, share, split_axes, varying
from gradx.core.types import Array
from gradx.core.xla import add_up, by_platform, opaque

_SHORTEST_ROW = 256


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
    across = split_axes(x, across)
    # For the two passes of `norm`, an accelerator would write `x` out.
    length = by_platform(
        x,
        cpu=lambda x: norm(x, across=across),
        accelerator=lambda x: _global_norm([x], across, _norm_at_once),
    )
    return length * max(x.size * jax.lax.axis_size(across), 1) ** -0.5


def global_norm(leaves: Sequence[Array | None], across: Axes = ()) -> Array:
    """The norm of all entries of all leaves, which must be of 32 bits or more."""
    present = [leaf for leaf in leaves if leaf is not None]
    if not present:
        return jnp.zeros((), jnp.float32)
    dtype = jnp.finfo(jnp.result_type(*present)).dtype
    wide = [leaf.astype(jnp.promote_types(leaf.dtype, dtype)) for leaf in present]
    return _global_norm(wide if across else joined(wide), across, _norm_by_platform)


def total_over(parts: Iterable[Array], leaves: Sequence[Array], across: Axes) -> Array:
    """The sum of one number for each leaf, over all shards."""
    if not across:
        return add_up(parts)
    return jax.lax.psum(
        add_up(part * share(leaf, across) for part, leaf in zip(parts, leaves, strict=True)), across
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
@functools.partial(jax.jit, static_argnums=(1, 2))
def _global_norm(leaves: list[Array], across: Axes, form: Callable[..., Array]) -> Array:
    return form(leaves, across)


def _norm_by_platform(leaves: list[Array], across: Axes) -> Array:
    return by_platform(
        leaves,
        cpu=functools.partial(_norm_in_turns, across=across),
        accelerator=functools.partial(_norm_at_once, across=across),
    )


def _shift(dtype: Any) -> tuple[float, float]:
    """A factor that brings a sum of squares back into range, and the smallest sum that is accurate without it."""
    exponent = jnp.finfo(dtype).maxexp
    return 2.0 ** (exponent * 5 // 8), 2.0 ** (-exponent * 9 // 16)


def _on_three_scales(leaves: Sequence[Array], across: Axes) -> Array:
    """The sums of the squares of entries that are scaled down, left as they are, and scaled up, from one pass."""
    info = jnp.finfo(leaves[0].dtype)
    shift, _ = _shift(info.dtype)
    on_mesh = across or any(jax.typeof(leaf).sharding.mesh.size > 1 for leaf in leaves)

    def sums(leaf: Array) -> Array:
        # A whole leaf's sum is two kernels. Its rows' sums are one, and those of all leaves are then added together.
        long = (axis for axis in reversed(range(leaf.ndim)) if math.prod(leaf.shape[axis:]) >= _SHORTEST_ROW)
        axes = range(0 if on_mesh else next(long, 0), leaf.ndim)
        # The minimum keeps XLA from moving a factor outside its square. A barrier would write the leaf out.
        scaled = (jnp.minimum(jnp.abs(leaf * scale), info.max) for scale in (1 / shift, 1.0, shift))
        return jnp.stack([jnp.sum(jnp.square(x), axes).ravel() for x in scaled])

    parts = list(map(sums, leaves))
    if on_mesh:
        return total_over((part[:, 0] for part in parts), leaves, across)
    return jnp.sum(opaque(jnp.concatenate(parts, 1)) if len(parts) > 1 else parts[0], 1)


def _norm_at_once(leaves: list[Array], across: Axes) -> Array:
    """Sum the squares on three scales in one pass, and take the sum that is in range. A loop would visit the host."""
    shift, smallest_accurate = _shift(leaves[0].dtype)
    huge, plain, tiny = _on_three_scales(leaves, across)
    small = jnp.where(plain < smallest_accurate, jnp.sqrt(tiny) / shift, jnp.sqrt(plain))
    return jnp.where(plain > jnp.finfo(plain.dtype).max, jnp.sqrt(huge) * shift, small)


def _norm_in_turns(leaves: list[Array], across: Axes) -> Array:
    """Sum the squares once, and again on a shifted scale only if that sum left the safe range.

    A loop rather than a `cond`: the pass is compiled once, and under `vmap` it repeats only if some lane
    needs it.
    """
    info = jnp.finfo(leaves[0].dtype)
    shift, smallest_accurate = _shift(info.dtype)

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
        total = total_over(map(_scaled_squares, leaves, (own[copy] for copy in copies)), leaves, across)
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
    across: Axes, form: Any, primals: tuple[list[Array]], tangents: tuple[list[Array]]
) -> tuple[Array, Array]:
    result = _global_norm(*primals, across, form)
    pairs = zip(primals[0], tangents[0], strict=True)
    slopes = (jnp.sum((divide(leaf, result).conj() * tangent).real) for leaf, tangent in pairs)
    return result, total_over(slopes, primals[0], across)


def all_finite(leaves: Sequence[Array | None], across: Axes = ()) -> Array:
    """Whether no leaf holds a NaN or an infinity."""

    def by_sums(leaves: list[Array]) -> Array:
        # A sum is four times as fast as `isfinite(x).all()`, and needs no temporary.
        sums = [jnp.sum(nan_unless_finite(leaf)).astype(jnp.float32) for leaf in leaves]
        return jnp.isfinite(jax.lax.psum(add_up(sums), across))

    def by_squares(leaves: list[Array]) -> Array:
        # No finite entries overflow on this scale, and XLA shares the sum with a global norm of the same leaves.
        wide = [leaf.astype(jnp.promote_types(leaf.dtype, dtype)) for leaf in leaves]
        return jnp.isfinite(_on_three_scales(wide, across)[0])

    if not (present := joined(leaves)):
        return jnp.ones((), bool)
    dtype = jnp.result_type(jnp.float32, *(jnp.finfo(leaf.dtype).dtype for leaf in present))
    return by_platform(present, cpu=by_sums, accelerator=by_squares)
