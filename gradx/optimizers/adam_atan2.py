"""Adam without `eps`."""

from __future__ import annotations

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.module import decay, hyper
from gradx.core.numerics import (
    divide,
    sign,
)
from gradx.core.ranges import POSITIVE
from gradx.core.rule import At
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed, rate
from gradx.rules.adam import Moments, ScaleByAdamState


class scale_by_adam_atan2(Moments):
    """Adam without `eps`: `a * atan2(mu, b * √nu)`, with both moments corrected (Everett et al., 2024).

    Steps do not depend on the gradients' scale while float32 can square them, and never exceed `a * π / 2`.

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        a: Scales every step. At 1.27, about 4 / π, a steady gradient steps as far as under Adam.
        b: Scales the root. Raising `a` and `b` together comes closer to Adam, and allows longer steps.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.99)
    a: Hyper = hyper(default=1.27)
    b: Hyper = hyper(default=1.0, within=POSITIVE)

    eps = 0.0

    def emit(self, grad: Array, slots: ScaleByAdamState, at: At) -> Array:
        mean, root = self.numerator(grad, slots), self.b * self.denominator(slots)
        height = jnp.abs(mean) if jnp.iscomplexobj(mean) else mean
        # The arc tangent of a quotient, since the derivative of `atan2` squares both and so underflows.
        angle = jnp.where(root == 0, jnp.sign(height) * (jnp.pi / 2), jnp.arctan(divide(height, root)))
        return self.a * (angle * sign(mean) if jnp.iscomplexobj(mean) else angle)


def adam_atan2(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.99,
    a: ScalarOrSchedule = 1.27,
    b: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """AdamW with no `eps` to tune as the model grows, and with bounded steps (Everett et al., 2024).

        mu ← b1 · mu + (1 − b1) · g
        nu ← b2 · nu + (1 − b2) · g²
        θ  ← θ − learning_rate · (a · atan2(m, b · √v) + weight_decay · θ)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far an entry with a steady gradient moves in a step.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        a: Scales every step. At 1.27, about 4 / π, a steady gradient steps as far as under Adam.
        b: Scales the root. Raising `a` and `b` together comes closer to Adam, and allows longer steps.
        weight_decay: Each step takes `learning_rate * weight_decay` of a param away. Try 0.01 to 0.1.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    return chain(scale_by_adam_atan2(b1, b2, a, b), decayed(weight_decay, mask), rate(learning_rate))
