"""Prodigy: Adam that finds its own rate, from a growing lower bound on the distance to the solution."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import Stage
from gradx.core.context import Context, columns, each
from gradx.core.factors import scaled
from gradx.core.module import child, decay, hyper
from gradx.core.numerics import divide, saturate, sign, sqrt
from gradx.core.precision import real_like
from gradx.core.ranges import POSITIVE, UNIT
from gradx.core.roles import Role
from gradx.core.state import State
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper, Leaves, MaskOrFn, Scalar, ScalarOrSchedule
from gradx.core.xla import add_up
from gradx.optimizers.common_stages import decayed
from gradx.rules.adam import ScaleByAdamState, adam_moments


class ProdigyState(NamedTuple):
    exp_avg: Any
    exp_avg_sq: Any
    grad_sum: Any
    params0: Any
    estim_lr: Any
    numerator_weighted: Any


class _prodigy(Stage):
    weight_decay: Stage = child()
    safeguard_warmup: bool
    learning_rate: Hyper = hyper()
    b1: Hyper = decay()
    b2: Hyper = decay()
    beta3: Hyper = hyper(within=UNIT, optional=True)
    eps: Hyper = hyper()
    estim_lr0: Hyper = hyper(within=POSITIVE, schedule=False)
    estim_lr_coef: Hyper = hyper()

    title = "prodigy"
    reads_params = True
    traits = DIAGONAL

    def role(self) -> Role:
        return Role.SETS_STEP

    def start(self, ctx: Context) -> ProdigyState:
        trees = [each(make, ctx.like) for make in (jnp.zeros_like, real_like, jnp.zeros_like, jnp.copy)]
        estimate = jnp.asarray(self.estim_lr0, ctx.dtype)
        return ProdigyState(*map(ctx.layout.slot, trees), estimate, jnp.zeros_like(estimate))  # type: ignore[call-arg]

    def step(self, updates: Leaves, slots: ProdigyState, ctx: Context) -> tuple[Leaves, ProdigyState]:
        estimate, layout = slots.estim_lr, ctx.layout
        rule = self.resolved(ctx.count, estimate.dtype)
        beta3 = sqrt(rule.b2.value) if rule.beta3 is None else rule.beta3
        rate = estimate * rule.learning_rate * sqrt(rule.b2.mass) / rule.b1.mass
        growth = estimate / rule.estim_lr0
        weight = growth * (estimate if self.safeguard_warmup else rate)
        scalars = rule.b1, rule.b2, beta3, estimate, weight, estimate * rule.learning_rate
        trees = slots.exp_avg, slots.exp_avg_sq, slots.grad_sum, slots.params0
        ctx.require_slots(layout.read(slots.params0), updates, self.title)
        rows = each(
            lambda *leaf: _advance(*leaf, scalars), updates, ctx.params(self.title), *map(layout.read, trees)
        )
        mu, nu, total, progress, length = columns(rows, 5)
        length = ctx.if_active(length, [0.0] * len(length))

        def over_tree(values: Leaves) -> Array:
            return add_up(values).astype(estimate.dtype)

        numerator = beta3 * slots.numerator_weighted + growth * rate * over_tree(progress)
        estimate = jnp.maximum(estimate, rule.estim_lr_coef * divide(numerator, over_tree(length)))
        directions = each(lambda m, v: divide(m, sqrt(v) + (estimate * rule.eps).astype(v.dtype)), mu, nu)
        directions, _ = self.weight_decay.pipeline.step(directions, State(None, {}), ctx)
        written = map(ctx.advanced, trees, (mu, nu, total))
        return scaled(directions, -rate), ProdigyState(*written, slots.params0, estimate, numerator)  # type: ignore[call-arg]


@jax.jit
def _advance(
    grad: Array, param: Array, mu: Array, nu: Array, total: Array, start: Array, scalars: Any
) -> Any:
    """One leaf's next slots, and its terms of the estimate's numerator and denominator."""
    b1, b2, beta3, estimate, weight, stride = jax.tree.map(lambda scalar: scalar.astype(nu.dtype), scalars)
    grad = saturate(grad)
    mu, nu = adam_moments(saturate(estimate * grad), ScaleByAdamState(mu, nu), b1, b2)
    total = beta3 * total + weight * grad
    # Where every step so far has rounded away, the estimate would never grow. Those steps were each about
    # `stride` long and along the gradients that `total` sums, which tells what they would have gained.
    lost = (param == start) & (stride <= 8 * jnp.finfo(param.dtype).eps * jnp.abs(param))
    unseen = sign(grad).conj() * (total - weight * grad) * divide(stride, weight)
    progress = jnp.where(lost, unseen, grad.conj() * (start - param))
    return mu, nu, total, jnp.sum(progress).real, jnp.sum(jnp.abs(total))


def prodigy(
    learning_rate: ScalarOrSchedule = 1.0,
    betas: tuple[ScalarOrSchedule, ScalarOrSchedule] = (0.9, 0.999),
    beta3: ScalarOrSchedule | None = None,
    eps: ScalarOrSchedule = 1e-8,
    estim_lr0: Scalar = 1e-6,
    estim_lr_coef: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    safeguard_warmup: bool = False,
    weight_decay_mask: MaskOrFn = None,
) -> Stage:
    """Prodigy: AdamW with a rate d that it estimates as it goes (Mishchenko and Defazio, 2023).

        t  ← learning_rate · d · √(1 − b2ᵏ) / (1 − b1ᵏ)
        mu ← b1 · mu + (1 − b1) · d · g
        nu ← b2 · nu + (1 − b2) · (d · g)²
        r  ← beta3 · r + t · (d / d₀) · Σ g · (θ₀ − θ)
        s  ← beta3 · s + t · (d / d₀) · g
        d  ← max(d, estim_lr_coef · r / Σ |s|)
        θ  ← θ − t · (mu / (√nu + d · eps) + weight_decay · θ)

    θ₀ is the first params, d starts at d₀ = `estim_lr0`, and Σ sums over the whole tree.

    Start from a rate of 1. It keeps 16 bytes a parameter.

    Args:
        learning_rate: Multiplies the estimate. Leave it at 1, or let a schedule fall from 1.
        betas: Adam's two decays, which `hyperparams` calls "b1" and "b2".
        beta3: The decay of the sums behind the estimate, by default √b2.
        eps: Adam's `eps`.
        estim_lr0: The first estimate. It never falls, so start low.
        estim_lr_coef: Multiplies each new bound.
        weight_decay: Decoupled weight decay.
        safeguard_warmup: Whether to keep a warm-up from inflating the estimate.
        weight_decay_mask: The leaves to decay, by default all.
    """
    b1, b2 = betas
    decay = decayed(weight_decay, weight_decay_mask)
    return _prodigy(decay, safeguard_warmup, learning_rate, b1, b2, beta3, eps, estim_lr0, estim_lr_coef)
