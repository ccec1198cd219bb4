"""When a run has converged, and the record of a run that both kinds of loop keep."""

import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from gradx.core.types import Array
from gradx.solvers.curvature import Curvature, measure, scaled_size
from gradx.solvers.problem import Problem, Product, Sample
from gradx.solvers.rays import look_around
from gradx.solvers.secants import inner
from gradx.solvers.solution import Status
from gradx.solvers.vectors import maxima

RUNNING = -1


class Trail(NamedTuple):
    """The counts so far, what is known of the variables' scales, and perhaps every point and value."""

    steps: Array
    evaluations: Array
    typical: Array
    stiffness: Array
    stiffest: Array
    path: Array | None
    values: Array | None

    @classmethod
    def begin(cls, problem: Problem, rows: int | None) -> Self:
        """An empty record, which counts the evaluation of the start."""
        x = problem.typical
        kept = [None if rows is None else jnp.zeros((rows, *shape), x.dtype) for shape in (x.shape, ())]
        return cls(jnp.int32(0), jnp.int32(1), x, x, jnp.zeros_like(x), *kept)

    def spend(self, evaluations: Any) -> Self:
        """With more evaluations counted."""
        return self._replace(evaluations=self.evaluations + jnp.asarray(evaluations, jnp.int32))

    def reach(self, at: Sample, moved: Any) -> Self:
        """With `at` as the latest point, and one more step if it `moved` there."""
        steps = self.steps + moved
        if self.path is None or self.values is None:
            return self._replace(steps=steps)
        path, values = self.path.at[steps].set(at.x), self.values.at[steps].set(at.value)
        return self._replace(steps=steps, path=path, values=values)


class Verdict(NamedTuple):
    """What the test of convergence found."""

    converged: Array
    plateau: Array  # Whether the function has levelled off here, without a minimum.
    curvature: Curvature
    extent: Array
    short: Array  # Whether Newton's step is negligible.
    escapes: Array  # Whether a lower value lies along `downhill`, which the gradient may not show.
    downhill: Array
    trail: Trail


class Goal(NamedTuple):
    """What the caller asked for, and the value at the start."""

    problem: Problem
    tol: Array | None
    max_steps: Array
    first_value: Any = None

    def allowed(self, x: Array, typical: Any) -> Array:
        """The remaining step that is negligible: relative to each variable, or near 0 to its typical size."""
        share: Any = self.problem.eps**0.5
        share = share if self.tol is None else jnp.maximum(share, self.tol)
        return share * (jnp.abs(x) + jnp.minimum(typical, 1))

    def flat_enough(self, at: Sample) -> Any:
        """Whether the gradient meets `tol`, if there is one."""
        return True if self.tol is None else self.problem.steepness(at) <= self.tol

    def rounding(self, at: Sample, extent: Array) -> Array:
        """By how much rounding may change the value, in the variables and in a sum of squares of them."""
        eps, level = self.problem.eps, jnp.abs(at.value)
        inputs = at.x.size * (4 * eps * extent) ** 2 + jnp.finfo(level.dtype).tiny
        return 8 * eps * (level + jnp.sqrt(level) * extent) + inputs

    def small_fall(self, at: Sample, extent: Array, stuck: Any = False) -> Array:
        """A fall that is negligible beside the value or the fall so far, or if `stuck`, beside terms that cancel."""
        share = self.problem.eps if self.tol is None else jnp.maximum(self.problem.eps, self.tol)
        level = jnp.maximum(jnp.abs(at.value), jnp.minimum(self.first_value - at.value, 1))
        cancelling = stuck * 100.0 * at.x.size * self.problem.eps * extent * extent
        return self.rounding(at, extent) + share * level + cancelling

    def examine(self, at: Sample, product: Product, trail: Trail, stuck: Array, effort: Any = 1) -> Verdict:
        """Whether a point is a minimum. `stuck` says that rounding allows no more steps."""
        problem, eps = self.problem, self.problem.eps
        most_fall = functools.partial(self.small_fall, at, stuck=stuck)
        seen = measure(problem, at, product, most_fall, effort)
        pull = jnp.where(problem.held(at), 0, jnp.abs(at.grad)) / seen.stiffness
        span, most_pull = maxima(scaled_size(at, seen), pull)
        # A start of 0 counts as size 1, unless that is far from the size at which the variable matters.
        matters = jnp.maximum(span, most_pull)
        matters = jnp.where(matters > 0, matters, jnp.sqrt(jnp.abs(at.value))) / seen.stiffness
        unknown = (trail.steps == 0) & (problem.start == 0) & (matters > 0) & ~seen.blank
        typical = jnp.where(unknown, jnp.clip(1, 1e-3 * matters, matters), trail.typical)
        size, fall = jnp.maximum(jnp.abs(at.x), typical), -inner(at.grad, seen.newton)
        long = ~(jnp.abs(seen.newton) <= jnp.where(stuck, 10, 1) * self.allowed(at.x, typical))
        # Along a flat direction Newton's step is noise over noise. Then each variable is judged on its own.
        unsettled = ~(pull / seen.stiffness <= jnp.where(stuck, 10, eps**0.25) * self.allowed(size, 0))
        short, settled = (~failed & (fall <= most_fall(span)) for failed in maxima(long, unsettled))
        slack, look = self.rounding(at, span) + jnp.where(short, fall, 0), short | settled | stuck
        stiffest = jnp.maximum(trail.stiffest, jnp.where(seen.blank & (at.grad == 0), 0, seen.stiffness))
        plateau, escapes, downhill, jitter, cost = look_around(problem, at, seen, stiffest, size, slack, look)
        # A narrow valley looks flat too, so the full allowance for rounding waits until no step helps.
        hidden = self.rounding(at, span * stuck) + at.x.size * (eps * span) ** 2 + jitter
        near = (short | (settled & (fall <= hidden))) & (seen.finite | (most_pull == 0))
        converged = near & ~plateau & ~escapes & at.finite & self.flat_enough(at)
        trail = trail.spend(cost + seen.products * (1 if problem.exact else 2))
        trail = trail._replace(typical=typical, stiffness=seen.stiffness, stiffest=stiffest)
        return Verdict(converged, near & plateau & ~escapes, seen, span, short, escapes, downhill, trail)

    def status(self, at: Sample, verdict: Verdict, stuck: Array, broken: Any = False) -> Array:
        """The code of the reason to stop, or `RUNNING`."""
        huge, first, bounds = self.problem.eps**-2, self.first_value, self.problem.bounds
        far = (jnp.abs(at.x) > huge * verdict.trail.typical).any() & (at.value < jnp.minimum(first, 0))
        ran_away = far | (at.value < -huge * (1 + jnp.abs(first)))
        spent = verdict.trail.steps >= self.max_steps
        reasons = {
            Status.CROSSED_BOUNDS: bounds is not None and ~(bounds[0] <= bounds[1]).all(),
            Status.CONVERGED: verdict.converged,
            Status.UNBOUNDED: ran_away & (stuck | spent | broken),
            Status.NON_FINITE: broken | ~at.finite,
            Status.STALLED: stuck | verdict.plateau,
            Status.MAX_STEPS: spent,
        }
        code = jnp.int32(RUNNING)
        for status, holds in reversed(reasons.items()):
            code = jnp.where(holds, int(status), code)
        return code
