"""Derivatives of a minimum by the implicit function theorem, without going back through the steps.

At a minimum the gradient g is zero, and stays zero as the function's constants c change. So H dx = -(∂g/∂c) dc
for the free variables, while a variable that a bound holds moves with that bound. Any other point depends on
every step before it, so its derivatives are NaN.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse.linalg import cg

from gradx.core import lapack, precision
from gradx.core.products import exact_product
from gradx.core.types import Array
from gradx.drivers.tracing import Traced
from gradx.solvers.curvature import DENSE_UP_TO
from gradx.solvers.problem import Problem, Product, hessian
from gradx.solvers.solution import Status
from gradx.solvers.stopping import Trail


def _solve(product: Product, target: Array, eps: float) -> Array:
    """H⁻¹ target. A direction without curvature does not move."""
    if target.size <= DENSE_UP_TO:
        invert = lapack.in_small_batches(functools.partial(jnp.linalg.pinv, rtol=64 * eps, hermitian=True))
        return exact_product(invert(hessian(product, target)), target)
    # `cg` alone cannot be transposed, since it ties its first guess to the target.
    return jax.lax.custom_linear_solve(
        product, target, lambda h, b: cg(h, b, tol=eps**0.75)[0], symmetric=True
    )


def _nan_unless(known: Any, change: Array) -> Array:
    """`change`, or NaN. Zero stays zero in both modes, so a failed run that is not used spoils no other."""
    return jax.lax.custom_linear_solve(
        lambda v: v, change, lambda _, v: jnp.where(known | (v == 0), v, jnp.nan), symmetric=True
    )


def tangents(problem: Problem, changes: Any, x: Array, value: Array, trail: Trail, code: Array) -> Any:
    """How the results of a run move when the `problem` and the settings move by `changes`."""

    def sample(function: Traced, point: Array) -> tuple[Array, Array]:
        return dataclasses.replace(problem, function=function).sample(point)[1:]

    (at, product), converged = problem.expand(x), code == int(Status.CONVERGED)
    change: Problem = changes[0]
    held, carried = problem.held(at), jnp.zeros_like(x)
    if change.bounds is not None:
        carried = jnp.where(held, jnp.where(at.grad > 0, *change.bounds), 0)
    value_change, grad_change = jax.jvp(sample, (problem.function, x), (change.function, carried))[1]
    unit = jnp.where(held | ~converged, 0, 1 / trail.stiffness)
    moved = carried - unit * _solve(lambda v: unit * product(unit * v), unit * grad_change, problem.eps)
    inputs = [leaf for leaf in jax.tree.leaves(changes) if precision.is_float(leaf)]
    unknown = sum(_nan_unless(False, leaf).real.sum().astype(x.dtype) for leaf in inputs)

    def tangent(result: Array, known: Any = False, change: Any = 0) -> Any:
        if not precision.is_float(result):
            return np.zeros(result.shape, jax.dtypes.float0)
        return _nan_unless(known, jnp.broadcast_to(jnp.where(known, change, unknown), result.shape))

    record = jax.tree.map(tangent, trail)._replace(stiffness=jnp.zeros_like(x))
    return tangent(x, converged, moved), tangent(value, converged, value_change), record, tangent(code)
