"""Recent relatives of Adam."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import norms
from gradx.core.module import BaseSchedule, decay, hyper
from gradx.core.numerics import abs_square, divide, ema, sign, sqrt
from gradx.core.ranges import LIMIT, POSITIVE
from gradx.core.rule import At, PerLeaf
from gradx.core.types import Array, Hyper
from gradx.rules.adam import Moments, ScaleByAdamState
from gradx.rules.clipping import shrinkage


class ScaleByAdemamixState(NamedTuple):
    m1: Any
    m2: Any
    nu: Any


class scale_by_ademamix(Moments):
    """AdEMAMix: Adam, with `alpha` times a second, very slow momentum added (Pagliardini et al., 2024).

    `mu_dtype` applies to the fast momentum alone, since 16 bits cannot follow a decay as slow as `b3`.
    """

    b1: Hyper = decay(0.9)
    b2: Hyper = decay(0.999)
    b3: Hyper = decay(0.9999)
    alpha: Hyper = hyper(6.0)
    eps: Hyper = hyper(1e-8)
    eps_root: Hyper = hyper(0.0)
    mu_dtype: Any = None

    def init_slots(self, param: Array) -> ScaleByAdemamixState:
        mu, nu = super().init_slots(param)
        return ScaleByAdemamixState(mu, jnp.zeros_like(param), nu)

    def advance(self, grad: Array, slots: ScaleByAdemamixState, at: At) -> ScaleByAdemamixState:
        mu, nu = super().advance(grad, ScaleByAdamState(slots.m1, slots.nu), at)
        return ScaleByAdemamixState(mu, ema(slots.m2, grad, self.b3), nu)

    def numerator(self, grad: Array, slots: ScaleByAdemamixState) -> Array:
        return super().numerator(grad, ScaleByAdamState(slots.m1, slots.nu)) + self.alpha * slots.m2


class fourth_root(BaseSchedule):
    """The fourth root of the step count."""

    def __call__(self, count: Any) -> Array:
        return jnp.asarray(count, float) ** 0.25


class scale_by_adopt(Moments):
    """ADOPT: momentum of gradients that were divided by the previous second moment (Taniguchi et al., 2024).

    The first gradient only starts the second moment. With `use_clipping`, each quotient is limited to
    `clip_value_fn(count)`.
    """

    b1: Hyper = decay(0.9)
    b2: Hyper = decay(0.9999)
    eps: Hyper = hyper(1e-6)
    mu_dtype: Any = None
    _: dataclasses.KW_ONLY
    nesterov: bool = False
    use_clipping: bool = True
    clip_value_fn: Hyper = hyper(fourth_root(), LIMIT)

    @property
    def emits_from_old_slots(self) -> bool:
        return self.nesterov

    def _quotient(self, grad: Array, nu: Array, at: At) -> Array:
        quotient = jnp.where(at.step == 1, 0, divide(grad, jnp.maximum(sqrt(nu), self.eps)))
        if not self.use_clipping:
            return quotient
        if jnp.iscomplexobj(quotient):
            return quotient * shrinkage(jnp.abs(quotient), self.clip_value_fn)
        return jnp.clip(quotient, -self.clip_value_fn, self.clip_value_fn)

    def advance(self, grad: Array, slots: ScaleByAdamState, at: At) -> ScaleByAdamState:
        mu = ema(slots.mu, self._quotient(grad, slots.nu, at), self.b1)
        return ScaleByAdamState(
            mu, jnp.where(at.step == 1, abs_square(grad), self.next_nu(grad, mu, slots.nu))
        )

    def emit(self, grad: Array, slots: ScaleByAdamState, at: At) -> Array:
        if not self.nesterov:
            return slots.mu
        return ema(self.advance(grad, slots, at).mu, self._quotient(grad, slots.nu, at), self.b1)


class scale_by_adam_atan2(Moments):
    """Adam without `eps`: `a * atan2(mu, b * √nu)`, with both moments corrected (Everett et al., 2024).

    Steps do not depend on the gradients' scale while float32 can square them, and never exceed `a * π / 2`.
    """

    b1: Hyper = decay(0.9)
    b2: Hyper = decay(0.99)
    a: Hyper = hyper(1.27)
    b: Hyper = hyper(1.0, POSITIVE)

    eps = 0.0

    def emit(self, grad: Array, slots: ScaleByAdamState, at: At) -> Array:
        mean, root = self.numerator(grad, slots), self.b * self.denominator(slots)
        height = jnp.abs(mean) if jnp.iscomplexobj(mean) else mean
        # The arc tangent of a quotient, since the derivative of `atan2` squares both and so underflows.
        angle = jnp.where(root == 0, jnp.sign(height) * (jnp.pi / 2), jnp.arctan(divide(height, root)))
        return self.a * (angle * sign(mean) if jnp.iscomplexobj(mean) else angle)


class ScaleByMarsState(NamedTuple):
    mu: Any
    nu: Any
    previous_gradient: Any


class scale_by_mars(PerLeaf):
    """MARS: Adam on gradients pushed along their last change, then clipped to norm 1 (Yuan et al., 2024).

    This is the authors' approximate form, which needs no second gradient.
    """

    b1: Hyper = decay(0.95)
    b2: Hyper = decay(0.99)
    gamma: Hyper = hyper(0.025)
    eps: Hyper = hyper(1e-8)

    squares_gradient = True

    @property
    def _adam(self) -> Moments:
        return Moments().unchecked(b1=self.b1, b2=self.b2, eps=self.eps)

    def init_slots(self, param: Array) -> ScaleByMarsState:
        mu, nu = self._adam.init_slots(param)
        return ScaleByMarsState(mu, nu, jnp.zeros_like(param))

    def advance(self, grad: Array, slots: ScaleByMarsState, at: At) -> ScaleByMarsState:
        corrected = grad + (self.gamma * self.b1.value / self.b1.rest) * (grad - slots.previous_gradient)
        clipped = corrected * shrinkage(norms.norm(corrected), 1.0)
        return self._adam.advance(clipped, slots, at)._replace(previous_gradient=grad)

    def emit(self, grad: Array, slots: ScaleByMarsState, at: At) -> Array:
        return self._adam.emit(grad, slots, at)
