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
from jax.custom_derivatives import SymbolicZero
from jax.scipy.sparse.linalg import cg

from gradx.core import lapack, precision
from gradx.core.context import each, overlay
from gradx.core.products import exact_product
from gradx.core.types import Array, Leaves
from gradx.solvers.curvature import DENSE_UP_TO
from gradx.solvers.problem import Problem, Product, has_forward_mode, has_reverse_mode, hessian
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


def _unknown(primal: Array, change: Array) -> Array:
    """NaN unless `change` is zero. Its factor of 1 depends on `primal`, so that higher derivatives are NaN too."""
    finite = jnp.where(jnp.isfinite(primal), primal, 0)
    return _nan_unless(False, change * (1 + (finite - jax.lax.stop_gradient(finite)))).real.sum()


def _moves(change: Any) -> bool:
    return not isinstance(change, SymbolicZero) and precision.is_float(change)


def _response(problem: Problem, x: Array, changes: Leaves) -> tuple[Array, Array]:
    """How the value and the gradient at `x` move with `changes` to the function's constants, and then to `x`.

    An input that stays has `None`. A zero would ask for forward mode, which an ODE solver may not have.
    """
    inputs = [*problem.function.constants, x]
    moving = each(lambda value, _: value, inputs, changes)

    def value(moved: Leaves, shift: Array) -> Array:
        *constants, point = overlay(moved, inputs)
        return dataclasses.replace(problem.function, constants=constants)(point + shift)

    def sample(moved: Leaves) -> tuple[Array, Array]:
        return jax.value_and_grad(value, 1)(moved, jnp.zeros_like(x))

    if has_forward_mode(sample, moving) or has_reverse_mode(sample, moving):
        return jax.jvp(sample, (moving,), (changes,))[1]

    # JAX can differentiate the function only once. So take differences, along each variable, of its slopes.
    def slopes(point: Array) -> Leaves:
        return jax.grad(value)(moving, point - x)

    def along_changes(slopes: Leaves) -> Array:
        terms = each(lambda slope, change: jnp.sum(slope * change).real, slopes, changes)
        return sum(jax.tree.leaves(terms), jnp.zeros(())).astype(x.dtype)

    @jax.checkpoint  # Reverse mode would otherwise keep a copy of the constants for each variable.
    def entry(index: Array) -> Array:
        return along_changes(problem.difference(slopes, x, jax.nn.one_hot(index, x.size, dtype=x.dtype)))

    return along_changes(slopes(x)), jax.lax.map(entry, jnp.arange(x.size))


def tangents(
    inputs: tuple[Problem, Any], changes: Any, x: Array, value: Array, trail: Trail, code: Array
) -> Any:
    """How the results of a run move when its `inputs`, the problem and the settings, move by `changes`."""
    problem, converged = inputs[0], code == int(Status.CONVERGED)

    # A failed run may hold NaN, and even a zero cotangent times that is NaN. Transposed, these two selections drop
    # it before it is added to an input that other runs share: one in a first derivative, and one in higher ones.
    def if_converged(change: Array) -> Array:
        return jnp.where(converged, change, 0)

    def held_if_failed(primal: Array, _: Any = None) -> Array:
        return jnp.where(converged, primal, jax.lax.stop_gradient(primal))

    shifts = [if_converged(shift) if _moves(shift) else None for shift in changes[0].function.constants]
    constants = overlay(each(held_if_failed, problem.function.constants, shifts), problem.function.constants)
    problem = dataclasses.replace(
        problem, function=dataclasses.replace(problem.function, constants=constants)
    )
    at, product = problem.expand(held_if_failed(x))
    held, carried = problem.held(at), None
    if any(map(_moves, changes[0].bounds or ())):
        lower, upper = (if_converged(side) if _moves(side) else 0 for side in changes[0].bounds)
        carried = jnp.where(held, jnp.where(at.grad > 0, lower, upper), 0)
    value_change, grad_change = _response(problem, at.x, [*shifts, carried])
    unit = jnp.where(held | ~converged, 0, 1 / trail.stiffness)
    moved = -unit * _solve(lambda v: unit * product(unit * v), unit * grad_change, problem.eps)
    if carried is not None:
        moved += carried
    pairs = zip(jax.tree.leaves(inputs), jax.tree.leaves(changes), strict=True)
    unknown = sum(_unknown(*pair).astype(x.dtype) for pair in pairs if _moves(pair[1]))

    def tangent(result: Array, known: Any = False, change: Any = 0) -> Any:
        if not precision.is_float(result):
            return np.zeros(result.shape, jax.dtypes.float0)
        return _nan_unless(known, jnp.broadcast_to(jnp.where(known, change, unknown), result.shape))

    record = jax.tree.map(tangent, trail)._replace(stiffness=jnp.zeros_like(x))
    return tangent(x, converged, moved), tangent(value, converged, value_change), record, tangent(code)
