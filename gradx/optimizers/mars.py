"""MARS: Adam with less variance."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, norms
from gradx.core.module import decay, hyper
from gradx.core.precision import real_like
from gradx.core.rule import At, PerLeaf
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
    """

    b1: Hyper = decay(default=0.95)
    b2: Hyper = decay(default=0.99)
    gamma: Hyper = hyper(default=0.025)
    eps: Hyper = hyper(default=1e-8)

    squares_gradient = True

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
    """AdamW with less variance on the matrices: see `scale_by_mars`. Start from a rate of 3e-3.

    The authors' code is `matrices="2d", adam_weight_decay=0.1`. Those are not the defaults, since a scanned model's
    matrices have three axes and its biases two, and `weight_decay=0` should decay nothing.
    """
    direction = scale_by_mars(b1, b2, gamma, eps)
    decay, adam = decayed(weight_decay, weight_decay_mask), side_adam(adam_b1, adam_b2)
    chosen = WholeLeaves.of(matrices)
    return with_adamw(chosen, direction, decay, learning_rate, adam, adam_weight_decay, adam_learning_rate)
