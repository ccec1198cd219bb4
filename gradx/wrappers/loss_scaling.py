"""Dynamic loss scaling, which keeps float16 gradients from vanishing (Micikevicius et al., 2018)."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import precision
from gradx.core.context import Context, Withheld, each, overlay
from gradx.core.layout import Layout
from gradx.core.module import child, hyper
from gradx.core.norms import all_finite
from gradx.core.numerics import safe_increment, zero_count
from gradx.core.ranges import COUNT, POSITIVE, is_traced
from gradx.core.stage import Stage
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Array, Hyper, Leaves, Params
from gradx.wrappers.base import Wrapper

# Gradients that are exactly zero never overflow, and the scale must not grow until it does itself.
_LARGEST_SCALE = 2.0**64
_LOSSES = "value_fn", "obj_fn"
_NO_GRAD_FN = Withheld(
    "loss_scaled cannot tell whether grad_fn= gives scaled gradients. Pass the loss itself, unscaled, as value_fn=."
)


class LossScaleState(NamedTuple):
    loss_scale: Any
    good_steps: Any
    total_skipped: Any
    inner_state: Any

    def refuse_nesting(self) -> None:
        """Called when someone else's transformation turns out to hold this state."""
        raise TypeError(
            "loss_scaled must be outermost, but is inside a transformation that is not gradx's, where other stages "
            "could see scaled gradients. Put it around the whole optimizer, as in loss_scaled(optax.chain(...))."
        )


class loss_scaled(Wrapper):
    """Run `inner` on the gradients of a loss that was multiplied by `state.loss_scale`.

    `fit` and `sweep` do the multiplying. In a loop of your own, differentiate `loss * state.loss_scale`. Gradients
    are divided by the scale in float32. If one is not finite, the step is skipped and the scale falls. At
    `min_scale` the fault cannot be the scale's, so the step is let through and the run fails where you can see it.

    Pass `value=` and `value_fn=` unscaled. A stage that differentiates `value_fn`, as a line search does, is given
    true gradients that were scaled on their way through the loss.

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

    traits = ONE_FACTOR.but(outermost=True)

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
        losses = {
            name: _ScaledLoss(ctx, name, scale) for name in _LOSSES if _is_function(ctx.extra.get(name))
        }
        inner = _inner_context(ctx, updates, losses)
        at_lowest = scale <= rule.min_scale
        go = finite | at_lowest
        updates, inner_state = self.wrapped.step_if(go, updates, slots.inner_state, inner, likely=True)
        if any(loss.was_called for loss in losses.values()):
            # A gradient that a stage took for itself may have overflowed, which shows only in its results.
            finite &= all_finite(updates, ctx.axes) & _stays_finite(slots.inner_state, inner_state)
            go = finite | at_lowest
            updates = each(lambda update: jnp.where(go, update, -0.0), updates)
            inner_state = jax.tree.map(functools.partial(jnp.where, go), inner_state, slots.inner_state)
        good_steps = jnp.where(finite, slots.good_steps + 1, 0)
        grows = good_steps >= rule.growth_interval
        scale = scale * jnp.where(finite, jnp.where(grows, rule.factor, 1), 1 / rule.factor)
        return updates, LossScaleState(
            jnp.clip(scale, rule.min_scale, _LARGEST_SCALE).astype(slots.loss_scale.dtype),
            jnp.where(grows, 0, good_steps),
            jnp.where(go, slots.total_skipped, safe_increment(slots.total_skipped)),
            inner_state,
        )


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Withheld)


def _inner_context(ctx: Context, grads: Leaves, losses: dict[str, Any]) -> Context:
    """`ctx`, with extra keywords that describe the unscaled loss."""
    extra = ctx.extra | losses
    if "grad" in extra:
        extra["grad"] = ctx.layout.tree(ctx.filled(grads))
    if extra.get("grad_fn") is not None:
        extra["grad_fn"] = _NO_GRAD_FN
    if not losses:
        return ctx.but(extra=extra)
    # Stages call the loss on wide params, since a gradient that is no longer scaled would vanish in 16 bits.
    wide = each(lambda like, param: like if _is_narrow(param) else None, ctx.like, ctx.layout.leaves)
    return ctx.but(extra=extra, layout=Layout(ctx.layout.tree(overlay(wide, ctx.layout.leaves))))


def _is_narrow(param: Any) -> bool:
    return precision.is_float(param) and precision.is_narrow(precision.dtype_of(param))


class _ScaledLoss:
    """A loss with the same values and derivatives, whose backward pass runs on cotangents times `scale`."""

    def __init__(self, ctx: Context, name: str, scale: Array) -> None:
        self.ctx, self.scale, self.was_called = ctx, scale, False
        self.__wrapped__ = ctx.extra[name]  # A line search reads the signature.

    def __call__(self, params: Params, *args: Any, **kwargs: Any) -> Array:
        self.was_called = True
        layout = Layout(params)
        leaves = layout.but_settings(self.ctx.select(layout.leaves))
        inside = each(lambda leaf: _with_slope(precision.widen(leaf), 1 / self.scale), leaves)
        value = self.__wrapped__(self.ctx.as_params(inside), *args, **kwargs)
        return _with_slope(precision.widen(value), self.scale)


@jax.custom_jvp
def _with_slope(x: Array, slope: Array) -> Array:
    """`x`, with its first derivative multiplied by `slope`."""
    return x


@_with_slope.defjvp
def _with_slope_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Returning plain `x` leaves an outer derivative unscaled, so that products with the Hessian stay true.
    x, slope = primals
    return x, tangents[0] * slope.astype(x.dtype)


def _stays_finite(before: Any, after: Any) -> Array:
    """Whether no slot has turned infinite or NaN. Some start that way, such as the best loss so far."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    return all_finite([jnp.where(jnp.isfinite(old), new, 0) for old, new in pairs if precision.is_float(new)])
