"""MADGRAD: dual averaging, with momentum and a cube root."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain
from gradx.core.module import decay, hyper
from gradx.core.numerics import abs_square, below_overflow, divide
from gradx.core.precision import real_like
from gradx.core.roles import Role
from gradx.core.rule import At, Elementwise
from gradx.core.traits import ENTRYWISE
from gradx.core.types import Array, Hyper, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed


class MadgradState(NamedTuple):
    x0: Any
    s: Any
    grad_sum_sq: Any


def _cube_root(x: Array) -> Array:
    # A CPU has vector instructions for these, and none for `cbrt`. The derivative at 0 is 0.
    return jnp.where(x == 0, 0, jnp.exp(jnp.log(jnp.where(x == 0, 1, x)) * (1 / 3)))


class scale_by_madgrad(Elementwise):
    """MADGRAD: turn gradients into whole steps downhill (Defazio and Jelassi, 2021).

    `madgrad` gives the equations.

    Args:
        learning_rate: The weight of each gradient in the sums. Steps grow as its power 2/3.
        momentum: The share of the way to the target that a step leaves untravelled.
        eps: Added to the rate, and to the cube root.
    """

    learning_rate: Hyper = hyper()
    momentum: Hyper = decay(default=0.9)
    eps: Hyper = hyper(default=1e-6)

    reads_params = True
    squares_gradient = True
    traits = ENTRYWISE

    def role(self) -> Role:
        return Role.SETS_STEP

    def init_slots(self, param: Array) -> MadgradState:
        return MadgradState(param, jnp.zeros_like(param), real_like(param))

    def common(self, step: Array) -> Array:
        return (self.learning_rate + self.eps) * jnp.sqrt(step)

    def advance(self, grad: Array, slots: MadgradState, at: At) -> MadgradState:
        squares = below_overflow(slots.grad_sum_sq + at.common * abs_square(grad))
        return MadgradState(slots.x0, slots.s + at.common * grad, squares)

    def emit(self, grad: Array, slots: MadgradState, at: At) -> Array:
        offset = divide(slots.s, _cube_root(slots.grad_sum_sq) + self.eps)
        return self.momentum.rest * ((slots.x0 - at.param) - offset)


def madgrad(
    learning_rate: ScalarOrSchedule,
    momentum: ScalarOrSchedule = 0.9,
    weight_decay: ScalarOrSchedule = 0.0,
    eps: ScalarOrSchedule = 1e-6,
) -> Stage:
    """MADGRAD: move toward a point that the sum of all gradients sets (Defazio and Jelassi, 2021).

        s ← s + λ · g
        v ← v + λ · g²
        θ ← momentum · θ + (1 − momentum) · (θ₀ − s / (∛v + eps))

    θ₀ is the params that `init` saw, and at step k, λ = (learning_rate + eps) · √k.

    Start from a rate of 1e-2. It keeps 12 bytes a parameter.

    Args:
        learning_rate: The weight of each gradient in the sums. Neither SGD's nor Adam's rate carries over.
        momentum: The share of the way to the target that a step leaves untravelled.
        weight_decay: The strength of an L2 penalty, which joins the gradient. The authors often use none.
        eps: Added to the rate, and to the cube root.
    """
    return chain(decayed(weight_decay), scale_by_madgrad(learning_rate, momentum, eps))
