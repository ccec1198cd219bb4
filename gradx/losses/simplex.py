"""The nearest point of a simplex, which the sparsemax loss and the projections share."""

import jax
import jax.numpy as jnp
from jax import Array

from gradx.core.xla import by_platform


def onto_simplex(rows: Array, scale: Array) -> Array:
    """`max(rows - level, 0)`, at the level where that sums to `scale` along the last axis."""
    peak = jnp.max(jax.lax.stop_gradient(rows), -1, keepdims=True)
    # Entries that dwarf `scale` would round it away, so measure them from their peak.
    origin = jnp.where(jnp.abs(peak) > 2 * scale, peak, 0)
    rows = jnp.where(jnp.isinf(peak) & (rows == peak), 0, rows - origin)
    peak = jnp.where(origin == 0, peak, 0)

    fixed_rows, fixed_scale = jax.lax.stop_gradient((rows, scale))
    # JAX refuses to sort along an axis that is explicitly split.
    in_one_go = _level_by_passes if jax.typeof(rows).sharding.spec[-1] else _level_by_sorting
    level = by_platform(fixed_rows, peak, fixed_scale, cpu=_level_by_passes, accelerator=in_one_go)
    kept = _above(level, fixed_rows, peak)
    # Measured from the least kept entry the level is small, so its rounding does not add up.
    rows -= jnp.min(jnp.where(kept, fixed_rows, peak), -1, keepdims=True)
    excess = rows - _level_for(kept, rows, scale)
    return jnp.where(~kept | (excess < 0), 0, excess)


def _above(level: Array, rows: Array, peak: Array) -> Array:
    return ~((rows <= level) & (rows < peak))  # Keeps the peak, and NaN.


def _level_for(kept: Array, rows: Array, scale: Array) -> Array:
    total = jnp.sum(jnp.where(kept, rows, 0), -1, keepdims=True)
    return (total - scale) / jnp.sum(kept, -1, rows.dtype, keepdims=True)


def _level_by_passes(rows: Array, peak: Array, scale: Array) -> Array:
    """Michelot's (1986) iteration takes a few passes, which on a CPU is far sooner than a sort."""

    def raise_level(levels: tuple[Array, Array]) -> tuple[Array, Array]:
        level = jnp.fmax(*levels)
        return level, _level_for(_above(level, rows, peak), rows, scale)

    start = raise_level((peak - scale,) * 2)
    return jax.lax.while_loop(lambda levels: jnp.any(levels[1] > levels[0]), raise_level, start)[0]


def _level_by_sorting(rows: Array, peak: Array, scale: Array) -> Array:
    """The highest of the levels that the k largest entries give. A loop would visit the host at each pass."""
    totals = jax.lax.cumsum(jnp.sort(rows, stable=False), rows.ndim - 1, reverse=True)
    counts = rows.shape[-1] - jax.lax.broadcasted_iota(int, rows.shape, rows.ndim - 1)
    return jnp.max((totals - scale) / counts.astype(rows.dtype), -1, keepdims=True)
