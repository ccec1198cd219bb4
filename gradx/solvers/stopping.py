"""When a run has converged, and the record of a run that both kinds of loop keep."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from gradx.core.types import Array
from gradx.solvers.curvature import Survey, survey
from gradx.solvers.problem import Problem, Sample
from gradx.solvers.secants import inner
from gradx.solvers.solution import Status

RUNNING = -1


class Goal(NamedTuple):
    """What the caller asked for, and the value at the start."""

    problem: Problem
    tol: Array | None
    max_steps: Array
    first_value: Array

    def allowed(self, x: Array) -> Array:
        """The remaining step that is negligible: relative to each variable, or near 0 to its start."""
        share: Any = self.problem.eps**0.5
        share = share if self.tol is None else jnp.maximum(share, self.tol)
        return share * (jnp.abs(x) + jnp.minimum(self.problem.typical, 1))

    def flat_enough(self, at: Sample) -> Any:
        """Whether the gradient meets `tol`, if there is one."""
        return True if self.tol is None else self.problem.steepness(at) <= self.tol

    def is_near(self, at: Sample, step: Array, stiffness: Array) -> Array:
        """Whether `step` would change neither the point nor the value by enough to matter."""
        eps, fall = self.problem.eps, -inner(at.grad, step)
        share = eps if self.tol is None else jnp.maximum(eps, self.tol)
        level = jnp.maximum(jnp.abs(at.value), jnp.minimum(self.first_value - at.value, 1))
        rounding = 4 * eps * stiffness * at.x
        small_fall = fall <= share * level + inner(rounding, rounding)
        return (jnp.abs(step) <= self.allowed(at.x)).all() & small_fall

    def examine(self, at: Sample, stuck: Array) -> tuple[Survey, Array]:
        """The curvature at a point, and whether it shows a minimum. `stuck` says that rounding allows no more."""
        roughly = 10 * self.allowed(at.x)
        seen = survey(self.problem, at, roughly)
        near = self.is_near(at, seen.newton, seen.stiffness)
        near |= stuck & (jnp.abs(seen.determined) <= roughly).all()
        return seen, near & seen.convex & ~seen.lost & at.finite

    def status(self, at: Sample, steps: Array, converged: Array, stuck: Array, broken: Any = False) -> Array:
        """The code of the reason to stop, or `RUNNING`."""
        huge = self.problem.eps**-2
        far = (jnp.abs(at.x) > huge * self.problem.typical).any() & (at.value < self.first_value)
        ran_away = far | (at.value < -huge * (1 + jnp.abs(self.first_value)))
        spent = steps >= self.max_steps
        reasons = {
            Status.CONVERGED: converged,
            Status.UNBOUNDED: ran_away & (stuck | spent | broken),
            Status.NON_FINITE: broken,
            Status.STALLED: stuck,
            Status.MAX_STEPS: spent,
        }
        code = jnp.int32(RUNNING)
        for status, holds in reversed(reasons.items()):
            code = jnp.where(holds, int(status), code)
        return code


class Trail(NamedTuple):
    """The counts so far, and perhaps every point and value."""

    steps: Array
    evaluations: Array
    path: Array | None
    values: Array | None

    @classmethod
    def begin(cls, at: Sample, rows: int | None) -> Self:
        """The record after evaluating the start."""
        kept = [None if rows is None else jnp.broadcast_to(v, (rows, *v.shape)) for v in (at.x, at.value)]
        return cls(jnp.int32(0), jnp.int32(1), *kept)

    def spend(self, evaluations: Any) -> Self:
        """With more evaluations counted."""
        return self._replace(evaluations=self.evaluations + jnp.asarray(evaluations, jnp.int32))

    def reach(self, at: Sample, moved: Array) -> Self:
        """With `at` as the latest point, and one more step if it `moved` there."""
        steps = self.steps + moved
        if self.path is None or self.values is None:
            return self._replace(steps=steps)
        path, values = self.path.at[steps].set(at.x), self.values.at[steps].set(at.value)
        return self._replace(steps=steps, path=path, values=values)


def first_status(problem: Problem, at: Sample) -> Array:
    """`RUNNING`, unless the run cannot start."""
    code = jnp.where(at.finite, jnp.int32(RUNNING), int(Status.NON_FINITE))
    if problem.bounds is None:
        return code
    return jnp.where((problem.bounds[0] <= problem.bounds[1]).all(), code, int(Status.CROSSED_BOUNDS))
