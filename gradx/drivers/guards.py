"""What an optimizer's state says about steps that it skipped, for gradx's guards and for Optax's."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp

from gradx.rules.clipping import ZeroNansState
from gradx.wrappers.accumulation import MultiStepsState
from gradx.wrappers.loss_scaling import LossScaleState
from gradx.wrappers.skipping import ApplyIfFiniteState


def _is(node: Any, *kinds: type) -> bool:
    """Whether `node` is of one of these types, or of Optax's types of the same names."""
    optax = sys.modules.get("optax")
    return isinstance(node, (*kinds, *(getattr(optax, kind.__name__, ()) for kind in kinds)))


def _outermost(state: Any) -> list[Any]:
    def is_guard(node: Any) -> bool:
        return _is(node, ApplyIfFiniteState, LossScaleState, MultiStepsState, ZeroNansState)

    return [node for node in jax.tree.leaves(state, is_leaf=is_guard) if is_guard(node)]


def _may_skip(accumulation: Any) -> bool:
    if isinstance(accumulation, MultiStepsState):
        return accumulation.skip_state is not None
    return bool(jax.tree.leaves(accumulation.skip_state))


def survives_bad_steps(state: Any) -> bool:
    """Whether the optimizer skips or repairs non-finite steps, so that such a loss is no divergence."""
    return any(
        not _is(node, MultiStepsState) or _may_skip(node) or survives_bad_steps(node.inner_opt_state)
        for node in _outermost(state)
    )


def loss_scale(state: Any) -> Any:
    """What the optimizer expects the loss to be multiplied by, or None."""
    return next((node.loss_scale for node in _outermost(state) if _is(node, LossScaleState)), None)


def skipped_all(before: Any, after: Any, calls: Any) -> Any:
    """Whether each of the `calls` of `update` between two states was skipped."""

    def skipped(old: Any, new: Any) -> Any:
        if _is(new, ApplyIfFiniteState, LossScaleState):
            counter = "total_skipped" if _is(new, LossScaleState) else "total_notfinite"
            passed = calls - (getattr(new, counter) - getattr(old, counter))
            return (passed == 0) | skipped_all(old.inner_state, new.inner_state, passed)
        if _is(new, MultiStepsState):
            steps = new.gradient_step - old.gradient_step
            inner = skipped_all(old.inner_opt_state, new.inner_opt_state, steps)
            return jnp.where(steps == 0, new.mini_step == old.mini_step, inner)
        return False

    verdicts = list(map(skipped, _outermost(before), _outermost(after)))
    return bool(verdicts) and functools.reduce(jnp.logical_and, verdicts)
