"""MoMo: momentum whose step stops where a model of the loss reaches its lower bound."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage, named
from gradx.core.context import Context, columns, each, overlay
from gradx.core.factors import scaled
from gradx.core.module import decay, hyper
from gradx.core.numerics import Decay, debiased, divide, ema, inner, saturate, sqrt
from gradx.core.precision import real_like
from gradx.core.ranges import ANY
from gradx.core.roles import Role
from gradx.core.traits import ANY_LAYOUT, Traits
from gradx.core.types import Array, Hyper, Leaves, Scalar, ScalarOrSchedule
from gradx.core.xla import opaque
from gradx.rules.adam import ScaleByAdamState, adam_moments


class MomoState(NamedTuple):
    exp_avg: Any
    exp_avg_sq: Any
    intercept: Any
    """The average of loss − Σ g · θ: the model's height where θ is 0."""
    lb: Any


class _momo(Stage):
    adapt_lower_bound: bool
    learning_rate: Hyper = hyper()
    lower_bound: Hyper = hyper(within=ANY, schedule=False)
    weight_decay: Hyper = hyper()
    b1: Hyper = decay()

    title = "momo"
    keywords = ("value",)
    reads_params = True

    @property
    def traits(self) -> Traits:
        # The adapted bound is worked out at the point where the step is meant to end.
        return ANY_LAYOUT.but(keeps_iterate=self.adapt_lower_bound)

    def role(self) -> Role:
        return Role.SETS_STEP

    def start(self, ctx: Context) -> MomoState:
        mu = ctx.layout.slot(each(jnp.zeros_like, ctx.like))
        return MomoState(mu, None, jnp.zeros((), ctx.dtype), jnp.asarray(self.lower_bound, ctx.dtype))

    def _weights(self, count: Array) -> Decay:
        """The decay of the averages at this step. The first starts them."""
        return Decay(None, jnp.where(count == 0, 1, self.b1.rest), 1.0)

    def _direction(self, grads: Leaves, slots: MomoState, ctx: Context) -> tuple[Leaves, Array, MomoState]:
        """The direction, its length in the method's own norm, and the slots with their next moments."""
        b1 = self._weights(ctx.count)
        mu = each(lambda old, grad: _average(old, grad, b1), ctx.layout.read(slots.exp_avg), grads)
        length = ctx.norm(ctx.if_active(mu, [0.0] * len(mu)))
        return mu, length, slots._replace(exp_avg=ctx.advanced(slots.exp_avg, mu))

    def step(self, updates: Leaves, slots: MomoState, ctx: Context) -> tuple[Leaves, MomoState]:
        rule, params = self.resolved(ctx.count, ctx.dtype), ctx.params(self.title)
        value, b1 = jnp.asarray(ctx.keyword("value", self.title), ctx.dtype), rule._weights(ctx.count)
        if value.ndim:
            raise ValueError(f"{self.title}: value must be one number, but has shape {value.shape}.")
        ctx.require_slots(ctx.layout.read(slots.exp_avg), updates, self.title)
        directions, length, slots = rule._direction(updates, slots, ctx)
        mu = ctx.layout.read(slots.exp_avg)
        # A leaf without a gradient keeps its slope, just as if that had been its gradient.
        slopes = overlay(ctx.if_active(updates, mu), mu)
        intercept = ema(slots.intercept, value - ctx.total(each(inner, slopes, params)), b1)
        rise = ctx.total(each(inner, mu, params))

        pull, bound = rule.learning_rate * rule.weight_decay, slots.lb
        height = (intercept + rise / (1 + pull)) / b1.mass  # Where weight decay alone would lead.
        if self.adapt_lower_bound:
            bound = jnp.where(height < bound, jnp.maximum(height / 2, rule.lower_bound), bound)
        drop = (1 + pull) * b1.mass * jnp.maximum(height - bound, 0)
        # Without the barrier, XLA would divide once by the square, which may be out of range.
        stride = jnp.minimum(rule.learning_rate / b1.mass, divide(opaque(divide(drop, length)), length))
        if self.adapt_lower_bound:
            bound = jnp.maximum((intercept + rise - stride * length * length / 2) / b1.mass, rule.lower_bound)
        steps = scaled(directions, -stride / (1 + pull))
        if not (isinstance(self.weight_decay, float) and self.weight_decay == 0):
            steps = each(jnp.subtract, steps, scaled(params, pull / (1 + pull)))
        return steps, slots._replace(intercept=intercept, lb=bound)


class _momo_adam(_momo):
    b2: Hyper = decay()
    eps: Hyper = hyper()

    title = "momo_adam"

    def start(self, ctx: Context) -> MomoState:
        return super().start(ctx)._replace(exp_avg_sq=ctx.layout.slot(each(real_like, ctx.like)))

    def _weights(self, count: Array) -> Any:
        return self.b1

    def _direction(self, grads: Leaves, slots: MomoState, ctx: Context) -> tuple[Leaves, Array, MomoState]:
        scalars, trees = (self.b1, self.b2, self.eps), slots[:2]
        rows = each(lambda *leaf: _adam(*leaf, scalars), grads, *map(ctx.layout.read, trees))
        mu, nu, directions, squares = columns(rows, 4)
        length = sqrt(ctx.total(ctx.if_active(squares, [0.0] * len(squares))))
        mu, nu = map(ctx.advanced, trees, (mu, nu))
        return directions, length, slots._replace(exp_avg=mu, exp_avg_sq=nu)


@jax.jit
def _average(mu: Array, grad: Array, b1: Decay) -> Array:
    # A GPU would copy `mu` if it could take sums in the kernel that writes it.
    return opaque(ema(mu, grad, b1._replace(rest=b1.rest.astype(mu.real.dtype))))


@jax.jit
def _adam(grad: Array, mu: Array, nu: Array, scalars: Any) -> tuple[Array, ...]:
    b1, b2, eps = jax.tree.map(lambda scalar: scalar.astype(nu.dtype), scalars)
    mu, nu = map(opaque, adam_moments(saturate(grad), ScaleByAdamState(mu, nu), b1, b2))
    direction = divide(mu, sqrt(debiased(nu, b2)) + eps)
    return mu, nu, direction, inner(mu, direction)


def momo(
    learning_rate: ScalarOrSchedule = 1.0,
    beta: ScalarOrSchedule = 0.9,
    lower_bound: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    adapt_lower_bound: bool = False,
) -> Stage:
    """MoMo: momentum, cut short where an average of the loss's tangents meets its bound (Schaipp et al., 2024).

        mu ← beta · mu + (1 − beta) · g
        c  ← beta · c + (1 − beta) · (loss − Σ g · θ)
        t  ← min(learning_rate, max(0, w · (c − lower_bound) + Σ mu · θ) / ‖mu‖²)
        θ  ← (θ − t · mu) / w

    w is 1 + learning_rate · weight_decay, and the first step takes beta as 0. Pass the batch's loss as
    `update(..., value=loss)`, as `fit` and `sweep` do.

    Start from a rate of 1. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The cap on t. One that would be too high for `sgd` does little harm.
        beta: How much of the averages survives a step.
        lower_bound: A value that the loss cannot go below. Once the model is below it, the params stop.
        weight_decay: The strength of an L2 penalty, which the loss must leave out.
        adapt_lower_bound: Whether to raise the bound toward an estimate of the least loss, for one far above it.
    """
    return _momo(adapt_lower_bound, learning_rate, lower_bound, weight_decay, named("beta", beta))


def momo_adam(
    learning_rate: ScalarOrSchedule = 1e-2,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    lower_bound: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    adapt_lower_bound: bool = False,
) -> Stage:
    """MoMo-Adam: Adam, cut short where an average of the loss's tangents meets its bound (Schaipp et al., 2024).

        c ← b1 · c + (1 − b1) · (loss − Σ g · θ)
        d ← mu / (√v + eps)
        t ← min(learning_rate / ρ, max(0, w · (c − ρ · lower_bound) + Σ mu · θ) / Σ mu · d)
        θ ← (θ − t · d) / w

    mu is Adam's first moment and v its corrected second. w is 1 + learning_rate · weight_decay, and at step k,
    ρ = 1 − b1ᵏ. Pass the batch's loss as `update(..., value=loss)`, as `fit` and `sweep` do.

    Start from a rate of 1e-2. It keeps 8 bytes a parameter.

    Args:
        learning_rate: The cap on the rate. One that would be too high for `adam` does little harm.
        b1: How much of `mu` and c survives a step.
        b2: How much of the second moment survives a step.
        eps: Gradients well below this size get shorter steps.
        lower_bound: A value that the loss cannot go below. Once the model is below it, the params stop.
        weight_decay: Each step divides the params by w.
        adapt_lower_bound: Whether to raise the bound toward an estimate of the least loss, for one far above it.
    """
    return _momo_adam(adapt_lower_bound, learning_rate, lower_bound, weight_decay, b1, b2, eps)
