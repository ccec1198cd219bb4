"""AdEMAMix: Adam that also remembers very old gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    ema,
)
from gradx.core.rule import At
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.adam import Moments, ScaleByAdamState


class ScaleByAdemamixState(NamedTuple):
    m1: Any
    m2: Any
    nu: Any


class scale_by_ademamix(Moments):
    """AdEMAMix: Adam, with `alpha` times a second, very slow momentum added (Pagliardini et al., 2024).

    Args:
        b1: How much of the fast momentum `m1` survives a step.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        b3: How much of the slow momentum `m2` survives a step. It takes about 1 / (1 − b3) steps to fill.
        alpha: The weight of the slow momentum. With 0 this is Adam. A schedule that raises it from 0 steadies
            the start.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `m1`. 16 bits could not follow `b3`, so `m2` keeps its own.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    b3: Hyper = decay(default=0.9999)
    alpha: Hyper = hyper(default=6.0)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)
    mu_dtype: Any = None

    def init_slots(self, param: Array) -> ScaleByAdemamixState:
        mu, nu = super().init_slots(param)
        return ScaleByAdemamixState(mu, jnp.zeros_like(param), nu)

    def advance(self, grad: Array, slots: ScaleByAdemamixState, at: At) -> ScaleByAdemamixState:
        mu, nu = super().advance(grad, ScaleByAdamState(slots.m1, slots.nu), at)
        return ScaleByAdemamixState(mu, ema(slots.m2, grad, self.b3), nu)

    def numerator(self, grad: Array, slots: ScaleByAdemamixState) -> Array:
        return super().numerator(grad, ScaleByAdamState(slots.m1, slots.nu)) + self.alpha * slots.m2


def ademamix(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    b3: ScalarOrSchedule = 0.9999,
    alpha: ScalarOrSchedule = 5.0,
    eps: ScalarOrSchedule = 1e-8,
    eps_root: ScalarOrSchedule = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """AdEMAMix: AdamW that also remembers very old gradients, for long runs (Pagliardini et al., 2024).

        m1 ← b1 · m1 + (1 − b1) · g
        m2 ← b3 · m2 + (1 − b3) · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · ((m + alpha · m2) / (√(v + eps_root) + eps) + weight_decay · θ)

    At step k, m = m1 / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 12 bytes a parameter.

    Args:
        learning_rate: A steady gradient's step at first. It grows to 1 + alpha times that as `m2` fills.
        b1: How much of the fast momentum `m1` survives a step.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        b3: How much of the slow momentum `m2` survives a step. It takes about 1 / (1 − b3) steps to fill.
        alpha: The weight of the slow momentum. With 0 this is Adam. A schedule that raises it from 0 steadies
            the start.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `m1`. 16 bits could not follow `b3`, so `m2` keeps its own.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    direction = scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype)
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))
