"""The default method's estimates of the inverse Hessian. Each starts from the true one, and learns from steps."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.types import Array
from gradx.solvers.curvature import Curvature
from gradx.solvers.problem import largest
from gradx.solvers.secants import History, bfgs_update, inner, times

_RUNGS = 0.25 ** np.arange(40)


def _gram(rows: Array) -> Array:
    return times(rows, rows.T)


class Dense(NamedTuple):
    """BFGS's matrix."""

    inverse: Array

    def solve(self, grad: Array) -> Array:
        """The estimate times `grad`."""
        return times(self.inverse, grad)

    def learn(self, s: Array, y: Array) -> Self:
        """After a step `s`, over which the gradient changed by `y`."""
        return self._replace(inverse=bfgs_update(self.inverse, s, y))


class Limited(NamedTuple):
    """L-BFGS's pairs, in variables scaled by `stiffness`."""

    history: History
    stiffness: Array

    def solve(self, grad: Array) -> Array:
        """The estimate times `grad`."""
        scaled, history = grad / self.stiffness, self.history
        return history.solve(scaled, history.products(scaled), history.scale(1)) / self.stiffness

    def learn(self, s: Array, y: Array) -> Self:
        """After a step `s`, over which the gradient changed by `y`."""
        change = jnp.where(inner(s, y) > 0, y / self.stiffness, 0)
        history = self.history.pushed(s * self.stiffness, change)
        return self._replace(history=history.linked(history.products(change)))


def restart(seen: Curvature, grad: Array, reach: Array) -> tuple[Dense | Limited, Array, Array]:
    """The first estimate, its step, and whether they were damped to stay within `reach` in each variable.

    The damping is Levenberg's, in units of `reach`. Far from the minimum it turns the step toward the variables
    that do most for the smallest relative change, instead of toward a plateau.
    """
    if seen.root is None:
        return Limited(History.empty(10, grad, grad.dtype), seen.stiffness), seen.newton, jnp.zeros((), bool)
    relative = seen.root / reach[:, None]
    peak, overshoot = largest(relative), largest(seen.newton / reach)
    spreads, along = jnp.sum((relative / peak) ** 2, axis=0), times(seen.root.T, grad)
    ladder = jnp.linalg.norm(grad * reach * peak) * peak * _RUNGS.astype(grad.dtype)
    steps = times(relative, along[:, None] / (1 + spreads[:, None] * ladder))
    damping = jnp.max(jnp.where((jnp.abs(steps) <= 1).all(axis=0), 0, 4 * ladder))
    damped = (overshoot > 1) & jnp.isfinite(damping)
    inverse = _gram(seen.root * jnp.where(damped, jax.lax.rsqrt(1 + spreads * damping), 1))
    return Dense(inverse), jnp.where(damped, -times(inverse, grad), seen.newton), damped
