"""The classic methods as course notes write them.

Below, g is the gradient, t the step size and k = 1, 2, ... the step. All state starts at zero, and every
argument may be a schedule, whose step 0 is k = 1.
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp

from gradx import rules
from gradx.conventions.variants import rms_from_zero
from gradx.core import At, Context, Elementwise, Hyper, Stage, chain, decay, hyper, named, safe_increment
from gradx.core.context import each
from gradx.core.ranges import UNIT
from gradx.core.types import Array, Leaves, ScalarOrSchedule
from gradx.optimizers.pieces import rate
from gradx.rules.adam import Moments
from gradx.rules.scaling import negate

__all__ = ["adadelta", "adagrad", "adam", "gradient_descent", "momentum", "nadam", "nesterov", "rmsprop"]


def gradient_descent(learning_rate: ScalarOrSchedule) -> Stage:
    """θ ← θ − t g."""
    return chain(rate(learning_rate))


def momentum(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Stage:
    """v ← γ v + t g; θ ← θ − v. The rate is inside the velocity, so a new rate acts gradually."""
    return chain(rate(learning_rate), rules.trace(named("momentum", momentum)))


def nesterov(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Stage:
    """v ← γ v + t ∇f(θ − γ v); θ ← θ − v, exactly, even as t and γ change.

    Your `params` are the look-ahead point θ − γ v, where the gradient is taken. `gradx.eval_params` gives θ.
    """
    return chain(rate(learning_rate), look_ahead(momentum))


def adagrad(learning_rate: ScalarOrSchedule, eps: ScalarOrSchedule = 1e-6) -> Stage:
    """s ← s + g²; θ ← θ − t g / √(s + ε)."""
    return chain(rss_from_zero(eps), rate(learning_rate))


def rmsprop(
    learning_rate: ScalarOrSchedule, decay: ScalarOrSchedule = 0.999, eps: ScalarOrSchedule = 1e-6
) -> Stage:
    """s ← ρ s + (1 − ρ) g²; θ ← θ − t g / √(s + ε)."""
    return chain(rms_from_zero(decay, eps), rate(learning_rate))


def adadelta(decay: ScalarOrSchedule = 0.95, eps: ScalarOrSchedule = 1e-6) -> Stage:
    """s as in `rmsprop`; d = g √(r + ε) / √(s + ε); r ← ρ r + (1 − ρ) d²; θ ← θ − d (Zeiler, 2012)."""
    return chain(rules.scale_by_adadelta(named("decay", decay), eps), negate())


def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
) -> Stage:
    """θ ← θ − t v̂ / √(ŝ + ε), where v and s average g and g², v̂ = v / (1 − b1ᵏ) and ŝ = s / (1 − b2ᵏ)."""
    return chain(textbook_adam(b1, b2, named("eps", eps), nesterov=False), rate(learning_rate))


def nadam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
) -> Stage:
    """`adam` with v̂ = b1 v / (1 − b1ᵏ⁺¹) + (1 − b1) g / (1 − b1ᵏ) (Dozat, 2016)."""
    return chain(textbook_adam(b1, b2, named("eps", eps), nesterov=True), rate(learning_rate))


class rss_from_zero(rules.scale_by_rss):
    """`scale_by_rss` without the choice of a starting value."""

    initial_accumulator_value: ClassVar[float] = 0.0  # type: ignore[misc]


class textbook_adam(Moments):
    """Adam's direction, with its only ε inside the root."""

    b1: Hyper = decay()
    b2: Hyper = decay()
    eps_root: Hyper = hyper()
    nesterov: bool = False

    eps = 0.0


class LookAheadState(NamedTuple):
    lead: Any


class look_ahead(Elementwise):
    """Nesterov's momentum, for descent steps taken at the look-ahead point.

    The slot `lead` is `params - θ`: the velocity times the momentum with which the params were placed ahead.
    So θ can be recovered whatever the momentum is changed to afterwards.
    """

    momentum: Hyper = hyper(within=UNIT)

    def at(self, count: Any) -> Self:
        # This step places the params for the next one, so it needs the next one's momentum.
        return super().at(safe_increment(count))

    def init_slots(self, param: Array) -> LookAheadState:
        return LookAheadState(jnp.zeros_like(param))

    def advance(self, grad: Array, slots: LookAheadState, at: At) -> LookAheadState:
        return LookAheadState(self.momentum * (slots.lead + grad))

    def emit(self, grad: Array, slots: LookAheadState, at: At) -> Array:
        return grad + slots.lead

    def report(self, params: Leaves, slots: LookAheadState, ctx: Context) -> Leaves:
        return each(jnp.subtract, params, ctx.layout.read(slots.lead))
