"""MARS: Adam with less variance."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, norms
from gradx.core.module import decay, hyper
from gradx.core.precision import real_like
from gradx.core.rule import At, PerLeaf
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper, MaskOrFn, ScalarOrSchedule
from gradx.core.views import WholeLeaves
from gradx.optimizers.common_stages import decayed, side_adam, with_adamw
from gradx.rules.adam import adam_direction, adam_moments
from gradx.rules.clipping import shrinkage


class ScaleByMarsState(NamedTuple):
    mu: Any
    nu: Any
    previous_gradient: Any


class scale_by_mars(PerLeaf):
    """MARS: Adam on gradients pushed along their last change, then clipped to norm 1 (Yuan et al., 2024).

    This is the authors' approximate form, which needs no second gradient.

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        gamma: How far to push each gradient along its last change. With 0 this is Adam on clipped gradients.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
    """

    b1: Hyper = decay(default=0.95)
    b2: Hyper = decay(default=0.99)
    gamma: Hyper = hyper(default=0.025)
    eps: Hyper = hyper(default=1e-8)

    squares_gradient = True
    traits = DIAGONAL

    def init_slots(self, param: Array) -> ScaleByMarsState:
        return ScaleByMarsState(jnp.zeros_like(param), real_like(param), jnp.zeros_like(param))

    def advance(self, grad: Array, slots: ScaleByMarsState, at: At) -> ScaleByMarsState:
        corrected = grad + (self.gamma * self.b1.value / self.b1.rest) * (grad - slots.previous_gradient)
        clipped = corrected * shrinkage(norms.norm(corrected), 1.0)
        return adam_moments(clipped, slots, self.b1, self.b2)._replace(previous_gradient=grad)

    def emit(self, grad: Array, slots: ScaleByMarsState, at: At) -> Array:
        return adam_direction(slots, self.b1, self.b2, self.eps)


def mars(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.95,
    b2: ScalarOrSchedule = 0.99,
    gamma: ScalarOrSchedule = 0.025,
    eps: ScalarOrSchedule = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: MaskOrFn = None,
    *,
    matrices: MaskOrFn = "all",
    adam_b1: ScalarOrSchedule = 0.9,
    adam_b2: ScalarOrSchedule = 0.95,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
) -> Stage:
    """MARS: AdamW on gradients that are corrected to vary less, for the matrices (Yuan et al., 2024).

        c  ← g + gamma · b1 / (1 − b1) · (g − the previous g), shrunk to a norm of at most 1 in each leaf
        mu ← b1 · mu + (1 − b1) · c
        nu ← b2 · nu + (1 − b2) · c²
        θ  ← θ − learning_rate · (m / (√v + eps) + weight_decay · θ)

    At step k, m = mu / (1 − b1ᵏ) and v = nu / (1 − b2ᵏ). The authors' code is `matrices="2d", adam_weight_decay=0.1`.
    Those are not the defaults, since a scanned model's matrices have three axes and its biases two, and
    `weight_decay=0` should decay nothing.

    Start from a rate of 3e-3. It keeps 12 bytes a parameter for the matrices, and 8 for other leaves.

    Args:
        learning_rate: About how far an entry with a steady gradient moves in a step.
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn.
        b2: How much of `nu` survives a step. It remembers about 1 / (1 − b2) steps.
        gamma: How far to push each gradient along its last change. With 0 this is Adam on clipped gradients.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        weight_decay: Each step takes `learning_rate * weight_decay` of a matrix away. It leaves AdamW's leaves
            alone.
        weight_decay_mask: The matrices to decay, by default all: path globs, a tree of bools, or a function
            from the params to one.
        matrices: The leaves to take, as in `matrix_shapes`. The others get AdamW.
        adam_b1: AdamW's `b1`, for the other leaves.
        adam_b2: AdamW's `b2`, for the other leaves.
        adam_weight_decay: The weight decay of the other leaves.
        adam_learning_rate: The rate of the other leaves, by default `learning_rate`.
    """
    direction = scale_by_mars(b1, b2, gamma, eps)
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2)
    chosen = WholeLeaves.of(matrices)
    return with_adamw(chosen, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
