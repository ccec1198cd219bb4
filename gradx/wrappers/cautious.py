"""Two ways to leave out the entries of a step that disagree: with the gradient, or with weight decay."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core import GradientTransformation, Stage, as_stage
from gradx.core.context import Context, each
from gradx.core.module import child
from gradx.core.numerics import sign
from gradx.core.pipeline import Pipeline
from gradx.core.roles import DOUBTFUL, Role, Roles, has_role
from gradx.core.rule import At
from gradx.core.state import State
from gradx.core.traits import DIAGONAL, ENTRYWISE
from gradx.core.types import Array, Leaves
from gradx.rules.scaling import negate, scale, scale_by_learning_rate, scale_by_schedule
from gradx.rules.weight_decay import add_decayed_weights
from gradx.wrappers.accumulation import MultiSteps
from gradx.wrappers.base import Wrapper, swapped

_MULTIPLIERS = negate, scale, scale_by_learning_rate, scale_by_schedule


def _agreement(a: Array, b: Array) -> Array:
    """The cosine between entries. It comes from their signs, since a product of tiny values underflows."""
    return (sign(a).conj() * sign(b)).real


def _is_decay(stage: Any) -> bool:
    return isinstance(stage, add_decayed_weights)


class cautious(Wrapper):
    """Drop the entries of `inner`'s step that would go the wrong way, and scale up the rest (Liang et al., 2024).

    The mask acts before decoupled weight decay, and leaves the moments alone. Put it directly around the
    optimizer, inside `partition`, `MultiSteps` or `inject_hyperparams`. Optax's optimizers are masked whole.

    Args:
        inner: The optimizer whose steps to mask. What is left of each leaf is divided by the share that was
            kept.
    """

    inner: Stage = child()

    traits = DIAGONAL.but(
        alters_steps=True, remedy="Put cautious directly around the optimizer, and {other} outside it."
    )

    def validate(self) -> None:
        super().validate()
        for part in self.wrapped.parts:
            inside = [stage for stage in part.stage.pipeline.descendants() if stage is not part.stage]
            if any(isinstance(stage, MultiSteps) for stage in (part.stage, *inside)):
                raise ValueError(
                    "cautious would compare MultiSteps' step with the last microbatch's gradient alone. "
                    "Put cautious inside it, around the optimizer."
                )
            if part.stage.traits.found_by_position or any(_is_decay(s) and _may_decay(s) for s in inside):
                raise ValueError(
                    f"cautious must act before weight decay, but cannot reach inside {part.stage.name}. "
                    "Put cautious inside it, around the optimizer, or leave its weight decay at 0."
                )

    @functools.cached_property
    def _halves(self) -> tuple[Pipeline, Pipeline]:
        """The stages before the mask and after it. Decay that feeds a stateful stage is an L2 penalty."""
        parts, cut = self.wrapped.parts, None
        for index in reversed(range(len(parts))):
            if parts[index].stage.stateful:
                break
            cut = index if _is_decay(parts[index].stage) else cut
        cut = len(parts) if cut is None else cut
        return Pipeline(parts[:cut]), Pipeline(parts[cut:])

    def step(self, updates: Leaves, slots: State, ctx: Context) -> tuple[Leaves, State]:
        before, after = self._halves
        steps, slots = before.step(updates, slots, ctx)
        return after.step(each(_masked, steps, updates, self._turned(ctx)), State(None, {}), ctx)[0], slots

    def _turned(self, ctx: Context) -> Leaves:
        """For each leaf, whether the step that is masked is meant to point against the gradient."""
        before, after = self._halves
        multipliers, others = (
            Pipeline([part for part in before.parts if (type(part.stage) in _MULTIPLIERS) == wanted])
            for wanted in (True, False)
        )
        one, state = jnp.ones((), ctx.dtype), State(None, {})
        factors, _ = multipliers.step(ctx.select([one] * len(ctx.like)), state, ctx.but(active={}))

        def turned(factor: Array, rest: Roles, late: Roles) -> Array:
            # Someone else's stage is taken to have turned the step downhill, unless one of ours does.
            doubtful = has_role(rest, *DOUBTFUL)
            by_rest = has_role(rest, Role.SETS_STEP) or (
                doubtful and not has_role(late, Role.SETS_STEP, Role.MAY_SET_STEP)
            )
            return (jnp.signbit(factor) | by_rest) ^ has_role(rest, Role.MAXIMIZES)

        return each(turned, factors, others.roles(ctx), after.roles(ctx))


def _may_decay(stage: Any) -> bool:
    return not (isinstance(stage.weight_decay, float) and stage.weight_decay == 0)


@jax.jit
def _masked(step: Array, grad: Array, turned: Array) -> Array:
    keep = (_agreement(step, grad) * jnp.where(turned, -1, 1) > 0).astype(step.real.dtype)
    return step * keep / jnp.maximum(jnp.sum(keep) / max(keep.size, 1), 1e-3)


class add_cautiously_decayed_weights(add_decayed_weights):
    """`add_decayed_weights`, only where the update already moves the param toward zero or not at all."""

    traits = ENTRYWISE

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return jnp.where(_agreement(grad, at.param) >= 0, super().emit(grad, slots, at), grad)


def cautious_weight_decay(tx: GradientTransformation) -> Stage:
    """`tx`, decaying only the weights that its step does not move away from zero (Chen et al., 2025).

    The state and the hyperparameters stay as they are.

    Args:
        tx: A gradx optimizer that has a weight decay, such as `adamw`. Any other is refused.
    """

    def careful(stage: add_decayed_weights) -> Stage:
        children, static = stage._flatten()
        return add_cautiously_decayed_weights._unflatten(static, children)

    return swapped(as_stage(tx), _is_decay, careful, "cautious_weight_decay found no weight decay to change.")
