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

    `mu_dtype` applies to the fast momentum alone, since 16 bits cannot follow a decay as slow as `b3`.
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
    """AdamW that also remembers very old gradients, for long runs: see `scale_by_ademamix`."""
    direction = scale_by_ademamix(b1, b2, b3, alpha, eps, eps_root, mu_dtype)
    return chain(direction, decayed(weight_decay, mask), rate(learning_rate))
