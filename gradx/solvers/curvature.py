"""What the true curvature at one point says: how far the minimum is, and which way the function is flattest.

Each variable is first scaled so that its curvature is about 1, which makes the answers independent of units.
Both are then linear solves with the Hessian: from its eigenvectors if it is small, or else by conjugate gradients.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from gradx.core import lapack
from gradx.core.numerics import divide
from gradx.core.types import Array
from gradx.solvers.problem import Problem, Product, Sample, hessian, largest
from gradx.solvers.secants import inner, times
from gradx.solvers.vectors import sums

DENSE_UP_TO = 300
_SWEEP, _PROBES, _MOST_PRODUCTS = 4, 20, 5000
# The jobs of a large problem that follow its probes.
_NEWTON, _SOFTEST, _LAST_TURN = _PROBES, _PROBES + 1, _PROBES + 9


class Curvature(NamedTuple):
    """The Hessian at a point, as far as the solvers need it."""

    stiffness: Array  # The scale on which each variable's curvature is about 1.
    blank: Array  # The variables that have no curvature at all.
    newton: Array  # The step to the quadratic model's minimum, with negative curvature taken as positive.
    softest: Array  # A direction of negative curvature, or else the flattest part of the way from the start.
    convex: Any
    ran_off: Any  # Whether a small problem has gone far from its start along flat directions.
    finite: Any
    noise: Any  # The scaled curvature that rounding hides.
    root: Array | None  # For a small problem, a matrix R such that R Rᵀ is the inverse Hessian.
    products: Any


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues in ascending order, and eigenvectors. Up to 2 by 2 it is one rotation, and needs no LAPACK."""
    if len(matrix) == 1:
        return matrix[0], jnp.ones_like(matrix)
    if len(matrix) > 2:
        return tuple(lapack.eigh(matrix))
    mean, gap, coupling = (matrix[0, 0] + matrix[1, 1]) / 2, (matrix[0, 0] - matrix[1, 1]) / 2, matrix[0, 1]
    spread = jnp.hypot(gap, coupling)
    # The larger eigenvalue's vector, in whichever of its two forms does not cancel.
    slant = divide(coupling, spread + jnp.abs(gap))
    a, b = jnp.where(gap >= 0, 1, slant), jnp.where(gap >= 0, slant, 1)
    return jnp.stack([mean - spread, mean + spread]), jnp.array([[-b, a], [a, b]]) / jnp.hypot(a, b)


def scatter(like: Array, seed: Any = 0) -> Array:
    """Irregular numbers of either sign and of sizes from 1/2 to 1. `jax.random` takes far longer to compile."""
    bits = jnp.arange(1, like.size + 1, dtype=jnp.uint32) + jnp.asarray(seed, jnp.uint32) * 1_000_003
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * 1_597_334_677
    share = (bits >> 16).astype(like.dtype) / 2**16
    return jnp.where(share < 0.5, share - 1, share)


def scaled_size(at: Sample, seen: Curvature) -> Array:
    """The size of each scaled variable. The largest is the point's extent, whose square is in the value's units."""
    return jnp.where(seen.blank, 0, seen.stiffness * jnp.abs(at.x))


def _slope_scale(problem: Problem, at: Sample) -> Array:
    """The stiffness of a variable without curvature: that at which its slope would move it by its own size."""
    return jnp.sqrt(jnp.where(at.grad == 0, 1, jnp.abs(at.grad))) / jnp.sqrt(problem.size(at.x))


def _way(problem: Problem, at: Sample, stiffness: Array, idle: Array) -> Array:
    """The scaled way from the start, with a little of every direction, apart from the `idle` variables."""
    way = jnp.where(idle, 0, stiffness * (at.x - problem.start))
    way /= jnp.maximum(largest(way), jnp.finfo(way.dtype).tiny)
    return jnp.where(idle, 0, way + 0.02 * scatter(way))


def _ran_off(
    problem: Problem, at: Sample, scale: Array, values: Array, vectors: Array, noise: Array
) -> Array:
    """Whether some variables have grown a hundredfold, together, in a way whose effects on the value cancel.

    A redundant parameter gives no reason to go that way. A valley that levels off at infinity does.
    """
    way = jnp.where((jnp.abs(at.x) > 100 * problem.typical) & (problem.start != 0), scale * at.x, 0)
    parts = times(vectors.T, way) ** 2
    whole, flat, bend = sums(parts, jnp.where(values < noise, parts, 0), values * parts)
    return (flat > 0.9 * whole) & (bend < 0.02 * whole)


def _dense(problem: Problem, at: Sample, product: Product) -> Curvature:
    matrix = jnp.where(finite := jnp.isfinite(matrix := hessian(product, at.x)), matrix, 0)

    def balance(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:  # Ruiz, 2001.
        rows = jnp.max(jnp.abs(matrix / state[0] / state[0][:, None]), axis=1)
        return state[0] * jnp.sqrt(jnp.where(rows > 0, rows, 1)), rows

    diagonal = jnp.sqrt(jnp.abs(jnp.diagonal(matrix)))
    first = jnp.where(diagonal > 0, diagonal, _slope_scale(problem, at))
    stiffness, rows = jax.lax.fori_loop(0, 3, balance, (first, first))
    held, to_bounds = problem.pressed(at, stiffness)
    scaled = matrix / stiffness / stiffness[:, None]
    values, vectors = eigh(jnp.where(held | held[:, None], jnp.eye(at.x.size, dtype=scaled.dtype), scaled))
    noise = problem.curvature_error * jnp.maximum(jnp.maximum(values[-1], -values[0]), 1)
    unit = jnp.where((rows == 0) & (at.grad == 0), 0, 1 / stiffness)  # An unused variable stays put.
    root = vectors * unit[:, None] / jnp.sqrt(jnp.maximum(jnp.abs(values), noise))
    way = stiffness * _way(problem, at, stiffness, held | (rows == 0))
    newton, softest = times(root, times(root.T, jnp.stack([jnp.where(held, 0, -at.grad), way], 1))).T
    newton, convex = jnp.where(held, to_bounds, newton), values[0] >= -16 * noise
    softest = jnp.where(convex, jnp.where(values[0] < 1e3 * noise, softest, 0), root[:, 0])
    finite = (finite | held | held[:, None]).all()
    ran_off = _ran_off(problem, at, jnp.where(held | (rows == 0), 0, stiffness), values, vectors, noise)
    return Curvature(stiffness, rows == 0, newton, softest, convex, ran_off, finite, noise, root, at.x.size)


class _Solve(NamedTuple):
    step: Array
    residual: Array
    direction: Array
    image: Array
    bend: Array
    done: Array


def _conjugate_gradients(product: Product, unit: Array, target: Array, shift: float, goes_on: Any) -> _Solve:
    """Solve `(unit H unit + shift) step = target`, but stop along a direction of negative curvature."""

    def iterate(solve: _Solve) -> _Solve:
        step, residual, direction, _, _, done = solve
        image, square = unit * product(unit * direction), inner(residual, residual)
        length = inner(direction, direction)
        bend = inner(direction, image) / length + shift
        rate = square / (length * jnp.fmax(jnp.abs(bend), shift))
        residual = residual - rate * (image + shift * direction)
        turned = jnp.where(bend > 0, residual + inner(residual, residual) / square * direction, direction)
        return _Solve(step + rate * direction, residual, turned, image, bend, done + 1)

    def unsolved(solve: _Solve) -> Array:
        return (largest(solve.residual) > min(shift**0.5, 1e-5)) & (solve.bend > 0) & goes_on(solve)

    zeros, one = jnp.zeros_like(target), jnp.ones((), target.dtype)
    return jax.lax.while_loop(unsolved, iterate, _Solve(zeros, target, target, zeros, one, jnp.int32(0)))


class _Line(NamedTuple):
    """A scaled direction of length 1, and the Hessian's product with it."""

    direction: Array
    image: Array

    @classmethod
    def along(cls, direction: Array, image: Array) -> Self:
        length = jnp.sqrt(inner(direction, direction))
        return cls(divide(direction, length), divide(image, length))

    @property
    def bend(self) -> Array:
        return inner(self.direction, self.image)


def _lowest_between(first: _Line, second: _Line) -> _Line:
    """The line of least curvature in the plane of two that are orthogonal."""
    coupling = inner(second.direction, first.image)
    a, b = eigh(jnp.array([[first.bend, coupling], [coupling, second.bend]]))[1][:, 0]
    return _Line.along(a * first.direction + b * second.direction, a * first.image + b * second.image)


class _Jobs(NamedTuple):
    number: Array
    seen: Curvature
    rows: Array
    lowest: _Line
    is_concave: Array  # Whether the search for the softest direction has met negative curvature.


def measure(problem: Problem, at: Sample, product: Product, most_fall: Any, effort: Any) -> Curvature:
    """The curvature at a point, given the Hessian's `product` with a vector.

    For a large problem each job is a solve, so that the product is compiled once. The first jobs end after one
    product, and find the scales (Bradley and Murray, 2011). Newton's step is cut to `effort` products once it
    would gain more than `most_fall(extent)`.

    Among many variables, the first direction of negative curvature that a solve meets is too nearly flat for values
    to show a fall along it. So the last jobs, of one product each, turn it toward the lowest curvature.
    """
    if at.x.size <= DENSE_UP_TO:
        return _dense(problem, at, product)
    noise = 4 * problem.curvature_error

    def settle(seen: Curvature) -> Curvature:
        # Small differences are mostly the noise of the probes, and would spoil a spectrum that is well clustered.
        logs = jnp.where(seen.blank, 0, jnp.log(seen.stiffness))
        centre = divide(logs.sum(), (~seen.blank).sum().astype(logs.dtype))
        alike = (largest(jnp.where(seen.blank, 0, logs - centre)) < 2.5) & (at.x == problem.start).all()
        stiffness = jnp.exp(jnp.where(alike, centre, logs - jnp.clip(logs - centre, -0.7, 0.7)))
        return seen._replace(stiffness=jnp.where(seen.blank, _slope_scale(problem, at), stiffness))

    def job(jobs: _Jobs) -> _Jobs:
        number, lowest = jobs.number, jobs.lowest
        seen = jax.lax.cond(number == _NEWTON, settle, lambda seen: seen, jobs.seen)
        probing, turning, scale = number < _PROBES, number > _SOFTEST, seen.stiffness
        held, to_bounds = problem.pressed(at, scale)
        unit = jnp.where(held & ~probing, 0, 1 / scale)
        target = jnp.where(number == _NEWTON, -unit * at.grad, _way(problem, at, scale, held | seen.blank))
        target = jnp.where(probing, scatter(at.x, number + 1), target)
        target = jnp.where(turning, lowest.image - lowest.bend * lowest.direction, target)
        length, limit = largest(target), most_fall(scaled_size(at, seen).max())

        def goes_on(solve: _Solve) -> Array:
            newton = jnp.where(number == _NEWTON, length * unit * solve.step, seen.newton)
            far = -inner(at.grad, newton) > limit  # The fall only grows from here.
            most = jnp.where(far, jnp.where(number == _NEWTON, effort, 0), _MOST_PRODUCTS)
            return solve.done < jnp.where(probing | turning, 1, jnp.minimum(most, _MOST_PRODUCTS))

        target = divide(target, length)
        solve = _conjugate_gradients(product, unit, target, noise, goes_on)
        line = _Line.along(jnp.where(turning, target, solve.direction), solve.image)
        lowest = jax.lax.cond(turning, _lowest_between, lambda _, line: line, lowest, line)
        is_concave = turning | (solve.bend <= 0)
        convex = jnp.where(turning, lowest.bend + noise, solve.bend) >= -16 * noise
        flattest = jnp.where(turning, seen.softest, unit * solve.step)
        rows = jobs.rows + jnp.where(jnp.isfinite(solve.image), jnp.abs(solve.image), 0) * 4 / (3 * _SWEEP)
        swept = probing & (number % _SWEEP == _SWEEP - 1)
        seen = seen._replace(
            stiffness=scale * jnp.where(swept & (rows > 0), jnp.sqrt(rows), 1),
            blank=jnp.where(swept, rows == 0, seen.blank),
            newton=jnp.where(number == _NEWTON, length * unit * solve.step + to_bounds, seen.newton),
            softest=jnp.where(convex, flattest, unit * lowest.direction),
            convex=convex,
            products=seen.products + solve.done,
        )
        return _Jobs(number + 1, seen, jnp.where(swept, 0, rows), lowest, is_concave)

    def unfinished(jobs: _Jobs) -> Array:
        return jobs.number <= jnp.where(jobs.is_concave, _LAST_TURN, _SOFTEST)

    zeros, yes, zero = jnp.zeros_like(at.x), jnp.ones((), bool), jnp.int32(0)
    unknown = Curvature(zeros + 1, zeros != 0, zeros, zeros, yes, None, None, None, None, zero)
    jobs = jax.lax.while_loop(unfinished, job, _Jobs(zero, unknown, zeros, _Line(zeros, zeros), ~yes))
    return jobs.seen._replace(noise=noise, ran_off=False, finite=True)
