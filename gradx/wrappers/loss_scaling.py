"""Dynamic loss scaling, which keeps float16 gradients from vanishing (Micikevicius et al., 2018)."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core.context import Context, each
from gradx.core.module import child, hyper
from gradx.core.norms import all_finite
from gradx.core.numerics import safe_increment, zero_count
from gradx.core.ranges import COUNT, POSITIVE, is_traced
from gradx.core.stage import Stage
from gradx.core.traits import Traits
from gradx.core.types import Hyper, Leaves
from gradx.wrappers.base import Wrapper

# Gradients that are exactly zero never overflow, and the scale must not grow until it does itself.
_LARGEST_SCALE = 2.0**64


class LossScaleState(NamedTuple):
    loss_scale: Any
    good_steps: Any
    total_skipped: Any
    inner_state: Any


class loss_scaled(Wrapper):
    """Run `inner` on the gradients of a loss that was multiplied by `state.loss_scale`.

    `fit` and `sweep` do the multiplying. In a loop of your own, differentiate `loss * state.loss_scale`. Gradients
    are divided by the scale in float32. If one is not finite, the step is skipped and the scale falls. At
    `min_scale` the fault cannot be the scale's, so the step is let through and the run fails where you can see it.

    Args:
        inner: The whole optimizer, with any clipping and wrappers inside, so that they see true gradients.
        initial_scale: The first scale. A power of two changes no digit of a gradient.
        growth_interval: How many finite steps in a row make the scale grow.
        factor: What multiplies the scale when it grows, and divides it when it falls.
        min_scale: The lowest scale.
    """

    inner: Stage = child()
    initial_scale: Hyper = hyper(default=2.0**15, within=POSITIVE)
    growth_interval: Hyper = hyper(default=2000, within=COUNT, whole=True)
    factor: Hyper = hyper(default=2.0, within="(1, inf)")
    min_scale: Hyper = hyper(default=2.0**-8, within=POSITIVE)

    traits = Traits(ignores_layout=True, outermost=True)

    def validate(self) -> None:
        super().validate()
        ends = self.min_scale, self.initial_scale
        if (
            not (is_traced(ends) or any(map(callable, ends)))
            and jnp.ndim(ends[0] > ends[1]) == 0
            and ends[0] > ends[1]
        ):
            raise ValueError(
                f"loss_scaled: initial_scale, {ends[1]:g}, must be at least min_scale, {ends[0]:g}."
            )

    def start(self, ctx: Context) -> LossScaleState:
        scale = jnp.full((), self.resolved(ctx.count, ctx.dtype).initial_scale, ctx.dtype)
        return LossScaleState(scale, zero_count(), zero_count(), self.wrapped.start(ctx, zero_count()))

    def step(self, updates: Leaves, slots: LossScaleState, ctx: Context) -> tuple[Leaves, LossScaleState]:
        scale, rule = slots.loss_scale, self.resolved(ctx.count, slots.loss_scale.dtype)
        finite, inverse = all_finite(updates, ctx.axes), 1 / scale
        updates = each(lambda update: update * inverse.astype(update.dtype), updates)
        if "grad" in ctx.extra:
            ctx = ctx.but(extra=ctx.extra | {"grad": ctx.layout.tree(ctx.filled(updates))})
        go = finite | (scale <= rule.min_scale)
        updates, inner_state = self.wrapped.step_if(go, updates, slots.inner_state, ctx, likely=True)
        good_steps = jnp.where(finite, slots.good_steps + 1, 0)
        grows = good_steps >= rule.growth_interval
        scale = scale * jnp.where(finite, jnp.where(grows, rule.factor, 1), 1 / rule.factor)
        return updates, LossScaleState(
            jnp.clip(scale, rule.min_scale, _LARGEST_SCALE).astype(slots.loss_scale.dtype),
            jnp.where(grows, 0, good_steps),
            jnp.where(go, slots.total_skipped, safe_increment(slots.total_skipped)),
            inner_state,
        )
