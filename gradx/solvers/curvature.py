"""A look at the true curvature at one point.

It says how far the minimum still is, in a way that does not depend on the units of the variables or of the
function. So it is both the test of convergence and the cure for bad scaling. A small problem gets its whole
Hessian. A large one gets an estimate of each variable's scale, and conjugate gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import lapack
from gradx.core.numerics import divide
from gradx.core.types import Array
from gradx.solvers.problem import Problem, Sample, largest
from gradx.solvers.secants import inner, times

DENSE_UP_TO = 300
_SWEEPS, _PROBES = 5, 4


class Survey(NamedTuple):
    """What the curvature shows."""

    newton: Array
    """The step to the minimum of the quadratic model, with negative curvature taken as positive."""
    determined: Array
    """The same, without the directions in which the Hessian is singular."""
    stiffness: Array
    """The scale on which each variable's curvature is about 1."""
    convex: Array
    """Whether the curvature is finite, and negative in no direction."""
    lost: Array
    """Whether a variable has moved to where the function no longer depends on it."""
    concave: Array
    """The direction of most negative curvature, if it is known."""
    root: Array | None
    """For a small problem, a matrix R such that R Rᵀ is the inverse Hessian."""
    cost: Any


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


def equilibrate(hessian: Array, fallback: Any) -> tuple[Array, Array]:
    """Scales d, and the Hessian over d dᵀ, whose rows have largest entries near 1 (Ruiz, 2001)."""
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(hessian)))
    scale = jnp.where(scale > 0, scale, fallback)
    for _ in range(3):
        rows = jnp.max(jnp.abs(hessian / scale / scale[:, None]), axis=1)
        scale = scale * jnp.sqrt(jnp.where(rows > 0, rows, 1))
    return scale, hessian / scale / scale[:, None]


def estimate_stiffness(product: Callable[[Array], Array], like: Array) -> Array:
    """`equilibrate`'s scales, from products with random signs (Bradley and Murray, 2011). 0 for an empty row."""

    def sweep(number: Array, scale: Array) -> Array:
        usable = jnp.where(scale > 0, scale, 1)

        def probe(index: Array, rows: Array) -> Array:
            key = jax.random.fold_in(jax.random.key(0), number * _PROBES + index)
            return rows + jnp.abs(product(jax.random.rademacher(key, like.shape, like.dtype) / usable))

        rows = jax.lax.fori_loop(0, _PROBES, probe, jnp.zeros_like(like)) / _PROBES
        return jnp.sqrt(usable) * jnp.sqrt(rows)

    return jax.lax.fori_loop(0, _SWEEPS, sweep, jnp.ones_like(like))


def held_variables(problem: Problem, at: Sample, stiffness: Array | None = None) -> tuple[Array, Array]:
    """Those at or about to hit a bound, and the step that takes them there (Bertsekas, 1982)."""
    if stiffness is None or problem.bounds is None:
        return problem.held(at), jnp.zeros_like(at.x)
    held = problem.held(at, jnp.minimum(jnp.abs(at.grad) / stiffness**2, 1e-3 * problem.size(at.x)))
    return held, jnp.where(held, jnp.where(at.grad > 0, *problem.bounds) - at.x, 0)


def _slope_scale(problem: Problem, at: Sample) -> Array:
    """The stiffness of a variable without curvature: that at which its slope would move it by its own size."""
    return jnp.sqrt(jnp.where(at.grad == 0, 1, jnp.abs(at.grad))) / jnp.sqrt(problem.size(at.x))


def _lost(problem: Problem, at: Sample, flat: Array) -> Array:
    return (flat & (at.grad == 0) & (at.x != problem.start) & ~problem.held(at)).any() & (at.value != 0)


def _dense(problem: Problem, at: Sample) -> Survey:
    hessian = problem.hessian(at.x)
    finite = jnp.isfinite(hessian)
    stiffness, scaled = equilibrate(jnp.where(finite, hessian, 0), _slope_scale(problem, at))
    held, to_bounds = held_variables(problem, at, stiffness)
    cut = held | held[:, None]
    values, vectors = eigh(jnp.where(cut, jnp.eye(at.x.size, dtype=scaled.dtype), scaled))
    noise = (4 * problem.eps if problem.exact else problem.eps ** (2 / 3)) * jnp.maximum(largest(values), 1)
    root = vectors / stiffness[:, None] / jnp.sqrt(jnp.maximum(jnp.abs(values), noise))
    along = times(root.T, jnp.where(held, 0, at.grad))
    # In float32 an eigenvalue of a merely hard problem can sink into the noise, so none is called singular.
    singular = (jnp.abs(values) < 16 * noise) & (problem.eps < 1e-10)
    newton, determined = (
        jnp.where(held, to_bounds, -times(root, part))
        for part in (along, jnp.where(singular, along * noise * 1e6, along))
    )
    convex = (values[0] > -16 * noise) & ((finite | cut).all() | (problem.steepness(at) == 0))
    lost = _lost(problem, at, (hessian == 0).all(axis=1))
    cost = at.x.size * problem.product_cost
    return Survey(newton, determined, stiffness, convex, lost, vectors[:, 0] / stiffness, root, cost)


class _Solve(NamedTuple):
    step: Array
    residual: Array
    direction: Array
    bend: Array
    count: Any


def _matrix_free(problem: Problem, at: Sample, allowed: Array) -> Survey:
    rough = estimate_stiffness(lambda v: problem.curvature(at.x, v), at.x)
    known = (rough > 0) & jnp.isfinite(rough)
    # Small differences are mostly the noise of the probes, and would spoil a spectrum that is well clustered.
    logs = jnp.log(jnp.where(known, rough, 1))
    centre = divide(logs.sum(), known.sum().astype(logs.dtype))
    stiffness = jnp.exp(logs - jnp.clip(logs - centre, -0.7, 0.7))
    held, to_bounds = held_variables(problem, at, stiffness)
    unit = jnp.where(held, 0, 1 / stiffness)
    length = largest(unit * at.grad)
    target = divide(-unit * at.grad, length)

    def goes_on(solve: _Solve) -> Array:
        near = (jnp.abs(length * unit * solve.step) <= allowed).all()  # The step only grows from here.
        return near & (largest(solve.residual) > 1e-4) & (solve.bend > problem.eps) & (solve.count < 1000)

    def iterate(solve: _Solve) -> _Solve:
        step, residual, direction, _, count = solve
        image = unit * problem.curvature(at.x, unit * direction)
        square, length_square = inner(residual, residual), inner(direction, direction)
        bend = inner(direction, image) / length_square
        rate = square / (length_square * jnp.fmax(jnp.abs(bend), problem.eps))
        residual = residual - rate * image
        turned = residual + inner(residual, residual) / square * direction
        return _Solve(step + rate * direction, residual, turned, bend, count + 1)

    zeros = jnp.zeros_like(at.x)
    solve = jax.lax.while_loop(goes_on, iterate, _Solve(zeros, target, target, jnp.ones_like(length), 0))
    newton = length * unit * solve.step + to_bounds
    cost = (_SWEEPS * _PROBES + solve.count) * problem.product_cost
    convex, lost = solve.bend > -64 * problem.eps, _lost(problem, at, rough == 0)
    return Survey(newton, newton, stiffness, convex, lost, zeros, None, cost)


def survey(problem: Problem, at: Sample, allowed: Array) -> Survey:
    """Look at the curvature. For a large problem, `newton` is cut short once it exceeds `allowed`."""
    return _dense(problem, at) if at.x.size <= DENSE_UP_TO else _matrix_free(problem, at, allowed)
