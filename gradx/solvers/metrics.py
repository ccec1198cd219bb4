"""The default method's estimate of the inverse Hessian: BFGS's matrix, or L-BFGS's pairs in scaled variables."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array
from gradx.solvers.curvature import Curvature, eigh
from gradx.solvers.problem import largest
from gradx.solvers.secants import History, bfgs_update, inner, times


def learn(metric: Array | History, seen: Curvature, s: Array, y: Array, grad: Array) -> tuple[Any, Array]:
    """The estimate after a step `s`, over which the gradient changed by `y`, and its product with `grad`."""
    if not isinstance(metric, History):
        return (inverse := bfgs_update(metric, s, y)), times(inverse, grad)
    change, scaled = jnp.where(inner(s, y) > 0, y / seen.stiffness, 0), grad / seen.stiffness
    history = metric.pushed(s * seen.stiffness, change)
    history = history.linked(history.products(change))
    return history, history.solve(scaled, history.products(scaled), history.scale(1)) / seen.stiffness


def restart(seen: Curvature, grad: Array, reach: Array) -> tuple[Array | History, Array, Any]:
    """The first estimate, its step, and whether they were damped to stay within `reach` in each variable.

    The damping is Levenberg's, in units of `reach`. Far from the minimum it turns the step toward the variables
    that do most for the smallest relative change, instead of toward a plateau.
    """
    if seen.root is None:
        return History.empty(10, grad, grad.dtype), seen.newton, False
    peak = largest(relative := seen.root / reach[:, None])
    spreads, turn = eigh(times(relative.T / peak, relative / peak))
    spreads, root = jnp.maximum(spreads, 0), times(seen.root, turn)
    ladder = jnp.linalg.norm(grad * reach * peak) * peak * (0.25 ** np.arange(32)).astype(grad.dtype)
    steps = times(root / reach[:, None], times(root.T, grad)[:, None] / (1 + spreads[:, None] * ladder))
    damping = jnp.max(jnp.where((jnp.abs(steps) <= 1).all(axis=0), 0, 4 * ladder))
    damped = (largest(seen.newton / reach) > 1) & jnp.isfinite(damping)
    root = jnp.where(damped, root / jnp.sqrt(1 + spreads * damping), seen.root)
    return (inverse := times(root, root.T)), jnp.where(damped, -times(inverse, grad), seen.newton), damped
