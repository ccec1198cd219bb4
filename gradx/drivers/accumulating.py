"""Checks that a run suits the `MultiSteps` in its optimizer."""

import sys
from typing import Any

import jax

from gradx.core.module import value_at
from gradx.core.pipeline import Step
from gradx.core.ranges import is_traced
from gradx.wrappers.accumulation import MultiSteps, MultiStepsState


def require_a_step(tx: Step, opt_state: Any, steps: int) -> None:
    """Raises if so many batches would all be left in an accumulator. `opt_state` is None at the start."""
    if 0 < steps < (needed := _batches_until_a_step(tx, opt_state)):
        raise ValueError(
            f"MultiSteps needs {needed} batches for its next step, but the run has only {steps}, so it would learn "
            "nothing. steps counts batches: raise it, or accumulate fewer."
        )


def _batches_until_a_step(tx: Step, state: Any) -> int:
    """At least this many. Stages that act on some leaves only, or whose numbers are traced, are passed over."""
    needed = 1
    for part, slots in zip(tx.pipeline.parts, tx.pipeline.slots(state), strict=True):
        stage = part.stage
        if part.masks:
            continue
        inner = [
            _batches_until_a_step(one.stage, one.state) for one in stage.nested(slots) if not one.confine
        ]
        own = max(inner, default=1)
        if isinstance(stage, MultiSteps):
            gathered, taken = (0, 0) if slots is None else (slots.mini_step, slots.gradient_step)
            with jax.ensure_compile_time_eval():
                cycle = value_at(stage.every_k_schedule, taken)
            if not is_traced(cycle, gathered):
                own = own * int(cycle) - int(gathered)
        needed = max(needed, own)
    return needed


def require_weighable(opt_state: Any) -> None:
    if any(not isinstance(state, MultiStepsState) for state in _accumulators(opt_state)):
        raise TypeError("Optax's MultiSteps cannot weigh its batches by batch_weight. Use gradx.MultiSteps.")


def left_over(opt_state: Any) -> int:
    """How many gradients wait in the fullest accumulator."""
    return max((int(state.mini_step) for state in _accumulators(opt_state)), default=0)


def _accumulators(opt_state: Any) -> list[Any]:
    """The states of gradx's `MultiSteps` and of Optax's, at any depth."""
    kinds = MultiStepsState, getattr(sys.modules.get("optax"), "MultiStepsState", ())
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kinds))
    found = [node for node in nodes if isinstance(node, kinds)]
    return found + [inner for node in found for inner in _accumulators(node.inner_opt_state)]
