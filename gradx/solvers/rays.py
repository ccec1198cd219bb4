"""The last part of the test of convergence: values along a few rays, where curvature cannot decide.

Without curvature, a redundant parameter looks like a saddle, an inflection or the tail of `exp`. Values tell
them apart. At a minimum the function rises both ways along a line, or neither. Elsewhere it falls, or it rises
one way and stays level the other.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array
from gradx.solvers.curvature import Curvature, scatter
from gradx.solvers.problem import Problem, Sample
from gradx.solvers.vectors import maxima

# Rays go both ways along four lines. The first is too short to show anything but rounding. Then come Newton's
# step, the softest direction, and the variables that have lost their effect on the value, or never had any.
_RAYS = np.arange(8, dtype=np.int32)
_SHORT, _LOST = _RAYS < 2, _RAYS >= 6


class _Rays(NamedTuple):
    distance: Array  # In units of the variables' sizes.
    change: Any  # 1 where the value rose, -1 where it fell, and 0 while it is level.
    blocked: Any  # Whether the ray has met a bound, or left the function's domain.
    jitter: Array
    cost: Array


def look_around(
    problem: Problem, at: Sample, seen: Curvature, stiffest: Array, size: Array, slack: Array, wanted: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """Look for changes of more than `slack`, if that is `wanted`. `stiffest` is the most each variable has been.

    Returns whether the point is on a plateau, whether a lower value was found, the step toward it, the jitter of
    the value under rounding, and the evaluations made.
    """
    free, way, signs = ~problem.held(at), at.x - problem.start, scatter(size)
    negligible, tiny = (seen.stiffness * size) ** 2 <= slack, jnp.finfo(size.dtype).tiny
    remote = negligible | (jnp.abs(at.x) > 1e3 * problem.typical)
    faded = (seen.stiffness < problem.eps**0.5 * stiffest) & remote
    # Near underflow, the curvature means nothing.
    faded |= negligible & (seen.stiffness < (tiny / problem.eps) ** 0.5)
    lost, used = free & (seen.blank | faded), stiffest > 0
    onward = jnp.where(jnp.abs(at.value) < tiny / problem.eps, way, seen.newton)
    astray = jnp.where(lost, jnp.where(way != 0, way, size * signs), 0)
    lines = jnp.where(free, jnp.stack([at.x * signs, onward, seen.softest, astray]), 0)
    lines /= jnp.maximum(jnp.max(jnp.abs(lines / size), axis=1, keepdims=True), tiny)
    bends = jnp.sum(jnp.where(lost, 0, lines * seen.stiffness) ** 2, axis=1).repeat(2)
    end = np.where(_SHORT, 100 * problem.eps, 1e3).astype(size.dtype)

    def unfinished(rays: _Rays) -> Array:
        return (rays.change == 0) & (rays.distance < end)

    def farther(rays: _Rays) -> _Rays:
        ours = (index := jnp.min(jnp.where(unfinished(rays), _RAYS, 7))) == _RAYS
        # A lost variable may matter only in a narrow window far away.
        growth = jnp.where((rays.distance > 0.02) & ((rays.distance < 1) | _LOST), 1.3, 4)
        distance = jnp.where(ours, rays.distance * growth, rays.distance)
        point = problem.clip(aim := at.x + distance[index] * (1 - 2 * (index % 2)) * lines[index // 2])
        rise, bend = problem.function(point) - at.value, bends * distance * distance
        level = slack + rays.jitter + seen.noise * bend
        change = jnp.where(ours & ~_SHORT, jnp.where(rise < -level, -1, jnp.int32(rise > level)), rays.change)
        blocked = ours & (jnp.isnan(rise) | (problem.bounds is not None and (point != aim).any()))
        wobble = jnp.where((index < 2) & jnp.isfinite(rise), 4 * (jnp.abs(rise) - 4 * bend[index]), 0)
        jitter = jnp.maximum(rays.jitter, wobble)
        return _Rays(distance, change, rays.blocked | blocked, jitter, rays.cost + 1)

    first = jnp.where(_SHORT, end / 10, jnp.minimum(8 * jnp.sqrt(slack) / jnp.sqrt(bends), 2.5e-4))
    first = jnp.where(wanted & (lines != 0).any(1).repeat(2) & (first > 0), first, jnp.inf)
    rays = _Rays(first, 0 * _RAYS, _RAYS < 0, jnp.zeros_like(slack), jnp.int32(0))
    rays = jax.lax.while_loop(lambda rays: unfinished(rays).any(), farther, rays)
    # A bound bends a ray out of a level valley, unless the ray moves only lost variables.
    rises = jnp.where((rays.change > 0) & (~rays.blocked | _LOST), rays.distance, jnp.inf)
    opposite = jnp.where(rays.blocked, 0, rays.distance).reshape(4, 2)[:, ::-1].ravel()
    one_sided, fell = maxima((rises <= 20) & (opposite > 20 * rises), (rays.change < 0) * (_RAYS + 1))
    some, once_used, vanished, others = maxima(lost, lost & used, lost & used & seen.blank, ~lost)
    # Lost variables pass in a flat hollow, as that of x⁴, or if the function has never depended on them.
    nearest, zero = jnp.minimum(rises[6], rises[7]), at.value == 0
    hollow = seen.convex & (nearest <= 0.5) & (jnp.maximum(opposite[6], opposite[7]) <= 0.5)
    passes = (hollow & (zero | ~vanished)) | (jnp.isinf(nearest) & (zero | (others & ~once_used)))
    downhill = jnp.maximum(rays.distance[fell - 1], 1) * (2 * (fell % 2) - 1) * lines[(fell - 1) // 2]
    # Straight rays leave a curved valley on both sides, and so cannot show that it is level one way.
    curved = jnp.isfinite(rises[4]) & jnp.isfinite(rises[5])
    plateau = one_sided | (some & ~passes) | (curved & seen.ran_off)
    return plateau, fell > 0, downhill, rays.jitter, rays.cost
