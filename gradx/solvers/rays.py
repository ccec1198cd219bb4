"""The last part of the test of convergence: values along a few rays, where curvature cannot decide.

Without curvature, a redundant parameter looks like a saddle, an inflection or the tail of `exp`. Values tell
them apart. At a minimum the function rises both ways along a line, or neither. Elsewhere it falls, or it rises
one way and stays level the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.numerics import divide
from gradx.core.types import Array
from gradx.solvers.curvature import Curvature, scatter
from gradx.solvers.problem import Problem, Sample


class _Ray(NamedTuple):
    distance: Array  # In units of the variables' sizes.
    change: Array  # 1 if the value rose there, -1 if it fell, and 0 while it is level.
    blocked: Array  # Whether the ray has met a bound, or left the function's domain.
    evaluations: Array


def look_around(
    problem: Problem, at: Sample, seen: Curvature, size: Array, rounding: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    """Whether the point lies on a plateau, a step to a value lower by `rounding` or else zeros, and the cost."""
    free, way = ~problem.held(at), at.x - problem.start
    lost = seen.blank & free
    moved = (lost & (way != 0)).any()
    astray = jnp.where(lost, jnp.where(moved, way, size * scatter(size)), 0)
    lines = jnp.where(free, jnp.stack([seen.newton, seen.softest, astray]), 0)
    lines = divide(lines, jnp.max(jnp.abs(lines / size), axis=1, keepdims=True))
    lengths = jnp.max(jnp.abs(jnp.where(lost, 0, lines * seen.stiffness)), axis=1)

    def follow(index: Array) -> _Ray:
        line, length = jnp.where(index % 2, -1, 1) * lines[index // 2], lengths[index // 2]
        # A variable that has left no trace in the curvature may matter only in a narrow window far away.
        growth, end = jnp.where(index < 4, 4.0, 1.25), jnp.where(index < 4, 64, 1e4)

        def farther(ray: _Ray) -> _Ray:
            distance = ray.distance * growth
            point = problem.clip(aim := at.x + distance * line)
            rise = problem.function(point) - at.value
            rose = rise > rounding + 16 * seen.noise * jnp.sum(jnp.where(lost, 0, distance * line * seen.stiffness) ** 2)
            change = jnp.where(rise < -rounding, -1, rose.astype(jnp.int32))
            blocked = ray.blocked | jnp.isnan(rise) | (problem.bounds is not None and (point != aim).any())
            return _Ray(distance, change, blocked, ray.evaluations + 1)

        first = jnp.minimum(25 * jnp.sqrt(rounding) / length, 2.5e-4)
        first = jnp.where(wanted & (line != 0).any() & (first > 0), first, jnp.inf)
        begun = _Ray(first, jnp.int32(0), jnp.zeros((), bool), jnp.int32(0))
        return jax.lax.while_loop(lambda ray: (ray.change == 0) & (ray.distance < end), farther, begun)

    rays = jax.lax.map(follow, jnp.arange(6))
    # A bound bends a ray out of a level valley, unless the ray moves only variables without curvature.
    counts = (rays.change > 0) & (~rays.blocked | (jnp.arange(6) >= 4))
    rises = jnp.where(counts, rays.distance, jnp.inf).reshape(3, 2)
    level = jnp.where(rays.blocked, 0, rays.distance).reshape(3, 2)
    one_sided = ((rises <= 4) & (level[:, ::-1] > 20 * rises)).any()
    unused = jnp.isinf(rises[2]).all() & ((~moved & ~lost.all()) | (at.value == 0))
    plateau = one_sided | (lost.any() & (rises[2] > 0.5).all() & ~unused)
    best = jnp.argmin(rays.change)
    downhill = jnp.where(best % 2, -1, 1) * jnp.maximum(rays.distance[best], 1) * lines[best // 2]
    return plateau, jnp.where(rays.change[best] < 0, downhill, 0), rays.evaluations.sum()
