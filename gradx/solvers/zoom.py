"""Find a step that meets the strong Wolfe conditions (Nocedal and Wright, 2006, algorithms 3.5 and 3.6).

The step grows until an interval must hold an acceptable point, and interpolation then narrows the interval.
Both phases are one loop around one evaluation, so the objective is compiled once.
"""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.module import hyper
from gradx.core.ranges import BELOW_ONE, LIMIT, check_choice
from gradx.core.types import Array, Hyper
from gradx.solvers.line_search import Line, LineSearch, Point, SearchState, excess, report_failure
from gradx.solvers.vectors import pick


class ZoomLinesearchInfo(NamedTuple):
    """How the last search went. The errors are 0 if it succeeded.

    Attributes:
        num_linesearch_steps: The number of trials.
        decrease_error: By how much the last trial missed sufficient decrease.
        curvature_error: By how much it missed the condition on the slope.
    """

    num_linesearch_steps: Array
    decrease_error: Array
    curvature_error: Array


class _Search(NamedTuple):
    last: Point
    fallback: Point  # The best point that lowers the value enough, whatever its slope.
    low: Point  # The better end of the interval. This and the next two hold no gradient.
    high: Point
    dropped: Point  # A former end, as the third point of a cubic.
    bracketed: Array
    done: Array
    failed: Array
    info: ZoomLinesearchInfo


def _interpolate(low: Point, high: Point, third: Point) -> Array:
    """The minimum of a cubic, or else of a parabola, if that is well inside the interval; or else the middle."""
    width, reach = high.step - low.step, third.step - low.step
    bend = (high.value - low.value - low.slope * width) / width**2
    cubic = (bend - (third.value - low.value - low.slope * reach) / reach**2) / (width - reach)
    square = bend - cubic * width
    by_cubic = (jnp.sqrt(square**2 - 3 * cubic * low.slope) - square) / (3 * cubic * width)
    by_parabola = -low.slope / (2 * bend * width)
    share = jnp.where((by_parabola > 0.1) & (by_parabola < 0.9), by_parabola, 0.5)
    return low.step + width * jnp.where((by_cubic > 0.2) & (by_cubic < 0.8), by_cubic, share)


class scale_by_zoom_linesearch(LineSearch):
    """Scale a descent direction by a step that lowers the value enough and flattens the slope enough.

    Quasi-Newton methods need the second condition to learn positive curvature. A trial costs one value and
    gradient, and the state keeps the last for `value_and_grad_from_state`. If no trial meets both conditions,
    the best that meets the first is taken, or else the last. If that is not finite, the params stay.

    Args:
        max_linesearch_steps: The most trials in one update.
        max_learning_rate: The longest step, if any.
        tol: Absolute slack in both conditions.
        increase_factor: How fast the step grows until an interval is found.
        slope_rtol: The share of the fall predicted by the slope that must be achieved.
        curv_rtol: The share of the slope's size that may remain.
        approx_dec_rtol: Where the value changes by less than this share, the fall is judged from slopes, which
            rounding harms less (Hager and Zhang, 2005). `None` turns that off.
        stepsize_precision: The width of interval at which to settle for the first condition.
        initial_guess_strategy: Whether the first trial is "one", or is to "keep" the last update's step.
        verbose: Whether to print a line when a search fails.
    """

    max_linesearch_steps: Hyper = hyper(within="[1, inf)", whole=True)
    max_learning_rate: Hyper = hyper(default=None, within="(0, inf]")
    tol: Hyper = hyper(default=0.0, within=LIMIT)
    increase_factor: Hyper = hyper(default=2.0, within="[1, inf)")
    slope_rtol: Hyper = hyper(default=1e-4, within=BELOW_ONE)
    curv_rtol: Hyper = hyper(default=0.9, within=LIMIT)
    approx_dec_rtol: Hyper = hyper(default=1e-6, optional=True)
    stepsize_precision: Hyper = hyper(default=1e-5)
    initial_guess_strategy: str = "keep"
    verbose: bool = False

    info_type: ClassVar[Any] = ZoomLinesearchInfo

    def validate(self) -> None:
        check_choice(self.initial_guess_strategy, ("keep", "one"), f"{self.title}: initial_guess_strategy")

    def search(self, line: Line, origin: Point, slots: SearchState) -> tuple[Point, Array, Any]:
        guess = slots.learning_rate if self.initial_guess_strategy == "keep" else 1
        guess = jnp.where(slots.learning_rate > 0, guess, slots.last_trial / 2)
        longest = jnp.inf if self.max_learning_rate is None else self.max_learning_rate

        def attempt(search: _Search) -> _Search:
            grown = jnp.where(search.info[0] == 0, guess, self.increase_factor * search.last.step)
            inside = _interpolate(search.low, search.high, search.dropped)
            step = jnp.where(search.bracketed, inside, jnp.minimum(grown, longest))
            new = line.point(step, *jax.value_and_grad(line.function)(line.position(step)))
            return self._absorb(search, origin, new, step >= longest)

        bare, no, unknown = origin._replace(grad=[]), jnp.zeros((), bool), jnp.full_like(guess, jnp.inf)
        info = ZoomLinesearchInfo(jnp.zeros((), jnp.int32), unknown, unknown)
        begun = _Search(origin, origin, bare, bare, bare, no, no, no, info)
        end = jax.lax.while_loop(lambda search: ~(search.done | search.failed), attempt, begun)
        if self.verbose:
            report_failure(
                end.failed,
                self.title + ": no step met both conditions in {trials} trials. The slope is {slope}.",
                trials=end.info.num_linesearch_steps,
                slope=origin.slope,
            )
        falls_back = end.failed & ((end.fallback.step > 0) | jnp.isinf(end.info.decrease_error))
        return pick(falls_back, end.fallback, end.last), end.last.step, end.info

    def _errors(self, origin: Point, new: Point) -> tuple[Array, Array]:
        change = new.value - origin.value
        decrease = change - self.slope_rtol * new.step * origin.slope
        if self.approx_dec_rtol is not None:
            by_slopes = new.slope - (2 * self.slope_rtol - 1) * origin.slope
            level = change - self.approx_dec_rtol * jnp.abs(origin.value)
            decrease = jnp.minimum(decrease, jnp.maximum(by_slopes, level))
        decrease = jnp.where(jnp.isfinite(new.slope), decrease, jnp.nan)
        # Under a curv_rtol of infinity, a slope of 0 must not give NaN.
        allowed = jnp.where(origin.slope == 0, 0, self.curv_rtol * jnp.abs(origin.slope))
        return excess(decrease), excess(jnp.abs(new.slope) - allowed)

    def _absorb(self, search: _Search, origin: Point, new: Point, at_longest: Array) -> _Search:
        """Narrow the search, given the point just tried."""
        decrease, curvature = self._errors(origin, new)
        trials, zooming = search.info.num_linesearch_steps + 1, search.bracketed
        better = (decrease <= self.tol) & (~zooming | (new.value < search.fallback.value))
        fallback = pick(better, new, search.fallback)

        bare = new._replace(grad=[])
        best = pick(zooming, search.low, search.last._replace(grad=[]))
        # A step that changes neither value nor slope is too short for the function to resolve, so it must grow.
        unresolved = ~zooming & (new.value == best.value) & (new.slope == best.slope)
        too_far = (decrease > 0) | ((new.value >= best.value) & (trials > 1) & ~unresolved)
        turned = ~too_far & (new.slope * jnp.where(zooming, search.high.step - best.step, 1) >= 0)
        low = pick(too_far, best, bare)
        high = pick(too_far, bare, pick(turned, best, search.high))
        dropped = pick(zooming, pick(too_far | turned, search.high, best), low)

        bracketed = zooming | too_far | turned
        done = (jnp.maximum(decrease, curvature) <= self.tol) | (at_longest & ~bracketed)
        narrow = zooming & (jnp.abs(search.high.step - best.step) <= self.stepsize_precision)
        failed = ~done & ((trials >= self.max_linesearch_steps) | (narrow & (fallback.step > 0)))
        info = ZoomLinesearchInfo(trials, decrease, curvature)
        return _Search(new, fallback, low, high, dropped, bracketed, done, failed, info)
