"""D-Adaptation: Adam whose rate is a growing lower bound on the distance to the solution."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage
from gradx.core.context import Context, columns, each
from gradx.core.factors import scaled
from gradx.core.grouping import LARGE
from gradx.core.module import child, decay, hyper
from gradx.core.numerics import Decay, abs_square, divide, ema, inner, limited, saturate, sqrt
from gradx.core.precision import real_like
from gradx.core.ranges import POSITIVE
from gradx.core.roles import Role
from gradx.core.state import State
from gradx.core.traits import ANY_LAYOUT
from gradx.core.types import Array, Hyper, Leaves, MaskOrFn, Scalar, ScalarOrSchedule
from gradx.core.xla import once_summed
from gradx.optimizers.common_stages import decayed


class DAdaptAdamWState(NamedTuple):
    exp_avg: Any
    exp_avg_sq: Any
    grad_sum: Any
    estim_lr: Any
    numerator_weighted: Any


class _dadapt_adamw(Stage):
    weight_decay: Stage = child()
    learning_rate: Hyper = hyper()
    b1: Hyper = decay()
    b2: Hyper = decay()
    eps: Hyper = hyper()
    estim_lr0: Hyper = hyper(within=POSITIVE, schedule=False)

    title = "dadapt_adamw"
    traits = ANY_LAYOUT.but(keeps_iterate=True)  # `grad_sum` stands for the way that it has come.

    def role(self) -> Role:
        return Role.SETS_STEP

    def start(self, ctx: Context) -> DAdaptAdamWState:
        mu, nu, total = (
            ctx.layout.slot(each(f, ctx.like)) for f in (jnp.zeros_like, real_like, jnp.zeros_like)
        )
        return DAdaptAdamWState(
            mu, nu, total, jnp.asarray(self.estim_lr0, ctx.dtype), jnp.zeros((), ctx.dtype)
        )

    def step(self, updates: Leaves, slots: DAdaptAdamWState, ctx: Context) -> tuple[Leaves, DAdaptAdamWState]:
        rule, trees = self.resolved(ctx.count, slots.estim_lr.dtype), slots[:3]
        root = sqrt(rule.b2.value)
        b3 = Decay(root, rule.b2.rest / (1 + root))
        rate = slots.estim_lr * rule.learning_rate * sqrt(rule.b2.mass) / rule.b1.mass
        ctx.require_slots(ctx.layout.read(slots.grad_sum), updates, self.title)
        scalars, earlier = (rule.b1, rule.b2, b3, rule.eps, rate), rate

        def advance(grad: Array, *own: Array) -> Any:
            nonlocal earlier
            row = _advance(grad, *own, scalars, earlier if grad.size >= LARGE else rate)
            earlier = row[4] if grad.size >= LARGE and not ctx.axes else earlier
            return row

        rows = each(advance, updates, *map(ctx.layout.read, trees))
        mu, nu, total, steps, agreement, length = columns(rows, 6)

        numerator = ema(slots.numerator_weighted, rate * ctx.total(agreement), b3)
        bound = divide(numerator, b3.rest * ctx.total(ctx.if_active(length, [0.0] * len(length))))
        pulls, _ = self.weight_decay.pipeline.step(each(jnp.zeros_like, steps), State(None, {}), ctx)
        mu, nu, total = map(ctx.advanced, trees, (mu, nu, total))
        slots = DAdaptAdamWState(mu, nu, total, jnp.maximum(slots.estim_lr, bound), numerator)
        return each(jnp.subtract, scaled(pulls, -rate), steps), slots


@jax.jit
def _advance(grad: Array, mu: Array, nu: Array, total: Array, scalars: Any, earlier: Array) -> Any:
    """One leaf's next slots, its step, and its terms of the bound's numerator and denominator."""
    b1, b2, b3, eps, rate = jax.tree.map(lambda scalar: scalar.astype(nu.dtype), scalars)
    # The floor stands in for `divide`, whose selection a CPU would write out.
    floor = once_summed(jnp.maximum(eps, jnp.finfo(nu.dtype).tiny ** 0.5), earlier)
    agreement = inner(saturate(grad, once_summed(jnp.ones_like(eps), earlier)), total / (sqrt(nu) + floor))
    # An infinite gradient makes that NaN, and through it the slots.
    b2, b3 = (b._replace(rest=once_summed(b.rest, agreement)) for b in (b2, b3))
    grad = limited(grad)
    mu, nu, total = ema(mu, rate * grad, b1), ema(nu, abs_square(grad), b2), ema(total, rate * grad, b3)
    return mu, nu, total, divide(mu, sqrt(nu) + eps), agreement, jnp.sum(jnp.abs(total))


def dadapt_adamw(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: tuple[ScalarOrSchedule, ScalarOrSchedule] = (0.9, 0.999),
    eps: ScalarOrSchedule = 1e-8,
    estim_lr0: Scalar = 1e-6,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
) -> Stage:
    """D-Adaptation: AdamW with a rate d that grows while gradients agree (Defazio and Mishchenko, 2023).

        t  ← learning_rate · d · √(1 − b2ᵏ) / (1 − b1ᵏ)
        r  ← √b2 · r + (1 − √b2) · t · Σ g · s / (√nu + eps)
        s  ← √b2 · s + (1 − √b2) · t · g
        mu ← b1 · mu + (1 − b1) · t · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − mu / (√nu + eps) − t · weight_decay · θ
        d  ← max(d, r / ((1 − √b2) · Σ |s|))

    d starts at `estim_lr0`, and Σ sums over the whole tree. `prodigy` is its successor, whose d grows sooner.

    Start from a rate of 1. It keeps 12 bytes a parameter.

    Args:
        learning_rate: Multiplies the estimate. Leave it at 1, or let a schedule fall from 1.
        betas: Adam's two decays, which `hyperparams` calls "b1" and "b2".
        eps: Adam's `eps`.
        estim_lr0: The first estimate. It never falls, so start low.
        weight_decay: Decoupled weight decay.
        weight_decay_mask: The leaves to decay, by default all.
    """
    b1, b2 = betas
    return _dadapt_adamw(decayed(weight_decay, weight_decay_mask), learning_rate, b1, b2, eps, estim_lr0)
