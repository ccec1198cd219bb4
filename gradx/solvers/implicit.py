"""Derivatives of a minimum by the implicit function theorem, without going back through the steps.

At a minimum the gradient g is zero, and stays zero as the function's constants c change. So H dx = -(∂g/∂c) dc
for the free variables, while a variable that a bound holds moves with that bound.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from gradx.core import lapack
from gradx.core.types import Array
from gradx.solvers.curvature import DENSE_UP_TO, equilibrate, estimate_stiffness
from gradx.solvers.problem import Problem
from gradx.solvers.traced import Traced
from gradx.solvers.vectors import dot


def _solve(problem: Problem, x: Array, free: Array, target: Array) -> Array:
    """H⁻¹ target among the free variables. A direction without curvature does not move."""
    if x.size <= DENSE_UP_TO:
        hessian = jnp.where(free & free[:, None], problem.hessian(x), 0)
        scale = equilibrate(jax.lax.stop_gradient(hessian), 1)[0]
        invert = functools.partial(jnp.linalg.pinv, rtol=4 * problem.eps, hermitian=True)
        inverse = lapack.in_small_batches(invert)(hessian / scale / scale[:, None])
        return dot(inverse, target / scale) / scale
    fixed, point = jax.lax.stop_gradient((problem, x))
    scale = estimate_stiffness(lambda v: fixed.curvature(point, v), point)
    unit = jnp.where(free & (scale > 0), 1 / scale, 0)
    # `cg` alone cannot be transposed, since it ties its first guess to the target.
    return unit * jax.lax.custom_linear_solve(
        lambda v: unit * problem.curvature(x, unit * v),
        unit * target,
        lambda product, b: cg(product, b, tol=problem.eps**0.75)[0],
        symmetric=True,
    )


def tangents(problem: Problem, change: Problem, x: Array, meaningful: Array) -> tuple[Array, Array]:
    """How the minimum `x` and its value move when `problem` moves by `change`. NaN unless it is `meaningful`."""

    def sample(function: Traced, point: Array) -> tuple[Array, Array]:
        return dataclasses.replace(problem, function=function).sample(point)[1:]

    at = problem.sample(x)
    held, carried = problem.held(at), jnp.zeros_like(x)
    if change.bounds is not None:
        carried = jnp.where(held, jnp.where(at.grad > 0, *change.bounds), 0)
    value_change, grad_change = jax.jvp(sample, (problem.function, x), (change.function, carried))[1]
    moved = jnp.where(held, carried, -_solve(problem, x, ~held, jnp.where(held, 0, grad_change)))
    factor = jnp.where(meaningful, jnp.ones_like(at.value), jnp.nan)
    return moved * factor, value_change * factor
