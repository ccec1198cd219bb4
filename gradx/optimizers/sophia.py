"""Sophia: momentum over an estimate of the curvature, with each entry's step clipped."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core import GradientTransformation, Stage, chain, precision, xla
from gradx.core.context import Context, columns, each
from gradx.core.module import child, decay, hyper
from gradx.core.numerics import debiased, divide, ema, zero_count
from gradx.core.ranges import COUNT, check_size
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper, Leaves, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.optimizers.hutchinson import hutchinson_estimator_diag_hessian
from gradx.wrappers import Wrapper

_HUTCHINSON = hutchinson_estimator_diag_hessian()


class SophiaState(NamedTuple):
    mu: Any
    nu: Any
    hessian_fn_state: Any


class scale_by_sophia(Wrapper):
    estimator: Stage = child()
    b1: Hyper = decay()
    b2: Hyper = decay()
    eps: Hyper = hyper()
    gamma: Hyper = hyper()
    clip_threshold: Hyper = hyper(within="(0, inf]", optional=True)
    update_interval: Hyper = hyper(within=COUNT, whole=True)
    mu_dtype: Any = dataclasses.field()
    print_every: int = dataclasses.field()

    traits = DIAGONAL

    def validate(self) -> None:
        super().validate()
        self.assign(mu_dtype=precision.storage_dtype(self.mu_dtype))
        check_size(self.print_every, "sophia: print_win_rate_every_n_steps", least=0)

    def start(self, ctx: Context) -> SophiaState:
        ctx.require_real(ctx.like, "sophia")
        mu, nu = (
            each(lambda x: precision.slot_like(x, self.mu_dtype), ctx.like),
            each(jnp.zeros_like, ctx.like),
        )
        return SophiaState(ctx.layout.slot(mu), ctx.layout.slot(nu), self.wrapped.start(ctx, zero_count()))

    def step(self, updates: Leaves, slots: SophiaState, ctx: Context) -> tuple[Leaves, SophiaState]:
        rule, nu = self.resolved(ctx.count, ctx.dtype), ctx.layout.read(slots.nu)
        ctx.require_slots(nu, updates, "sophia")
        scalars = rule.b1, rule.gamma, rule.eps, rule.clip_threshold
        rows = each(lambda *leaf: _direction(*leaf, scalars), updates, ctx.layout.read(slots.mu), nu)
        mu, directions, unclipped = columns(rows, 3)
        if self.print_every and self.clip_threshold is not None:
            self._print_share(unclipped, ctx)

        def estimated() -> tuple[Any, Any]:
            # Someone else's estimator knows the objective by Optax's keyword alone.
            extra = {"obj_fn": ctx.extra["value_fn"]} | ctx.extra if "value_fn" in ctx.extra else ctx.extra
            diagonal, state = self.wrapped.step(updates, slots.hessian_fn_state, ctx.but(extra=extra))
            averages = each(lambda old, new: ema(old, new, rule.b2).astype(old.dtype), nu, diagonal)
            return ctx.advanced(slots.nu, averages), state

        due = ctx.count % jnp.asarray(self.at(ctx.count).update_interval, jnp.int32) == 0
        return directions, SophiaState(
            ctx.advanced(slots.mu, mu), *xla.cond(due, estimated, lambda: slots[1:])
        )

    def _print_share(self, unclipped: Leaves, ctx: Context) -> None:
        def show() -> None:
            size = sum(leaf.size for leaf in unclipped if leaf is not None)
            share = ctx.total(each(lambda leaf: jnp.sum(leaf, dtype=ctx.dtype), unclipped)) / max(size, 1.0)
            jax.debug.print("sophia: the share of entries that are not clipped is {}", share)

        xla.cond(ctx.count % self.print_every == self.print_every - 1, show, lambda: None)


@jax.jit
def _direction(grad: Array, old: Array, nu: Array, scalars: Any) -> tuple[Array, Array, Array]:
    """One leaf's next momentum, its direction, and which entries of that were not clipped."""
    b1, gamma, eps, limit = jax.tree.map(lambda scalar: scalar.astype(nu.dtype), scalars)
    mu = ema(precision.widen(old), grad, b1).astype(old.dtype)
    mean, curvature = debiased(mu.astype(nu.dtype), b1), jnp.maximum(gamma * nu, eps)
    # Clipping by the divisor cannot overflow, and leaves an infinite gradient as NaN, where it shows.
    least = 0 if limit is None else jnp.abs(mean) * (1 / limit)
    return mu, divide(mean, jnp.maximum(curvature, least)), curvature > least


def sophia(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.965,
    b2: ScalarOrSchedule = 0.99,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 1e-4,
    weight_decay_mask: MaskOrFn = None,
    gamma: ScalarOrSchedule = 0.01,
    clip_threshold: ScalarOrSchedule | None = 1.0,
    update_interval: ScalarOrSchedule = 10,
    hessian_diagonal_fn: GradientTransformation = _HUTCHINSON,
    mu_dtype: Any = None,
    verbose: bool = False,
    print_win_rate_every_n_steps: int = 0,
) -> Stage:
    """Sophia: Newton's step for each entry by itself, clipped where curvature is low (Liu et al., 2023).

        mu ← b1 · mu + (1 − b1) · g
        θ  ← θ − learning_rate · (clip(m / max(gamma · nu, eps), ±clip_threshold) + weight_decay · θ)
        nu ← b2 · nu + (1 − b2) · h, at the first step and every `update_interval` after it

    At step k, m = mu / (1 − b1ᵏ), and h estimates the diagonal of the Hessian where g was taken. Pass the batch's
    loss as a function of the params, with `update(..., obj_fn=)`. `fit` and `sweep` do that for you.

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: How far a clipped entry moves in a step.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives each new estimate.
        eps: The least that m is divided by, as it is where the curvature is negative.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.1.
        weight_decay_mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from
            the params to one.
        gamma: The higher it is, the fewer entries are clipped. The authors tune it to leave 10% to 50% unclipped.
        clip_threshold: The limit on each entry's quotient, or `None` for no limit.
        update_interval: The steps between estimates, each of which costs about two more gradients.
        hessian_diagonal_fn: A transformation whose updates are h. It gets the gradients, the params and the extra
            keywords.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        verbose: Whether to print the share of entries that are not clipped, for tuning `gamma`.
        print_win_rate_every_n_steps: The steps between those lines. With 0 there are none.
    """
    every = print_win_rate_every_n_steps if verbose else 0
    direction = scale_by_sophia(
        hessian_diagonal_fn,  # type: ignore[arg-type]
        *(b1, b2, eps, gamma, clip_threshold, update_interval, mu_dtype, every),
    )
    return chain(direction, decayed(weight_decay, weight_decay_mask), rate(learning_rate))
