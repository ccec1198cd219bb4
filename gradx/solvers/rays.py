"""The last part of the test of convergence: values along a few rays, where curvature cannot decide.

Without curvature, a redundant parameter looks like a saddle, an inflection or the tail of `exp`. Values tell
them apart. At a minimum the function rises both ways along a line, or neither. Elsewhere it falls, or it rises
one way and stays level the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array
from gradx.solvers.curvature import Curvature, scatter
from gradx.solvers.problem import Problem, Sample
from gradx.solvers.vectors import maxima

# Rays go both ways along four lines. The first is too short to show anything but rounding. Then come Newton's
# step, the softest direction, and the variables that have no curvature.
_RAYS = np.arange(8, dtype=np.int32)
_SHORT, _BLANK = _RAYS < 2, _RAYS >= 6


class _Rays(NamedTuple):
    distance: Array  # In units of the variables' sizes.
    change: Array  # 1 where the value rose, -1 where it fell, and 0 while it is level.
    blocked: Array  # Whether the ray has met a bound, or left the function's domain.
    jitter: Array
    evaluations: Array


def look_around(
    problem: Problem, at: Sample, seen: Curvature, size: Array, slack: Array, wanted: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Look for changes of more than `slack`, if that is `wanted`.

    Returns whether the point is on a plateau, whether a lower value was found, the step toward it, the jitter of
    the value under rounding, and the evaluations made.
    """
    free, way, signs, tiny = (
        ~problem.held(at),
        at.x - problem.start,
        scatter(size),
        jnp.finfo(size.dtype).tiny,
    )
    onward = jnp.where(
        jnp.abs(at.value) < tiny / problem.eps, way, seen.newton
    )  # Underflow spoils curvature.
    blank = jnp.where(seen.blank, jnp.where(way != 0, way, size * signs), 0)
    lines = jnp.where(free, jnp.stack([at.x * signs, onward, seen.softest, blank]), 0)
    lines /= jnp.maximum(jnp.max(jnp.abs(lines / size), axis=1, keepdims=True), tiny)
    bends = jnp.sum(jnp.where(seen.blank, 0, lines * seen.stiffness) ** 2, axis=1).repeat(2)
    end = np.where(_SHORT, 100 * problem.eps, 1e3).astype(size.dtype)

    def unfinished(rays: _Rays) -> Array:
        return (rays.change == 0) & (rays.distance < end)

    def farther(rays: _Rays) -> _Rays:
        # A variable that has left no trace in the curvature may matter only in a narrow window far away.
        fine = (rays.distance > 0.02) & ((rays.distance < 1) | _BLANK)
        index = jnp.min(jnp.where(unfinished(rays), _RAYS, 7))
        distance = jnp.where(index == _RAYS, rays.distance * jnp.where(fine, 1.3, 4), rays.distance)
        point = problem.clip(aim := at.x + distance[index] * (1 - 2 * (index % 2)) * lines[index // 2])
        rise, bend = problem.function(point) - at.value, bends * distance * distance
        level = slack + rays.jitter + seen.noise * bend
        change = jnp.where(rise < -level, -1, (rise > level).astype(jnp.int32))
        blocked = jnp.isnan(rise) | (problem.bounds is not None and (point != aim).any())
        wobble = jnp.where((index < 2) & jnp.isfinite(rise), 4 * (jnp.abs(rise) - 4 * bend[index]), 0)
        return _Rays(
            distance,
            jnp.where((index == _RAYS) & ~_SHORT, change, rays.change),
            rays.blocked | ((index == _RAYS) & blocked),
            jnp.maximum(rays.jitter, wobble),
            rays.evaluations + 1,
        )

    first = jnp.where(_SHORT, end / 10, jnp.minimum(8 * jnp.sqrt(slack) / jnp.sqrt(bends), 2.5e-4))
    first = jnp.where(wanted & (lines != 0).any(1).repeat(2) & (first > 0), first, jnp.inf)
    rays = _Rays(first, 0 * _RAYS, _RAYS < 0, jnp.zeros_like(slack), jnp.int32(0))
    rays = jax.lax.while_loop(lambda rays: unfinished(rays).any(), farther, rays)
    # A bound bends a ray out of a level valley, unless the ray moves only variables without curvature.
    rises = jnp.where((rays.change > 0) & (~rays.blocked | _BLANK), rays.distance, jnp.inf)
    opposite = jnp.where(rays.blocked, 0, rays.distance).reshape(4, 2)[:, ::-1].ravel()
    one_sided, fell = maxima((rises <= 20) & (opposite > 20 * rises), (rays.change < 0) * (_RAYS + 1))
    lost, moved, felt = maxima(seen.blank & free, seen.blank & free & (way != 0), ~seen.blank)
    unused = jnp.isinf(nearest := jnp.minimum(rises[6], rises[7])) & ((felt & ~moved) | (at.value == 0))
    downhill = jnp.maximum(rays.distance[fell - 1], 1) * (2 * (fell % 2) - 1) * lines[(fell - 1) // 2]
    return one_sided | (lost & (nearest > 0.5) & ~unused), fell > 0, downhill, rays.jitter, rays.evaluations
