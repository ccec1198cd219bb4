"""Adam and its relatives: a moving average of gradients, over a measure of their size."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core.module import decay, hyper
from gradx.core.numerics import Decay, abs_square, debiased, divide, ema, limited, nan_unless_finite, sqrt
from gradx.core.precision import real_like, slot_like, storage_dtype
from gradx.core.rule import At, Elementwise
from gradx.core.types import Array, Hyper


class ScaleByAdamState(NamedTuple):
    mu: Any
    nu: Any


class Moments(Elementwise):
    """Adam's arithmetic. Each relative declares its arguments, and changes the step in which it differs."""

    squares_gradient = True

    # Defaults for relatives that lack the argument. Unannotated, so that they fix no order of arguments.
    b1 = b2 = eps = None  # type: Any
    eps_root = 0.0  # type: Any
    mu_dtype = None  # type: Any
    nesterov = False

    def validate(self) -> None:
        if self.mu_dtype is not None:
            self.assign(mu_dtype=storage_dtype(self.mu_dtype))

    def init_slots(self, param: Array) -> Any:
        return ScaleByAdamState(slot_like(param, self.mu_dtype), real_like(param))

    def advance(self, grad: Array, slots: Any, at: At) -> Any:
        mu = ema(slots.mu, grad, self.b1)
        return slots._replace(mu=mu, nu=self.next_nu(grad, mu, slots.nu))

    def next_nu(self, grad: Array, mu: Array, nu: Array) -> Array:
        """The second moment after this step, given the new first moment."""
        return ema(nu, abs_square(grad), self.b2)

    def numerator(self, grad: Array, slots: Any) -> Array:
        """The corrected first moment, or with `nesterov` its forecast for the next step (Dozat, 2016)."""
        b1 = self.b1
        if not self.nesterov:
            return debiased(slots.mu, b1)
        return b1.value / (b1.rest + b1.value * b1.mass) * slots.mu + b1.rest / b1.mass * grad

    def denominator(self, slots: Any) -> Array:
        """The root of the corrected second moment, kept away from zero."""
        return sqrt(debiased(slots.nu, self.b2) + self.eps_root) + self.eps

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        return divide(self.numerator(grad, slots), self.denominator(slots))


def adam_moments(grad: Array, slots: Any, b1: Decay, b2: Decay) -> Any:
    """For other methods that run Adam inside: `slots`, once their `mu` and `nu` have seen `grad`."""
    return Moments().unchecked(b1=b1, b2=b2).advance(grad, slots, At(None, grad))


def adam_direction(slots: Any, b1: Decay, b2: Decay, eps: Any) -> Array:
    """Adam's direction, from the slots that `adam_moments` gave."""
    return Moments().unchecked(b1=b1, b2=b2, eps=eps).emit(slots.mu, slots, At(None, eps))


class scale_by_adam(Moments):
    """Adam's direction, `mu / (√(nu + eps_root) + eps)` with both moments corrected (Kingma and Ba, 2015).

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)
    mu_dtype: Any = None
    _: dataclasses.KW_ONLY
    nesterov: bool = False


class ScaleByAmsgradState(NamedTuple):
    mu: Any
    nu: Any
    nu_max: Any


class scale_by_amsgrad(Moments):
    """Adam, dividing by the largest second moment seen so far (Reddi et al., 2018).

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. The lower it is, the more one spike raises the maximum for good.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        bias_correction_mu: Whether to correct `mu` for its start at 0. Without that, early steps are shorter.
        bias_correction_nu: Whether to correct `nu` before the maximum. Without that, early steps are longer.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)
    mu_dtype: Any = None
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True

    def init_slots(self, param: Array) -> ScaleByAmsgradState:
        return ScaleByAmsgradState(slot_like(param, self.mu_dtype), real_like(param), real_like(param))

    def advance(self, grad: Array, slots: ScaleByAmsgradState, at: At) -> ScaleByAmsgradState:
        slots = super().advance(grad, slots, at)
        nu = debiased(slots.nu, self.b2) if self.bias_correction_nu else slots.nu
        return slots._replace(nu_max=jnp.maximum(slots.nu_max, nu))

    def numerator(self, grad: Array, slots: ScaleByAmsgradState) -> Array:
        return super().numerator(grad, slots) if self.bias_correction_mu else slots.mu

    def denominator(self, slots: ScaleByAmsgradState) -> Array:
        return sqrt(slots.nu_max + self.eps_root) + self.eps


class scale_by_adamax(Moments):
    """Adam, dividing by a decaying maximum of |grad| (Kingma and Ba, 2015).

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of the maximum survives a step. Lower it to recover sooner from one huge gradient.
        eps: The floor on `nu`. Gradients well below this size get shorter steps.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-8)

    def next_nu(self, grad: Array, mu: Array, nu: Array) -> Array:
        return jnp.maximum(jnp.abs(grad) + self.eps, self.b2.value * nu)

    def denominator(self, slots: ScaleByAdamState) -> Array:
        return slots.nu


class scale_by_belief(Moments):
    """AdaBelief: Adam, dividing by how far gradients stray from their average (Zhuang et al., 2020).

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. Lower it, say to 0.95, if the loss spikes.
        eps: Added to the root. Raise it to shorten the steps where gradients hardly vary.
        eps_root: Added to `nu` at each step, so it builds up to a floor of eps_root / (1 − b2).
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-16)
    eps_root: Hyper = hyper(default=1e-16)
    _: dataclasses.KW_ONLY
    nesterov: bool = False

    def next_nu(self, grad: Array, mu: Array, nu: Array) -> Array:
        return ema(nu, abs_square(grad - mu), self.b2) + self.eps_root

    def denominator(self, slots: ScaleByAdamState) -> Array:
        return sqrt(debiased(slots.nu, self.b2)) + self.eps


class scale_by_yogi(Moments):
    """Adam, with a second moment that changes by a fixed share of grad² at each step (Zaheer et al., 2018).

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: `nu` moves by 1 − b2 of g² in a step. Lower it to adapt faster.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        initial_accumulator_value: Where `nu` starts. A larger value softens the first steps.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-3)
    eps_root: Hyper = hyper(default=0.0)
    initial_accumulator_value: Hyper = hyper(default=1e-6, schedule=False)

    def init_slots(self, param: Array) -> ScaleByAdamState:
        return ScaleByAdamState(jnp.zeros_like(param), real_like(param, self.initial_accumulator_value))

    def next_nu(self, grad: Array, mu: Array, nu: Array) -> Array:
        square = abs_square(grad)
        return nu + self.b2.rest * jnp.sign(square - nu) * square


def _effective_length(b2: Decay, step: Array) -> Array:
    """RAdam's ρ = (1 + b) / (1 - b) - 2 k bᵏ / (1 - bᵏ), whose two terms nearly cancel when b is near 1.

    With b = exp(-x) and L(y) = coth(y) - 1 / y, it equals k + L(x / 2) - k L(k x / 2), which does not cancel.
    """

    def langevin(y: Array) -> Array:
        small, large = jnp.minimum(y, 0.1), jnp.maximum(y, 0.1)
        coefficients = jnp.array([2 / 93555, -1 / 4725, 2 / 945, -1 / 45, 1 / 3], y.dtype)
        return jnp.where(
            y < 0.1, small * jnp.polyval(coefficients, small**2), 1 / jnp.tanh(large) - 1 / large
        )

    early = b2.mass < 0.5
    half = -jnp.log1p(-jnp.where(early, b2.rest, 0.5)) / 2
    direct = (1 + b2.value) / b2.rest - 2 * step * jnp.where(early, 0, b2.value**step) / b2.mass
    return jnp.where(early, step + langevin(half) - step * langevin(step * half), direct)


class scale_by_radam(Moments):
    """Rectified Adam: momentum until the second moment has `threshold` samples' worth (Liu et al., 2020).

    Args:
        b1: How much of `mu` survives a step. Higher is smoother but slower to turn; 0 means no momentum.
        b2: How much of `nu` survives a step. The warm-up lasts a few times 1 / (1 − b2) steps.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
        threshold: How many samples' worth `nu` needs before it is used; at least 4. Until then, for about
            this many steps, the update is plain momentum and grows with the gradient.
        nesterov: Whether to step by a forecast of the next `mu`, as `nadam` does, which reacts sooner.
    """

    b1: Hyper = decay(default=0.9)
    b2: Hyper = decay(default=0.999)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)
    threshold: Hyper = hyper(default=5.0, within="[4, inf]")
    _: dataclasses.KW_ONLY
    nesterov: bool = False

    def common(self, step: Array) -> tuple[Array, Array]:
        length, limit = _effective_length(self.b2, step), (1 + self.b2.value) / self.b2.rest
        ready = length >= self.threshold
        length, limit = jnp.where(ready, length, 5), jnp.where(ready, limit, 5)
        return ready, sqrt(divide((length - 4) * (1 - 2 / length), (limit - 4) * (1 - 2 / limit)))

    def emit(self, grad: Array, slots: ScaleByAdamState, at: At) -> Array:
        ready, rectifier = at.common
        return jnp.where(ready, rectifier * super().emit(grad, slots, at), self.numerator(grad, slots))


class ScaleByAdanState(NamedTuple):
    m: Any
    v: Any
    g: Any
    n: Any


class scale_by_adan(Elementwise):
    """Adan: Adam with a third average, of the change in the gradient (Xie et al., 2022).

    `adan` gives the equations.

    Args:
        b1: How much of `m`, the average gradient, survives a step. Higher is smoother but slower to turn.
        b2: The decay of `v`, the average change in the gradient, and also the weight given to that change.
        b3: How much of `n` survives a step. It remembers about 1 / (1 − b3) steps.
        eps: Gradients well below this size get shorter steps. Raise it if tiny gradients cause jumps.
        eps_root: Like `eps`, but inside the root, so it is compared with squared gradients.
    """

    b1: Hyper = decay(default=0.98)
    b2: Hyper = decay(default=0.92)
    b3: Hyper = decay(default=0.99)
    eps: Hyper = hyper(default=1e-8)
    eps_root: Hyper = hyper(default=0.0)

    def init_slots(self, param: Array) -> ScaleByAdanState:
        zeros = jnp.zeros_like(param)
        return ScaleByAdanState(m=zeros, v=zeros, n=real_like(param), g=zeros)

    def advance(self, grad: Array, slots: ScaleByAdanState, at: At) -> ScaleByAdanState:
        given, grad = grad, limited(grad)
        change = jnp.where(at.step == 1, 0, grad - slots.g)
        v = ema(slots.v, change, self.b2)
        n = ema(slots.n, abs_square(grad + self.b2.value * change), self.b3) + nan_unless_finite(given)
        # Adding zeros made from v and n has XLA overwrite g after they have read it, and not copy it.
        g = grad + nan_unless_finite(v) + nan_unless_finite(n)
        return ScaleByAdanState(m=ema(slots.m, grad, self.b1), v=v, g=g, n=n)

    def emit(self, grad: Array, slots: ScaleByAdanState, at: At) -> Array:
        forecast = debiased(slots.m, self.b1) + self.b2.value * debiased(slots.v, self.b2)
        return divide(forecast, sqrt(debiased(slots.n, self.b3) + self.eps_root) + self.eps)
