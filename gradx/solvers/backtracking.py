"""Shorten the step until the value has fallen enough (Armijo, 1966)."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.module import hyper
from gradx.core.norms import all_finite
from gradx.core.ranges import BELOW_ONE, LIMIT
from gradx.core.types import Array, Hyper
from gradx.solvers.line_search import (
    Line,
    LineSearch,
    Point,
    SearchState,
    excess,
    finite_or_nan,
    report_failure,
)
from gradx.solvers.vectors import pick


class BacktrackingLinesearchInfo(NamedTuple):
    """How the last search went.

    Attributes:
        num_linesearch_steps: The number of trials.
        decrease_error: By how much the last trial missed sufficient decrease.
    """

    num_linesearch_steps: Array
    decrease_error: Array


class scale_by_backtracking_linesearch(LineSearch):
    """Scale a descent direction u by the first trial step t that lowers the value enough.

    Enough means f(x + t u) <= (1 + rtol) f(x) + t slope_rtol <u, grad> + atol. A trial costs one value and no
    gradient. If none passes, the last is taken, unless its value is not finite: then the params stay.

    Args:
        max_backtracking_steps: The most times to shorten the step in one update.
        slope_rtol: The share of the fall predicted by the slope that must be achieved.
        decrease_factor: What each trial is multiplied by to give the next.
        increase_factor: What the last update's step is multiplied by to give the first trial.
        max_learning_rate: The longest step.
        atol: Absolute slack in the condition.
        rtol: Relative slack in the condition.
        store_grad: Whether to keep the gradient at the new params, for `value_and_grad_from_state`.
        verbose: Whether to print a line when a search fails.
    """

    max_backtracking_steps: Hyper = hyper(whole=True)
    slope_rtol: Hyper = hyper(default=1e-4, within=BELOW_ONE)
    decrease_factor: Hyper = hyper(default=0.8, within="(0, 1)")
    increase_factor: Hyper = hyper(default=1.5, within="(0, inf]")
    max_learning_rate: Hyper = hyper(default=1.0, within="(0, inf]")
    atol: Hyper = hyper(default=0.0, within=LIMIT)
    rtol: Hyper = hyper(default=0.0)
    store_grad: bool = False
    verbose: bool = False

    info_type: ClassVar[Any] = BacktrackingLinesearchInfo

    @property
    def keeps_grad(self) -> bool:
        return self.store_grad

    def search(self, line: Line, origin: Point, slots: SearchState) -> tuple[Point, Array, Any]:
        def shortfall(step: Array, value: Array) -> Array:
            return excess(value - (1 + self.rtol) * origin.value - step * self.slope_rtol * origin.slope)

        def goes_on(trials: Array, error: Array) -> Array:
            return (error > self.atol) & (trials <= self.max_backtracking_steps)

        def attempt(loop: tuple[Point, Any]) -> tuple[Point, Any]:
            last, (trials, _) = loop
            step, grad = jnp.where(trials > 0, self.decrease_factor * last.step, last.step), last.grad
            if self.store_grad:
                raw, pull_back = jax.vjp(line.function, line.position(step))
            else:
                raw = line.function(line.position(step))
            value = finite_or_nan(raw.astype(step.dtype))
            if self.store_grad:
                rejected = goes_on(trials + 1, shortfall(step, value))
                grad = jax.lax.cond(rejected, lambda: origin.grad, lambda: pull_back(jnp.ones_like(raw))[0])
                value = jnp.where(all_finite(grad), value, jnp.nan)
            info = BacktrackingLinesearchInfo(trials + 1, shortfall(step, value))
            return last._replace(step=step, value=value, grad=grad), info

        grown = jnp.minimum(self.increase_factor * slots.learning_rate, self.max_learning_rate)
        first = jnp.where(slots.learning_rate > 0, grown, self.decrease_factor * slots.last_trial)
        begun = BacktrackingLinesearchInfo(jnp.zeros((), jnp.int32), jnp.full_like(first, jnp.inf))
        last, info = jax.lax.while_loop(
            lambda loop: (loop[1][0] == 0) | goes_on(*loop[1]), attempt, (origin._replace(step=first), begun)
        )
        if self.verbose:
            report_failure(
                info.decrease_error > self.atol,
                self.title
                + ": no step down to {step} lowered the value {value} enough. The slope is {slope}.",
                step=last.step,
                value=origin.value,
                slope=origin.slope,
            )
        return pick(jnp.isinf(info.decrease_error), origin, last), last.step, info
