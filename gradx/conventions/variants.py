"""Rules that more than one convention needs. Each is a rule of `gradx.rules` with one step changed."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp

from gradx import rules
from gradx.core import At, Hyper, decay, hyper
from gradx.core.numerics import Decay, divide, ema
from gradx.core.types import Array
from gradx.rules.adam import Moments, ScaleByAmsgradState


class rms_from_zero(rules.scale_by_rms):
    """`scale_by_rms` without the choice of a starting value."""

    initial_scale: ClassVar[float] = 0.0  # type: ignore[misc]


class stddev_from_zero(rules.scale_by_stddev):
    """`scale_by_stddev` without the choice of a starting value."""

    initial_scale: ClassVar[float] = 0.0  # type: ignore[misc]


class AdamArguments(Moments):
    """The three numbers that PyTorch and Keras give each of Adam's relatives."""

    b1: Hyper = decay()
    b2: Hyper = decay()
    eps: Hyper = hyper()


class RawMaximum(AdamArguments):
    """With `amsgrad`, the maximum is taken over the second moments before they are corrected."""

    amsgrad: bool = False

    def init_slots(self, param: Array) -> Any:
        slots = super().init_slots(param)
        return ScaleByAmsgradState(slots.mu, slots.nu, nu_max=slots.nu) if self.amsgrad else slots

    def advance(self, grad: Array, slots: Any, at: At) -> Any:
        slots = super().advance(grad, slots, at)
        return slots._replace(nu_max=jnp.maximum(slots.nu_max, slots.nu)) if self.amsgrad else slots

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        return super().emit(grad, slots._replace(nu=slots.nu_max) if self.amsgrad else slots, at)


class WarmingNadamState(NamedTuple):
    mu: Any
    nu: Any
    momentum_mass: Any


class WarmingNadam(AdamArguments):
    """Nadam whose look-ahead momentum at step k is `b1 * (1 - 0.5 * 0.96 ** (k * momentum_decay))`.

    The slot `momentum_mass` is 1 minus the product of those momenta so far.
    """

    momentum_decay = 1.0  # type: Any
    shared = ("momentum_mass",)

    def init_slots(self, param: Array) -> WarmingNadamState:
        mu, nu = super().init_slots(param)
        return WarmingNadamState(mu, nu, jnp.zeros((), nu.dtype))

    def common(self, step: Array) -> tuple[Decay, ...]:
        momenta = (self.b1.value * (1 - 0.5 * 0.96 ** (k * self.momentum_decay)) for k in (step, step + 1))  # type: ignore[union-attr]
        return tuple(Decay(momentum, 1 - momentum) for momentum in momenta)

    def advance(self, grad: Array, slots: WarmingNadamState, at: At) -> WarmingNadamState:
        mass = _gathered(slots.momentum_mass, at.common[0])
        return super().advance(grad, slots, at)._replace(momentum_mass=mass)

    def emit(self, grad: Array, slots: WarmingNadamState, at: At) -> Array:
        (now, following), mass = at.common, slots.momentum_mass
        forecast = following.value / _gathered(mass, following) * slots.mu + now.rest / mass * grad
        return divide(forecast, self.denominator(slots))


def _gathered(mass: Array, momentum: Decay) -> Array:
    return ema(mass, jnp.ones_like(mass), momentum)
