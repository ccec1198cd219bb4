"""The default method: quasi-Newton steps, started again now and then from the true curvature.

A round begins with the test of convergence, whose Newton step comes first. BFGS steps follow, or L-BFGS steps on
a large problem, each kept within a radius measured in the variables' own sizes. The inner loop makes one
evaluation a turn, whether it accepts the trial or shortens it, so under `vmap` no lane waits for another's search.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.types import Array
from gradx.solvers.curvature import DENSE_UP_TO
from gradx.solvers.metrics import learn, restart
from gradx.solvers.problem import Sample
from gradx.solvers.secants import inner
from gradx.solvers.solution import Status
from gradx.solvers.stopping import RUNNING, Goal, Trail, Verdict
from gradx.solvers.vectors import maxima, pick, sums

_GROWTH, _MOST_TRIALS, _LONG_RUN = 3, 30, 80


class _Run(NamedTuple):
    at: Sample
    radius: Array
    creeping: Array  # Steps in a row that left much of their slope.
    idle: Array  # Rounds in a row that found no lower value than `lowest`.
    lowest: Array
    code: Array


class _Walk(NamedTuple):
    run: _Run
    metric: Any
    direction: Array
    rate: Array
    limited: Array  # Whether the radius shortened this trial.
    trials: Array
    ended: Array


def _round_length(size: int, steps: Array) -> Any:
    """Steps between tests. A small problem that has taken many is in a curved valley, and gets Newton's."""
    if size > DENSE_UP_TO:
        return 200
    return jnp.where(steps < _LONG_RUN, 4 + 2 * size, min(1 + size * size // 50, 4 + 2 * size))


def _shorter(rise: Array, slope: Array, end_slope: Array) -> Array:
    """The share of a failed step to try next, from a cubic and a parabola through its two ends."""
    rise, end_slope = rise / -slope, end_slope / -slope
    middle = end_slope - 1 - 3 * rise
    root = jnp.sqrt(middle**2 + end_slope)
    by_cubic, by_parabola = 1 - (end_slope + root - middle) / (end_slope + 1 + 2 * root), 0.5 / (rise + 1)
    share = jnp.where(by_cubic < by_parabola, by_cubic, (by_cubic + by_parabola) / 2)
    return jnp.where(jnp.isfinite(share), jnp.clip(share, 0.1, 0.5), 0.1)


def _aim(run: _Run, metric: Any, direction: Array, length: Array, ended: Array) -> _Walk:
    """The first trial from a new point, along a direction whose `length` is measured in the variables' sizes."""
    # Creeping is the sign of a degenerate point, which a leap reaches sooner, or passes if it is no minimum.
    rate = jnp.minimum(jnp.where(run.creeping % 8 == 7, 4, 1), run.radius / length)
    return _Walk(run, metric, direction, rate, run.radius < length, jnp.int32(0), ended)


def _try(goal: Goal, verdict: Verdict, last_step: Array, state: tuple[_Walk, Trail]) -> tuple[_Walk, Trail]:
    """Evaluate one trial, and move there or shorten it."""
    (walk, trail), problem, seen, typical = state, goal.problem, verdict.curvature, verdict.trail.typical
    run, old, first = walk.run, walk.run.at, walk.trials == 0
    new = problem.sample(problem.clip(old.x + walk.rate * walk.direction))
    shift, rise, held = new.x - old.x, new.value - old.value, problem.pressed(old, seen.stiffness)[0]
    s, y, expected = (jnp.where(held, 0, v) for v in (shift, new.grad - old.grad, -walk.rate * old.grad))
    slope, end_slope, bend, assumed = sums(old.grad * shift, new.grad * shift, s * y, s * expected)
    # Where rounding hides the change in value, a flatter slope is the evidence of progress. A step that the
    # radius keeps too short to show either is taken as well, so that the radius can grow.
    level = jnp.abs(old.value)
    noise = jnp.minimum(problem.eps * (100 * level + 4 * jnp.sqrt(level) * verdict.extent), 0.01 * level)
    fell = rise < 1e-4 * jnp.minimum(slope, 0)
    flattened = (rise <= noise) & (jnp.abs(end_slope) < -0.8 * slope)
    too_short = walk.limited & first & (jnp.abs(rise) <= noise) & (end_slope < 0) & (-slope <= noise)
    accepted = jnp.isfinite(new.value) & jnp.isfinite(end_slope) & (fell | flattened | too_short)
    trail = trail.spend(1).reach(pick(accepted, new, old), accepted)

    def move() -> _Walk:
        # y is moved toward the expected change until it shows a fifth of that curvature (Powell, 1978).
        kept = 0.8 * assumed / (assumed - bend)
        damped = jnp.where(bend < 0.2 * assumed, expected + kept * (y - expected), y)
        held, to_bounds = problem.pressed(new, seen.stiffness)
        metric, uphill = learn(walk.metric, seen, s, damped, jnp.where(held, 0, new.grad))
        direction = jnp.where(held, to_bounds, -uphill)
        grown = jnp.where(walk.limited, jnp.minimum(run.radius * _GROWTH, 1 / problem.eps), run.radius)
        radius = jnp.where(first, grown, jnp.maximum(run.radius / _GROWTH, 1))
        creeping = jnp.where(first & (end_slope < 0.15 * slope), run.creeping + 1, 0)
        size, allowed = jnp.maximum(jnp.abs(new.x), typical), goal.allowed(new.x, typical)
        length, long = maxima(jnp.abs(direction) / size, 4 * jnp.abs(direction) > allowed)
        fall = -inner(new.grad, direction)
        seems_done = ~long & (4 * fall <= goal.small_fall(new, verdict.extent)) & goal.flat_enough(new)
        ended = ~(fall > 0) | seems_done | (trail.steps >= last_step)
        return _aim(run._replace(at=new, radius=radius, creeping=creeping), metric, direction, length, ended)

    def shorten() -> _Walk:
        rate, trials = walk.rate * _shorter(rise, slope, end_slope), walk.trials + 1
        ended = (trials >= _MOST_TRIALS) | (old.x + rate * walk.direction == old.x).all()
        return walk._replace(rate=rate, trials=trials, ended=ended)

    return jax.lax.cond(accepted, move, shorten), trail


def _round(goal: Goal, run: _Run, trail: Trail, first_value: Array) -> tuple[_Run, Trail, Array]:
    problem, steps, stuck = goal.problem, trail.steps, run.idle >= 3
    at, product = problem.expand(run.at.x)  # This evaluates the start too, which saves compiling `fn` for it.
    goal = goal._replace(first_value=jnp.where(steps == 0, at.value, first_value))
    verdict = goal.examine(at, product, trail, stuck, effort=1 + 5 * steps)
    seen, size = verdict.curvature, jnp.maximum(jnp.abs(at.x), verdict.trail.typical)
    (held, to_bounds), escapes = problem.pressed(at, seen.stiffness), verdict.escapes & (run.idle < 6)
    metric, direction, damped = restart(seen, jnp.where(held, 0, at.grad), run.radius * size)
    direction = jnp.where(escapes, verdict.downhill, jnp.where(held, to_bounds, direction))
    # A variable that is falling to 0 may yet stop at a tiny size, of which its start gave no hint.
    falling = (jnp.abs(at.x + seen.newton) < 0.1 * jnp.abs(at.x)) & (jnp.abs(at.x) > 1e-20 * size)
    length, falls, moves = maxima(jnp.abs(direction) / size, falling, at.x + direction != at.x)
    refines = (goal.tol is None) & ~stuck & (steps < goal.max_steps)
    early = refines & falls & (-inner(at.grad, seen.newton) > goal.rounding(at, verdict.extent))
    code = goal.status(at, verdict._replace(converged=verdict.converged & ~early), stuck & ~escapes)
    # A converged run takes the Newton step that is already paid for, which doubles its correct digits.
    polishes = (code == int(Status.CONVERGED)) & refines & verdict.short
    run = run._replace(at=at, lowest=jnp.minimum(run.lowest, at.value), code=code)
    goes_on = (polishes | (code == RUNNING)) & moves & (length < jnp.inf)
    walk, once = _aim(run, metric, direction, length, ~goes_on), verdict.converged | escapes
    rate, trials = jnp.where(once, 1, walk.rate), polishes * jnp.int32(_MOST_TRIALS - 1)
    walk = walk._replace(rate=rate, limited=walk.limited | damped, trials=trials)
    last_step = jnp.minimum(steps + jnp.where(once, 1, _round_length(at.x.size, steps)), goal.max_steps)
    attempt, trail = functools.partial(_try, goal, verdict, last_step), verdict.trail.reach(at, False)
    end, trail = jax.lax.while_loop(lambda state: ~state[0].ended, attempt, (walk, trail))
    # With nothing changed, another round would only repeat this one.
    idle = jnp.where(end.run.at.value < run.lowest, 0, run.idle + jnp.where(trail.steps == steps, 3, 1))
    return end.run._replace(idle=idle), trail, goal.first_value


def run_automatic(goal: Goal, trail: Trail) -> tuple[Sample, Trail, Array]:
    """Run rounds until there is a reason to stop."""
    x, one, zero = goal.problem.start, jnp.ones((), goal.problem.start.dtype), jnp.int32(0)
    state = _Run(Sample(x, one, x), one, zero, zero, one * jnp.inf, jnp.int32(RUNNING)), trail, one
    run, trail, _ = jax.lax.while_loop(lambda s: s[0].code == RUNNING, lambda s: _round(goal, *s), state)
    return run.at, trail, run.code
