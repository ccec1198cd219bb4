"""COCOB: each entry bets on the sign of its next gradient, with a share of what it has won."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import Stage, chain, named
from gradx.core.module import hyper
from gradx.core.numerics import divide
from gradx.core.precision import real_like
from gradx.core.ranges import NONNEGATIVE
from gradx.core.roles import Role
from gradx.core.rule import At, Elementwise
from gradx.core.traits import ENTRYWISE
from gradx.core.types import Array, Hyper, MaskOrFn, Scalar, ScalarOrSchedule
from gradx.optimizers.common_stages import decayed
from gradx.rules import scale_by_learning_rate


class COCOBState(NamedTuple):
    init_particles: Any
    cumulative_gradients: Any
    scale: Any
    subgradients: Any
    reward: Any


class scale_by_cocob(Elementwise):
    """COCOB-Backprop: turn gradients into whole steps downhill, with no rate (Orabona and Tommasi, 2017).

    `cocob` gives the equations.

    Args:
        alpha: The first step moves each entry by 1 / alpha. Raise it for a gentler start.
        eps: Where each entry's largest gradient starts. Smaller gradients get shorter steps.
    """

    alpha: Hyper = hyper(default=100.0)
    eps: Hyper = hyper(default=1e-8, schedule=False)

    reads_params = True
    squares_gradient = True  # It squares none, but the same limit keeps its sums finite.
    traits = ENTRYWISE

    def role(self) -> Role:
        return Role.SETS_STEP

    def init_slots(self, param: Array) -> COCOBState:
        peak = real_like(param, self.eps)
        return COCOBState(param, jnp.zeros_like(param), peak, real_like(param), real_like(param))

    def advance(self, grad: Array, slots: COCOBState, at: At) -> COCOBState:
        winnings = (grad.conj() * (slots.init_particles - at.param)).real
        return slots._replace(
            cumulative_gradients=slots.cumulative_gradients - grad,
            scale=jnp.maximum(slots.scale, jnp.abs(grad)),
            subgradients=slots.subgradients + jnp.abs(grad),
            reward=jnp.maximum(slots.reward + winnings, 0),
        )

    def emit(self, grad: Array, slots: COCOBState, at: At) -> Array:
        start, lead, peak, total, reward = slots
        share = divide(lead, jnp.maximum(total + peak, self.alpha * peak))
        return (start - at.param) + share * (1 + divide(reward, peak))


def cocob(
    learning_rate: ScalarOrSchedule = 1.0,
    alpha: ScalarOrSchedule = 100.0,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: MaskOrFn = None,
) -> Stage:
    """COCOB: move each entry as a gambler bets, further the more it has won (Orabona and Tommasi, 2017).

        L ← max(L, |g|)
        G ← G + |g|
        C ← C − g
        R ← max(R + g · (θ₀ − θ), 0)
        θ ← θ₀ + C / max(G + L, alpha · L) · (1 + R / L)

    θ₀ is the params that `init` saw, L starts at `eps`, and g stands for learning_rate · (g + weight_decay · θ).

    Start from a rate of 1. It keeps 20 bytes a parameter.

    Args:
        learning_rate: Multiplies the gradients. A constant one cancels, and a schedule only weighs some steps
            above others.
        alpha: The first step moves each entry by 1 / alpha. Raise it for a gentler start.
        eps: Where L starts. Smaller gradients get shorter steps.
        weight_decay: The strength of an L2 penalty, which joins the gradient. Try 1e-4.
        mask: The leaves to decay, by default all: path globs, a tree of bools, or a function from the params to
            one.
    """
    weight = scale_by_learning_rate(named("learning_rate", learning_rate, NONNEGATIVE), flip_sign=False)
    return chain(decayed(weight_decay, mask), weight, scale_by_cocob(alpha, eps))
