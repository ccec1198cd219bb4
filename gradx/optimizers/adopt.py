"""ADOPT: a reordered Adam that converges with any `b2`."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.module import BaseSchedule, decay, hyper
from gradx.core.numerics import (
    abs_square,
    divide,
    ema,
    sqrt,
)
from gradx.core.ranges import LIMIT
from gradx.core.rule import At
from gradx.core.types import Array, Hyper, ScalarOrSchedule
from gradx.optimizers.common_stages import rate
from gradx.rules.adam import Moments, ScaleByAdamState
from gradx.rules.clipping import shrinkage


class fourth_root(BaseSchedule):
    """The fourth root of the step count."""

    def __call__(self, count: Any) -> Array:
        return jnp.asarray(count, float) ** 0.25


_FOURTH_ROOT = fourth_root()


class scale_by_adopt(Moments):
    """ADOPT: momentum of gradients that were divided by the previous second moment (Taniguchi et al., 2024).

    The first gradient only starts the second moment, so the first update is zero.

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        eps: The least that a gradient is divided by.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Whether to step by the next `mu` that the same quotient would give, which reacts sooner.
        use_clipping: Whether to limit each quotient. Without that, an entry whose gradients were tiny so far
            can jump.
        clip_value_fn: That limit, as a number or a schedule. By default it is the fourth root of the step
            count.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.9999)
    eps: Hyper = hyper(default=1e-6)
    mu_dtype: Any = None
    _: dataclasses.KW_ONLY
    nesterov: bool = False
    use_clipping: bool = True
    clip_value_fn: Hyper = hyper(default=fourth_root(), within=LIMIT)

    @property
    def emits_from_old_slots(self) -> bool:
        return self.nesterov

    def _quotient(self, grad: Array, nu: Array, at: At) -> Array:
        quotient = jnp.where(at.step == 1, 0, divide(grad, jnp.maximum(sqrt(nu), self.eps)))
        if not self.use_clipping:
            return quotient
        if jnp.iscomplexobj(quotient):
            return quotient * shrinkage(jnp.abs(quotient), self.clip_value_fn)
        return jnp.clip(quotient, -self.clip_value_fn, self.clip_value_fn)

    def advance(self, grad: Array, slots: ScaleByAdamState, at: At) -> ScaleByAdamState:
        mu = ema(slots.mu, self._quotient(grad, slots.nu, at), self.b1)
        return ScaleByAdamState(
            mu, jnp.where(at.step == 1, abs_square(grad), self.next_nu(grad, mu, slots.nu))
        )

    def emit(self, grad: Array, slots: ScaleByAdamState, at: At) -> Array:
        if not self.nesterov:
            return slots.mu
        return ema(self.advance(grad, slots, at).mu, self._quotient(grad, slots.nu, at), self.b1)


def adopt(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.9999,
    eps: ScalarOrSchedule = 1e-6,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    use_clipping: bool = True,
    clip_value_fn: ScalarOrSchedule = _FOURTH_ROOT,
) -> Stage:
    """ADOPT: Adam, reordered so that it converges with any `b2` (Taniguchi et al., 2024).

        mu ← b1 · mu + (1 − b1) · clip(g / max(√nu, eps))
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · mu

    The first step moves nothing, and only sets nu to g².

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far an entry with a steady gradient moves in a step.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        eps: The least that a gradient is divided by.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Whether to step by the next `mu` that the same quotient would give, which reacts sooner.
        use_clipping: Whether to limit each quotient. Without that, an entry whose gradients were tiny so far
            can jump.
        clip_value_fn: That limit, as a number or a schedule. By default it is the fourth root of the step
            count.
    """
    direction = scale_by_adopt(
        b1, b2, eps, mu_dtype, nesterov=nesterov, use_clipping=use_clipping, clip_value_fn=clip_value_fn
    )
    return chain(direction, rate(learning_rate))
