"""The default method's estimates of the inverse Hessian. Each starts from a survey, and learns from steps."""

from typing import NamedTuple, Self

import jax.numpy as jnp

from gradx.core.types import Array
from gradx.solvers.curvature import Survey, eigh
from gradx.solvers.problem import largest
from gradx.solvers.secants import History, bfgs_update, inner, times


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


def from_survey(seen: Survey, grad: Array, reach: Array) -> tuple[Dense | Limited, Array]:
    """The first estimate, and whether it was damped so that its step stays within `reach` in each variable.

    The damping is Levenberg's, in units of `reach`. Far from the minimum it turns the step toward the variables
    that do most for the smallest relative change, instead of toward a plateau.
    """
    too_long = largest(seen.newton / reach) > 1
    if seen.root is None:
        return Limited(History.empty(10, grad, grad.dtype), seen.stiffness), jnp.zeros((), bool)
    relative = seen.root / reach[:, None]
    peak = largest(relative)
    spreads, turn = eigh(_gram(relative.T / peak))
    root = times(seen.root, turn)
    ladder = jnp.linalg.norm(grad * reach * peak) * peak * 0.25 ** jnp.arange(40, dtype=grad.dtype)
    weights = 1 / (1 + jnp.maximum(spreads, 0)[:, None] * ladder)
    steps = times(root / reach[:, None], weights * times(root.T, grad)[:, None])
    rung = jnp.maximum(jnp.argmax(~(jnp.abs(steps) <= 1).all(axis=0) | (ladder == ladder[-1])) - 1, 0)
    damped = root * jnp.sqrt(weights[:, rung])
    too_long &= jnp.isfinite(damped).all()
    return Dense(_gram(jnp.where(too_long, damped, seen.root))), too_long
