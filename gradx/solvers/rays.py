"""The last part of the test of convergence: values along a few rays, where curvature cannot decide.

Without curvature, a redundant parameter looks like a saddle, an inflection or the tail of `exp`. Values tell
them apart. At a minimum the function rises both ways along a line, or neither. Elsewhere it falls, or it rises
one way and stays level the other.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.numerics import divide
from gradx.core.types import Array
from gradx.solvers.curvature import Curvature, scatter
from gradx.solvers.problem import Problem, Sample


class _Ray(NamedTuple):
    distance: Array
    change: Array  # 1 if the value rose there, -1 if it fell, and 0 while it is level.
    blocked: Array  # Whether the ray has met a bound, or left the function's domain.
    jitter: Array
    evaluations: Array


def look_around(
    problem: Problem, at: Sample, seen: Curvature, size: Array, slack: Array, wanted: Array
) -> tuple[Array, Array, Array, Array]:
    """Look for changes of more than `slack`, if that is `wanted`.

    Returns whether the point is on a plateau, a step to a lower value or else zeros, the jitter of the value
    under rounding, and the evaluations made.
    """
    free, way, dtype = ~problem.held(at), at.x - problem.start, at.x.dtype
    lost, signs = seen.blank & free, scatter(size)
    moved = (lost & (way != 0)).any()
    # Near underflow the curvature means nothing.
    onward = jnp.where(jnp.abs(at.value) < jnp.finfo(dtype).tiny / problem.eps, way, seen.newton)
    lines = [at.x * signs, onward, seen.softest, jnp.where(lost, jnp.where(moved, way, size * signs), 0)]
    lines = jnp.where(free, jnp.stack(lines), 0)

    def follow(last: _Ray, index: Array) -> tuple[_Ray, _Ray]:
        kind, jitters = index // 2, index < 2  # The first line is too short to show anything but rounding.
        line = divide(lines[kind], jnp.max(jnp.abs(lines[kind] / size))) * (1 - 2 * (index % 2))
        length = jnp.sqrt(jnp.sum(jnp.where(lost, 0, line * seen.stiffness) ** 2))
        end = jnp.where(jitters, 100 * problem.eps, 1e3)

        def farther(ray: _Ray) -> _Ray:
            # A variable that has left no trace in the curvature may matter only in a narrow window far away.
            fine = (ray.distance > 0.02) & ((ray.distance < 1) | (kind == 3))
            distance = ray.distance * jnp.where(fine, 1.3, 4)
            point = problem.clip(aim := at.x + distance * line)
            rise, level = problem.function(point) - at.value, slack + ray.jitter
            bend = (distance * length) ** 2
            change = jnp.where(rise < -level, -1, (rise > level + seen.noise * bend).astype(jnp.int32))
            wobble = 4 * (jnp.abs(rise) - 4 * bend)
            jitter = jnp.where(jitters & jnp.isfinite(wobble), jnp.maximum(ray.jitter, wobble), ray.jitter)
            blocked = ray.blocked | jnp.isnan(rise) | (problem.bounds is not None and (point != aim).any())
            return _Ray(distance, jnp.where(jitters, 0, change), blocked, jitter, ray.evaluations + 1)

        first = jnp.where(jitters, end / 10, jnp.minimum(8 * jnp.sqrt(slack + last.jitter) / length, 2.5e-4))
        first = jnp.where(wanted & (line != 0).any() & (first > 0), first, jnp.inf)
        ray = _Ray(first, unseen.change, unseen.blocked, last.jitter, last.evaluations)
        return (jax.lax.while_loop(lambda ray: (ray.change == 0) & (ray.distance < end), farther, ray),) * 2

    unseen = _Ray(jnp.zeros((), dtype), jnp.int32(0), jnp.zeros((), bool), jnp.zeros((), dtype), jnp.int32(0))
    last, rays = jax.lax.scan(follow, unseen, jnp.arange(8, dtype=jnp.int32))
    # A bound bends a ray out of a level valley, unless the ray moves only variables without curvature.
    counts = (rays.change > 0) & (~rays.blocked | (np.arange(8) >= 6))
    rises = jnp.where(counts, rays.distance, jnp.inf).reshape(4, 2)
    level = jnp.where(rays.blocked, 0, rays.distance).reshape(4, 2)
    one_sided = ((rises <= 20) & (level[:, ::-1] > 20 * rises)).any()
    unused = jnp.isinf(rises[3]).all() & ((~moved & ~lost.all()) | (at.value == 0))
    plateau = one_sided | (lost.any() & (rises[3] > 0.5).all() & ~unused)
    best = jnp.argmin(rays.change)
    line = divide(lines[best // 2], jnp.max(jnp.abs(lines[best // 2] / size))) * (1 - 2 * (best % 2))
    downhill = jnp.where(rays.change[best] < 0, jnp.maximum(rays.distance[best], 1) * line, 0)
    import os
    if os.environ.get("DBG"): jax.debug.print("w {} f {} slack {} jit {} d {} c {} b {} lost {} prod {}", wanted, at.value, slack, last.jitter, rays.distance, rays.change, rays.blocked, lost.sum(), seen.products)
    return plateau, downhill, last.jitter, last.evaluations
