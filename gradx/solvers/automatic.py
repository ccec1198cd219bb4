"""The default method: quasi-Newton steps, started again now and then from the true curvature.

A round begins with a survey, which tests for convergence and seeds the estimate of the inverse Hessian. BFGS
steps follow, or L-BFGS steps on a large problem, each kept within a radius measured in the variables' own sizes.
The inner loop makes one evaluation a turn, whether it accepts the trial or shortens it, so under `vmap` no lane
waits for another's line search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.types import Array
from gradx.solvers.curvature import DENSE_UP_TO, Survey, held_variables
from gradx.solvers.metrics import from_survey
from gradx.solvers.problem import Problem, Sample, largest
from gradx.solvers.secants import inner
from gradx.solvers.stopping import RUNNING, Goal, Trail
from gradx.solvers.vectors import pick

_GROWTH = 3
_MOST_TRIALS = 30
_LONG_RUN = 80


class _Run(NamedTuple):
    at: Sample
    trail: Trail
    radius: Array
    lowest: Array
    idle: Array  # Rounds in a row that found no lower value.
    creeping: Array  # Steps in a row that left much of their slope.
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
    """Steps between surveys. A small problem that has taken many is in a curved valley, and gets Newton's."""
    if size > DENSE_UP_TO:
        return 200
    return jnp.where(steps < _LONG_RUN, 4 + 2 * size, min(1 + size * size // 50, 4 + 2 * size))


def _reach(problem: Problem, run: _Run) -> Array:
    """How far each variable may move. Among very many variables, some are small by chance."""
    size = problem.size(run.at.x)
    return run.radius * (size if size.size <= DENSE_UP_TO else jnp.maximum(size.max(), jnp.ones_like(size)))


def _shorter(rise: Array, slope: Array, end_slope: Array) -> Array:
    """The share of a failed step to try next, from a cubic and a parabola through its two ends."""
    middle = slope + end_slope - 3 * rise
    root = jnp.sqrt(middle**2 - slope * end_slope)
    by_cubic = 1 - (end_slope + root - middle) / (end_slope - slope + 2 * root)
    by_parabola = -slope / (2 * (rise - slope))
    share = jnp.where(by_cubic < by_parabola, by_cubic, (by_cubic + by_parabola) / 2)
    return jnp.where(jnp.isfinite(share), jnp.clip(share, 0.1, 0.5), 0.1)


def _damped(s: Array, y: Array, expected: Array) -> Array:
    """`y`, moved toward the `expected` change until it shows a fifth of that curvature (Powell, 1978)."""
    seen, assumed = inner(s, y), inner(s, expected)
    return jnp.where(seen < 0.2 * assumed, expected + 0.8 * assumed / (assumed - seen) * (y - expected), y)


def _aim(problem: Problem, run: _Run, metric: Any, stiffness: Array) -> _Walk:
    """The first trial from a new point."""
    held, to_bounds = held_variables(problem, run.at, stiffness)
    direction = jnp.where(held, to_bounds, -metric.solve(jnp.where(held, 0, run.at.grad)))
    longest = 1 / largest(direction / _reach(problem, run))
    # Creeping is the sign of a degenerate point, which a leap reaches sooner, or passes if it is no minimum.
    wanted = jnp.where(run.creeping % 8 == 7, 4, 1)
    downhill = inner(run.at.grad, direction) < 0
    return _Walk(run, metric, direction, jnp.minimum(wanted, longest), longest < 1, jnp.int32(0), ~downhill)


def _try(goal: Goal, stiffness: Array, last_step: Array, walk: _Walk) -> _Walk:
    """Evaluate one trial, and move there or shorten it."""
    problem, run, old = goal.problem, walk.run, walk.run.at
    new = problem.sample(problem.clip(old.x + walk.rate * walk.direction))
    s, rise = new.x - old.x, new.value - old.value
    slope, end_slope = inner(old.grad, s), inner(new.grad, s)
    # Where rounding hides the change in value, a flatter slope is the evidence of progress. A step that the
    # radius keeps too short to show either is taken as well, so that the radius can grow.
    level = jnp.abs(old.value)
    noise = problem.eps * (100 * level + 4 * jnp.sqrt(level) * largest(stiffness * old.x))
    noise = jnp.minimum(noise, 0.01 * level)
    fell, flattened = (
        rise < 1e-4 * jnp.minimum(slope, 0),
        (rise <= noise) & (jnp.abs(end_slope) < -0.8 * slope),
    )
    too_short = (
        walk.limited & (walk.trials == 0) & (jnp.abs(rise) <= noise) & (end_slope < 0) & (-slope <= noise)
    )
    accepted = new.finite & (fell | flattened | too_short)
    trail = run.trail.spend(1).reach(pick(accepted, new, old), accepted)

    def move() -> _Walk:
        held, _ = held_variables(problem, old, stiffness)
        step, change, expected = (
            jnp.where(held, 0, v) for v in (s, new.grad - old.grad, -walk.rate * old.grad)
        )
        metric = walk.metric.learn(step, _damped(step, change, expected))
        grown = jnp.where(walk.limited, jnp.minimum(run.radius * _GROWTH, 1 / problem.eps), run.radius)
        radius = jnp.where(walk.trials == 0, grown, jnp.maximum(run.radius / _GROWTH, 1))
        creeping = jnp.where((walk.trials == 0) & (end_slope < 0.15 * slope), run.creeping + 1, 0)
        moved = run._replace(at=new, trail=None, radius=radius, creeping=creeping)  # type: ignore[arg-type]
        ahead = _aim(problem, moved, metric, stiffness)
        seems_done = goal.is_near(new, 4 * ahead.direction, stiffness) & goal.flat_enough(new)
        return ahead._replace(ended=ahead.ended | seems_done | (trail.steps >= last_step))

    def shorten() -> _Walk:
        rate, trials = walk.rate * _shorter(rise, slope, end_slope), walk.trials + 1
        ended = (trials >= _MOST_TRIALS) | (old.x + rate * walk.direction == old.x).all()
        return walk._replace(run=run._replace(trail=None), rate=rate, trials=trials, ended=ended)  # type: ignore[arg-type]

    after = jax.lax.cond(accepted, move, shorten)
    return after._replace(run=after.run._replace(trail=trail))


def _escape(problem: Problem, run: _Run, seen: Survey) -> Array:
    """A step off a saddle or a maximum: downhill, or else into the box."""
    x, step = run.at.x, seen.concave / largest(seen.concave / _reach(problem, run))
    slope = inner(run.at.grad, step)
    room = largest(problem.clip(x + step) - x) - largest(problem.clip(x - step) - x)
    return jnp.where(jnp.where(room == 0, slope <= 0, room > 0), step, -step)


def _round(goal: Goal, run: _Run) -> _Run:
    problem, at, steps = goal.problem, run.at, run.trail.steps
    stuck = run.idle >= 3
    seen, minimum = goal.examine(at, stuck)
    converged = minimum & goal.flat_enough(at)
    run = run._replace(trail=run.trail.spend(seen.cost), code=goal.status(at, steps, converged, stuck))

    held, _ = held_variables(problem, at, seen.stiffness)
    metric, damped = from_survey(seen, jnp.where(held, 0, at.grad), _reach(problem, run))
    walk = _aim(problem, run, metric, seen.stiffness)
    escape = _escape(problem, run, seen)
    trapped = (jnp.abs(seen.newton) <= goal.allowed(at.x)).all() | (run.idle > 0)
    escapes = trapped & ~seen.convex & jnp.isfinite(escape).all()
    # A converged run takes the Newton step that is already paid for, which doubles its correct digits.
    polishes = (
        converged
        & (goal.tol is None)
        & ~stuck
        & (steps < goal.max_steps)
        & (at.x + seen.newton != at.x).any()
    )
    special = escapes | (jnp.abs(seen.newton) <= 10 * goal.allowed(at.x)).all() & ~damped
    walk = walk._replace(
        direction=jnp.where(escapes, escape, jnp.where(special, seen.newton, walk.direction)),
        rate=jnp.where(special, 1, walk.rate),
        limited=walk.limited | damped,
        trials=jnp.where(polishes, jnp.int32(_MOST_TRIALS - 1), 0),
        ended=~polishes & ((run.code != RUNNING) | (walk.ended & ~escapes)),
    )
    length = jnp.where(polishes | escapes, 1, _round_length(at.x.size, steps))
    last_step = jnp.minimum(steps + length, goal.max_steps)
    end = jax.lax.while_loop(lambda w: ~w.ended, lambda w: _try(goal, seen.stiffness, last_step, w), walk).run

    # With nothing changed, another round would only repeat this one, unless it can try negative curvature.
    setback = jnp.where((end.trail.steps == steps) & (seen.convex | escapes), 3, 1)
    idle = jnp.where(end.at.value < run.lowest, 0, run.idle + setback)
    return end._replace(lowest=jnp.minimum(run.lowest, end.at.value), idle=idle)


def run_automatic(goal: Goal, at: Sample, trail: Trail, code: Array) -> tuple[Sample, Trail, Array]:
    """Run rounds from `at` until there is a reason to stop."""
    zero = jnp.int32(0)
    run = _Run(at, trail, jnp.ones_like(at.value), at.value, zero, zero, code)
    run = jax.lax.while_loop(lambda run: run.code == RUNNING, lambda run: _round(goal, run), run)
    return run.at, run.trail, run.code
