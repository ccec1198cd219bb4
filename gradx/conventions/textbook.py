"""The classic methods as course notes write them.

Below, θ is a param, g its gradient and k = 1, 2, ... the step. All state starts at zero, and every
argument may be a schedule, whose step 0 is k = 1.
"""

from __future__ import annotations  # So that `help` shows the aliases by name.

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp

from gradx import rules
from gradx.conventions.variants import rms_from_zero
from gradx.core import At, Context, Elementwise, Hyper, Stage, chain, decay, hyper, named, safe_increment
from gradx.core.context import each, overlay
from gradx.core.eval_points import Reader
from gradx.core.ranges import UNIT
from gradx.core.traits import ENTRYWISE
from gradx.core.types import Array, Leaves, ScalarOrSchedule
from gradx.optimizers.common_stages import rate
from gradx.rules.adam import Moments
from gradx.rules.scaling import negate

__all__ = ["adadelta", "adagrad", "adam", "gradient_descent", "momentum", "nadam", "nesterov", "rmsprop"]


def gradient_descent(learning_rate: ScalarOrSchedule) -> Stage:
    """Step straight downhill (Cauchy, 1847).

        θ ← θ − learning_rate · g

    Start from a rate of 0.1. It keeps 0 bytes a parameter.

    Args:
        learning_rate: On a quadratic, it converges if this is below 2 over the largest curvature.
    """
    return chain(rate(learning_rate))


def momentum(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Stage:
    """The heavy ball, which gathers speed along a valley (Polyak, 1964).

        v ← momentum · v + learning_rate · g
        θ ← θ − v

    Start from a rate of 0.01. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The push from a gradient of 1. It is inside the velocity, so a new rate acts gradually.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
    """
    return chain(rate(learning_rate), rules.trace(named("momentum", momentum)))


def nesterov(learning_rate: ScalarOrSchedule, momentum: ScalarOrSchedule = 0.9) -> Stage:
    """Momentum with the gradient taken where the velocity is about to lead (Nesterov, 1983).

        v ← momentum · v + learning_rate · ∇f(θ − momentum · v)
        θ ← θ − v

    This holds exactly, even as the arguments change. Your `params` are the look-ahead point θ − momentum · v,
    where the gradient is taken. `gradx.eval_params` gives θ.

    Start from a rate of 0.01. It keeps 4 bytes a parameter.

    Args:
        learning_rate: The push from a gradient of 1. It is inside the velocity, so a new rate acts gradually.
        momentum: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
    """
    return chain(rate(learning_rate), look_ahead(momentum))


def adagrad(learning_rate: ScalarOrSchedule, eps: ScalarOrSchedule = 1e-6) -> Stage:
    """Adagrad: each entry's steps shrink as its gradients add up (Duchi et al., 2011).

        s ← s + g²
        θ ← θ − learning_rate · g / √(s + eps)

    Start from a rate of 0.1. It keeps 4 bytes a parameter.

    Args:
        learning_rate: About the length of each entry's first step. Steady steps fall as 1 / √k from there.
        eps: It is inside the root, so gradients well below √eps get shorter steps.
    """
    return chain(rss_from_zero(eps), rate(learning_rate))


def rmsprop(
    learning_rate: ScalarOrSchedule, decay: ScalarOrSchedule = 0.999, eps: ScalarOrSchedule = 1e-6
) -> Stage:
    """RMSProp, which is Adagrad that forgets (Tieleman and Hinton, 2012).

        s ← decay · s + (1 − decay) · g²
        θ ← θ − learning_rate · g / √(s + eps)

    Start from a rate of 1e-3. It keeps 4 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        decay: How much of `s` survives a step. The first step is 1 / √(1 − decay) times the rate.
        eps: It is inside the root, so gradients well below √eps get shorter steps.
    """
    return chain(rms_from_zero(decay, eps), rate(learning_rate))


def adadelta(decay: ScalarOrSchedule = 0.95, eps: ScalarOrSchedule = 1e-6) -> Stage:
    """Adadelta, which sizes each step from the steps before it (Zeiler, 2012).

        s ← decay · s + (1 − decay) · g²
        d = g · √(r + eps) / √(s + eps)
        r ← decay · r + (1 − decay) · d²
        θ ← θ − d

    It has no rate to choose. It keeps 8 bytes a parameter.

    Args:
        decay: How much of both averages survives a step. They remember about 1 / (1 − decay) steps.
        eps: Sets the first steps, which are a few times √eps long. Raise it if the start is slow.
    """
    return chain(rules.scale_by_adadelta(named("decay", decay), eps), negate())


def adam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
) -> Stage:
    """Adam (Kingma and Ba, 2015), with `eps` inside the root.

        v ← b1 · v + (1 − b1) · g
        s ← b2 · s + (1 − b2) · g²
        θ ← θ − learning_rate · v̂ / √(ŝ + eps)

    At step k, v̂ = v / (1 − b1ᵏ) and ŝ = s / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `v` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `s` survives a step. It remembers about 1 / (1 − b2) steps.
        eps: It is inside the root, so gradients well below √eps get shorter steps.
    """
    return chain(textbook_adam(b1, b2, named("eps", eps), nesterov=False), rate(learning_rate))


def nadam(
    learning_rate: ScalarOrSchedule,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-6,
) -> Stage:
    """Adam with Nesterov momentum (Dozat, 2016), and with `eps` inside the root.

        v ← b1 · v + (1 − b1) · g
        s ← b2 · s + (1 − b2) · g²
        θ ← θ − learning_rate · v̂ / √(ŝ + eps)

    At step k, v̂ = b1 · v / (1 − b1ᵏ⁺¹) + (1 − b1) · g / (1 − b1ᵏ) and ŝ = s / (1 − b2ᵏ).

    Start from a rate of 1e-3. It keeps 8 bytes a parameter.

    Args:
        learning_rate: About how far each entry moves in a step while its gradient is steady.
        b1: How much of `v` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `s` survives a step. It remembers about 1 / (1 − b2) steps.
        eps: It is inside the root, so gradients well below √eps get shorter steps.
    """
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

    def eval_point(self, params: Leaves, read: Reader) -> Leaves:
        return overlay(each(jnp.subtract, params, read(self.lead)), params)


class look_ahead(Elementwise):
    """Nesterov's momentum, for descent steps taken at the look-ahead point.

    The slot `lead` is `params - θ`: the velocity times the momentum with which the params were placed ahead.
    So θ can be recovered whatever the momentum is changed to afterwards.
    """

    momentum: Hyper = hyper(within=UNIT)

    traits = ENTRYWISE.but(
        keeps_iterate=True,
        remedy="Use {other} with sgd(rate, momentum, nesterov=True), which keeps no second point.",
    )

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
        return slots.eval_point(params, ctx.layout.read)
