"""The default method: quasi-Newton steps, started again now and then from the true curvature.

A round begins with the test of convergence, whose Newton step comes first. BFGS steps follow, or L-BFGS steps on
a large problem, each kept within a radius measured in the variables' own sizes. The inner loop makes one
evaluation a turn, whether it accepts the trial or shortens it, so under `vmap` no lane waits for another's search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.types import Array
from gradx.solvers.curvature import DENSE_UP_TO
from gradx.solvers.metrics import restart
from gradx.solvers.problem import Sample
from gradx.solvers.secants import inner
from gradx.solvers.solution import Status
from gradx.solvers.stopping import RUNNING, Goal, Trail, Verdict
from gradx.solvers.vectors import pick, reduced

_GROWTH = 3
_MOST_TRIALS = 30
_LONG_RUN = 80


class _Run(NamedTuple):
    at: Sample
    trail: Trail
    radius: Array
    creeping: Array  # Steps in a row that left much of their slope.
    first_value: Array
    lowest: Array
    idle: Array  # Rounds in a row that found no lower value.
    code: Array


class _Walk(NamedTuple):
    at: Sample
    metric: Any
    radius: Array
    creeping: Array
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


def _aim(at: Sample, metric: Any, radius: Array, creeping: Array, direction: Array, length: Array) -> _Walk:
    """The first trial from a new point, along a direction whose `length` is measured in the variables' sizes."""
    # Creeping is the sign of a degenerate point, which a leap reaches sooner, or passes if it is no minimum.
    rate = jnp.minimum(jnp.where(creeping % 8 == 7, 4, 1), radius / length)
    return _Walk(at, metric, radius, creeping, direction, rate, radius < length, jnp.int32(0), length == 0)


def _try(goal: Goal, verdict: Verdict, last_step: Array, walk: _Walk, trail: Trail) -> tuple[_Walk, Trail]:
    """Evaluate one trial, and move there or shorten it."""
    problem, old, stiffness = goal.problem, walk.at, verdict.curvature.stiffness
    new = problem.sample(problem.clip(old.x + walk.rate * walk.direction))
    s, rise = new.x - old.x, new.value - old.value
    held, typical = problem.pressed(old, stiffness)[0], verdict.trail.typical
    step, change = jnp.where(held, 0, s), jnp.where(held, 0, new.grad - old.grad)
    expected = jnp.where(held, 0, -walk.rate * old.grad)
    slope, end_slope, seen, assumed = reduced(jnp.add, old.grad * s, new.grad * s, step * change, step * expected)
    # Where rounding hides the change in value, a flatter slope is the evidence of progress. A step that the
    # radius keeps too short to show either is taken as well, so that the radius can grow.
    level = jnp.abs(old.value)
    noise = jnp.minimum(problem.eps * (100 * level + 4 * jnp.sqrt(level) * verdict.extent), 0.01 * level)
    flattened = (rise <= noise) & (jnp.abs(end_slope) < -0.8 * slope)
    hidden = (jnp.abs(rise) <= noise) & (end_slope < 0) & (-slope <= noise)
    too_short = walk.limited & (walk.trials == 0) & hidden
    accepted = jnp.isfinite(rise + end_slope) & ((rise < 1e-4 * jnp.minimum(slope, 0)) | flattened | too_short)
    trail = trail.spend(1).reach(pick(accepted, new, old), accepted)

    def move() -> _Walk:
        # The change is moved toward the expected one until it shows a fifth of that curvature (Powell, 1978).
        share = 0.8 * assumed / (assumed - seen)
        metric = walk.metric.learn(step, jnp.where(seen < 0.2 * assumed, expected + share * (change - expected), change))
        grown = jnp.where(walk.limited, jnp.minimum(walk.radius * _GROWTH, 1 / problem.eps), walk.radius)
        radius = jnp.where(walk.trials == 0, grown, jnp.maximum(walk.radius / _GROWTH, 1))
        creeping = jnp.where((walk.trials == 0) & (end_slope < 0.15 * slope), walk.creeping + 1, 0)
        held, to_bounds = problem.pressed(new, stiffness)
        direction = jnp.where(held, to_bounds, -metric.solve(jnp.where(held, 0, new.grad)))
        size, allowed = jnp.maximum(jnp.abs(new.x), typical), goal.allowed(new.x, typical)
        length, long = reduced(jnp.maximum, jnp.abs(direction) / size, 4 * jnp.abs(direction) > allowed)
        fall = -inner(new.grad, direction)
        seems_done = ~long & (4 * fall <= goal.small_fall(new, verdict.extent)) & goal.flat_enough(new)
        ended = ~(fall > 0) | seems_done | (trail.steps >= last_step)
        return _aim(new, metric, radius, creeping, direction, length)._replace(ended=ended)

    def shorten() -> _Walk:
        rate, trials = walk.rate * _shorter(rise, slope, end_slope), walk.trials + 1
        ended = (trials >= _MOST_TRIALS) | (old.x + rate * walk.direction == old.x).all()
        return walk._replace(rate=rate, trials=trials, ended=ended)

    return jax.lax.cond(accepted, move, shorten), trail


def _round(goal: Goal, run: _Run) -> _Run:
    problem, steps, stuck = goal.problem, run.trail.steps, run.idle >= 3
    at, product = problem.expand(run.at.x)  # This evaluates the start too, which saves compiling `fn` for it.
    at, first_value = pick(steps == 0, (at, at.value), (run.at, run.first_value))
    goal = goal._replace(first_value=first_value)
    verdict = goal.examine(at, product, run.trail, stuck, 1 + 5 * steps)
    seen, size = verdict.curvature, jnp.maximum(jnp.abs(at.x), verdict.trail.typical)
    escapes = verdict.escapes & (run.idle < 6)
    held, to_bounds = problem.pressed(at, seen.stiffness)
    metric, direction, damped = restart(seen, jnp.where(held, 0, at.grad), run.radius * size)
    direction = jnp.where(escapes, verdict.downhill, jnp.where(held, to_bounds, direction))
    # A variable that is falling to 0 may yet stop at a tiny size, of which its start gave no hint.
    falling = (jnp.abs(at.x + seen.newton) < 0.1 * jnp.abs(at.x)) & (jnp.abs(at.x) > 1e-20 * size)
    length, falls, moves = reduced(jnp.maximum, jnp.abs(direction) / size, falling, at.x + direction != at.x)
    refines = (goal.tol is None) & ~stuck & (steps < goal.max_steps)
    early = refines & falls & (verdict.fall > goal.rounding(at, verdict.extent))
    code = goal.status(at, verdict._replace(converged=verdict.converged & ~early), stuck & ~escapes)
    # A converged run takes the Newton step that is already paid for, which doubles its correct digits.
    polishes = (code == int(Status.CONVERGED)) & refines & verdict.short & moves
    walk = _aim(at, metric, run.radius, run.creeping, direction, length)
    walk = walk._replace(
        rate=jnp.where(escapes | verdict.converged, 1, walk.rate),
        limited=walk.limited | damped,
        trials=jnp.where(polishes, jnp.int32(_MOST_TRIALS - 1), 0),
        ended=~polishes & ((code != RUNNING) | walk.ended | ~jnp.isfinite(length)),
    )
    length = jnp.where(verdict.converged | escapes, 1, _round_length(at.x.size, steps))
    last_step = jnp.minimum(steps + length, goal.max_steps)
    trail = verdict.trail.reach(at, False)
    end, trail = jax.lax.while_loop(
        lambda state: ~state[0].ended, lambda state: _try(goal, verdict, last_step, *state), (walk, trail)
    )
    lowest = jnp.minimum(run.lowest, at.value)
    # With nothing changed, another round would only repeat this one.
    idle = jnp.where(end.at.value < lowest, 0, run.idle + jnp.where(trail.steps == steps, 3, 1))
    return _Run(end.at, trail, end.radius, end.creeping, first_value, lowest, idle, code)


def run_automatic(goal: Goal, trail: Trail) -> tuple[Sample, Trail, Array]:
    """Run rounds until there is a reason to stop."""
    x, zero = goal.problem.start, jnp.int32(0)
    one = jnp.ones((), x.dtype)
    run = _Run(Sample(x, one, x), trail, one, zero, one, one * jnp.inf, zero, jnp.int32(RUNNING))
    run = jax.lax.while_loop(lambda run: run.code == RUNNING, lambda run: _round(goal, run), run)
    return run.at, run.trail, run.code
