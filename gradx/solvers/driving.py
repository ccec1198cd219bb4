"""The loop around an optimizer of the caller's choice.

Its steps are exactly the optimizer's own, projected onto the box. The costly test of convergence runs at the
start, when they have become small, and again each time the gradient has fallen by a further factor.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx import tree
from gradx.core import Stage, apply_updates, eval_params
from gradx.core.layout import Layout
from gradx.core.types import Array, OptState, Params
from gradx.drivers.readings import loss_scale
from gradx.solvers.line_search import LineSearch
from gradx.solvers.problem import Sample
from gradx.solvers.stopping import RUNNING, Goal, Trail
from gradx.solvers.vectors import pick, to_leaves, to_vector


class _Run(NamedTuple):
    at: Sample  # Where the gradient is taken.
    shown: Sample  # The point to report, which is another under look-ahead or averaging.
    state: OptState
    trail: Trail
    still: Array  # Steps in a row that moved nothing.
    gate: Array  # The steepness below which the next test is worth making.
    due: Array
    broken: Array
    code: Array


def _final_search(optimizer: Stage) -> LineSearch | None:
    """The line search that has the last word on every leaf, and so has evaluated the next point."""
    for part in optimizer.pipeline.parts[-1:]:
        if isinstance(part.stage, LineSearch) and part.stage.keeps_grad and not part.masks:
            return part.stage
    return None


def run_optimizer(goal: Goal, optimizer: Stage, like: Params, trail: Trail) -> tuple[Sample, Trail, Array]:
    """Step until there is a reason to stop. The optimizer sees trees shaped `like` the start."""
    at = goal.problem.sample(goal.problem.start)
    goal, no = goal._replace(first_value=at.value), jnp.zeros((), bool)
    # One flat leaf is quicker than many, if the optimizer cannot tell them apart.
    flat = optimizer.pipeline.sees_only_entries() and all(
        leaf.dtype == at.x.dtype for leaf in jax.tree.leaves(like)
    )
    problem, layout = goal.problem, Layout(at.x if flat else like)
    # A schedule or an accumulator may rest for a while. A search that fails a few times has finished.
    patience = 5 if any(isinstance(stage, LineSearch) for stage in optimizer.pipeline.descendants()) else 100
    reuses = problem.bounds is None and _final_search(optimizer) is not None

    def as_tree(vector: Array) -> Params:
        return layout.tree(to_leaves(vector, layout.leaves))

    def as_vector(params: Params) -> Array:
        return to_vector(Layout(params).leaves, at.x.dtype)

    def step(run: _Run) -> _Run:
        held, params = problem.held(run.at), as_tree(run.at.x)

        def place(point: Params) -> Array:
            vector = as_vector(point)
            if problem.bounds is None:
                return vector
            # Unlike `clip`, this keeps the whole slope of a variable that is exactly on its bound.
            inside = jnp.where(vector == problem.clip(vector), vector, problem.clip(vector))
            return jnp.where(held, run.at.x, inside)

        grad = as_tree(jnp.where(held, 0, run.at.grad))
        extra = {
            "value": run.at.value,
            "grad": grad,
            "value_fn": lambda point: problem.function(place(point)),
        }
        updates, state = optimizer.update(grad, run.state, params, **extra)
        params = as_tree(x := place(apply_updates(params, updates)))
        cost: Any = sum(count for _, count in tree.get_all_with_path(state, "num_linesearch_steps"))
        if reuses:
            found = optimizer.pipeline.slots(state)[-1]
            new = Sample(x, found.value.astype(x.dtype), as_vector(tree.conj(found.grad)))
        else:
            new, cost = problem.sample(x), cost + 1
        shown = new
        if (reported := eval_params(optimizer, state, params)) is not params:
            shown, cost = problem.sample(problem.clip(as_vector(reported))), cost + 1

        sound, moved = new.finite & shown.finite, shown.x - run.shown.x
        short = (jnp.abs(moved) <= goal.allowed(shown.x, run.trail.typical)).all()
        slowed = short if goal.tol is None else goal.flat_enough(shown)
        still = jnp.where((moved == 0).all() & (x == run.at.x).all(), run.still + 1, 0)
        shown = pick(sound, shown, run.shown)
        trail = run.trail.spend(cost).reach(shown, sound)
        due = slowed & (problem.steepness(shown) < run.gate)
        due |= ~sound | (still >= patience) | (trail.steps >= goal.max_steps)
        return _Run(new, shown, state, trail, still, run.gate, due, ~sound, run.code)

    def stretch(run: _Run) -> _Run:
        run = jax.lax.while_loop(lambda run: ~run.due, step, run)
        stuck = run.still >= patience
        verdict = goal.examine(run.shown, problem.expand(run.shown.x)[1], run.trail, stuck)
        code = goal.status(run.shown, verdict, stuck, run.broken)
        gate = jnp.where(run.trail.steps == 0, jnp.inf, problem.steepness(run.shown) / 2)
        return run._replace(trail=verdict.trail, gate=gate, due=code != RUNNING, code=code)

    state = optimizer.init(as_tree(at.x))
    if loss_scale(state) is not None:
        raise TypeError(
            "minimize takes its own gradients, of the unscaled function, so it cannot use loss_scaled. Pass the "
            "optimizer inside it, and compute the function in float32 or wider."
        )
    run = _Run(at, at, state, trail.reach(at, no), jnp.int32(0), at.value, ~no, no, jnp.int32(RUNNING))
    run = jax.lax.while_loop(lambda run: run.code == RUNNING, stretch, run)
    return run.shown, run.trail, run.code
