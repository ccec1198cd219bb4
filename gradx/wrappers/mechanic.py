"""Mechanic: learn one factor for the whole way that another optimizer has come."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.context import Context, columns, each, overlay
from gradx.core.module import child, hyper
from gradx.core.numerics import below_overflow, divide, inner, limited, sqrt
from gradx.core.ranges import POSITIVE, check_size
from gradx.core.roles import Role, has_role
from gradx.core.stage import Stage
from gradx.core.traits import ONE_FACTOR
from gradx.core.types import Array, Hyper, Leaves
from gradx.core.xla import once_summed
from gradx.rules.distance import with_norm
from gradx.wrappers.averaging import Averaging


class MechanicState(NamedTuple):
    base_optimizer_state: Any
    delta: Any
    """The sum of the base's steps. Worked out from the params, it would lose those that round away."""
    r: Any
    m: Any
    v: Any
    s: Any


class mechanize(Averaging):
    """Mechanic: learn the scale of another optimizer's steps, in place of its rate (Cutkosky et al., 2023).

        h ← −Σ Δ · (g + weight_decay · S · ‖g‖ / ‖θ‖ · θ)
        r ← β · r + s · clip(h, ±m)
        m ← max(β · m, |h| + eps)
        v ← β² · v + h²
        s ← (s_init / num_betas · m + max(r, 0)) / (√v + eps)
        Δ ← Δ + the step of `base_optimizer`
        θ ← θ₀ + S · Δ

    There is one r, m, v and s for each β of 0.9, 0.99 and so on, and the factor S is the sum of the s. Each step
    first shrinks Δ by S / (S + eps), as the authors' code does. It keeps 4 more bytes a parameter.

    Args:
        base_optimizer: A whole optimizer at a rate of 1, or with a schedule that peaks at 1.
        weight_decay: How hard S is pulled down. It does not decay the params: `base_optimizer` may do that.
        eps: Keeps the divisors above zero.
        s_init: Where S starts. It grows quickly, so start low.
        num_betas: The number of time scales over which S is learned.
    """

    base_optimizer: Stage = child()
    weight_decay: Hyper = hyper(default=1e-2)
    eps: Hyper = hyper(default=1e-8)
    s_init: Hyper = hyper(default=1e-6, within=POSITIVE, schedule=False)
    num_betas: int = 6

    traits = ONE_FACTOR.but(keeps_iterate=True, alters_steps=True)

    def validate(self) -> None:
        super().validate()
        check_size(self.num_betas, "mechanize: num_betas")

    def start(self, ctx: Context) -> MechanicState:
        delta = ctx.layout.slot(each(jnp.zeros_like, self.moving_params(ctx)))
        r, m, v, s = (jnp.full(self.num_betas, x, ctx.dtype) for x in (0, 0, 0, self.s_init))
        return MechanicState(self.wrapped.start(ctx), delta, r, m, v, s)

    def _gain(self, grads: Leaves, delta: Leaves, scale: Array, ctx: Context) -> Array:
        """How fast the loss would fall if the scale grew."""
        params = each(lambda param, _: param, ctx.params(self.title), grads)
        size, length = (with_norm(leaves, ctx)[1] for leaves in (grads, params))
        pull = self.weight_decay * scale * divide(size, length + self.eps)
        slope, outward = (
            ctx.total(ctx.if_active(each(inner, leaves, delta), [0.0] * len(delta)))
            for leaves in (grads, params)
        )
        # Products may overflow. A gradient that is not finite shows through the base's step.
        return limited(jnp.nan_to_num(-slope - pull * outward))

    def step(self, updates: Leaves, slots: MechanicState, ctx: Context) -> tuple[Leaves, MechanicState]:
        rule, delta = self.resolved(ctx.count, ctx.dtype), self.copy_in(slots.delta, ctx)
        steps, state = self.wrapped.step(updates, slots.base_optimizer_state, ctx)
        turned = [has_role(roles, Role.MAXIMIZES) for roles in self.roles(ctx)]
        grads = each(lambda grad, turn, _: -grad if turn else grad, updates, turned, delta)
        scale = jnp.sum(slots.s)
        kept = 1 - divide(rule.eps, scale + rule.eps)
        gain = kept * rule._gain(grads, delta, scale, ctx)

        betas = (1 - 0.1 ** np.arange(1, self.num_betas + 1)).astype(ctx.dtype)
        r = betas * slots.r + slots.s * jnp.clip(gain, -slots.m, slots.m)
        m = jnp.maximum(betas * slots.m, jnp.abs(gain) + rule.eps)
        v = below_overflow(betas**2 * slots.v + gain**2)
        s = divide(rule.s_init / self.num_betas * m + jnp.maximum(r, 0), sqrt(v) + rule.eps)

        scalars = once_summed(kept, gain), scale + rule.eps, jnp.sum(s)
        moves, delta = columns(each(lambda *leaf: _rescaled(*leaf, scalars), steps, delta), 2)
        return overlay(moves, steps), MechanicState(state, ctx.advanced(slots.delta, delta), r, m, v, s)


@jax.jit
def _rescaled(step: Array, delta: Array, scalars: Any) -> tuple[Array, Array]:
    """The change in S · Δ, written with the new Δ alone, and that Δ."""
    kept, before, after = (scalar.astype(delta.real.dtype) for scalar in scalars)
    delta = kept * delta + step
    return (after - before) * delta + before * step, delta
