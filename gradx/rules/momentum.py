"""Rules that remember past gradients."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import numerics
from gradx.core.module import decay, hyper
from gradx.core.precision import slot_like, storage_dtype
from gradx.core.ranges import ANY, BELOW_ONE, UNIT, check_choice, check_range
from gradx.core.rule import At, Elementwise
from gradx.core.types import Array, Hyper


class TraceState(NamedTuple):
    trace: Any


class trace(Elementwise):
    """Heavy-ball momentum: `trace = grad + decay * trace` (Polyak, 1964).

    With `nesterov`, the update is `grad + decay * trace`, using the new trace (Sutskever et al., 2013).
    """

    decay: Hyper = hyper(within=UNIT)
    nesterov: bool = False
    accumulator_dtype: Any = None

    def validate(self) -> None:
        self.assign(accumulator_dtype=storage_dtype(self.accumulator_dtype))

    def init_slots(self, param: Array) -> TraceState:
        return TraceState(slot_like(param, self.accumulator_dtype))

    def advance(self, grad: Array, slots: TraceState, at: At) -> TraceState:
        return TraceState(grad + self.decay * slots.trace)

    def emit(self, grad: Array, slots: TraceState, at: At) -> Array:
        return grad + self.decay * slots.trace if self.nesterov else slots.trace


class EmaState(NamedTuple):
    ema: Any


class ema(Elementwise):
    """Replace updates by their moving average, corrected for its start at zero if `debias`."""

    decay: Hyper = decay(within=UNIT)
    debias: bool = True
    accumulator_dtype: Any = None

    def validate(self) -> None:
        self.assign(accumulator_dtype=storage_dtype(self.accumulator_dtype))
        if self.debias and not callable(self.decay):
            check_range(self.decay, BELOW_ONE, f"ema: with debias, {self.public_name('decay')}")

    def init_slots(self, param: Array) -> EmaState:
        return EmaState(slot_like(param, self.accumulator_dtype))

    def advance(self, grad: Array, slots: EmaState, at: At) -> EmaState:
        return EmaState(numerics.ema(slots.ema, grad, self.decay))

    def emit(self, grad: Array, slots: EmaState, at: At) -> Array:
        return numerics.debiased(slots.ema, self.decay) if self.debias else slots.ema


class ScaleByLionState(NamedTuple):
    mu: Any


class scale_by_lion(Elementwise):
    """The sign of a blend, by `b1`, of the gradient and its moving average, by `b2` (Chen et al., 2023).

    `mode="smooth"` takes `tanh(smooth_beta * x)` in place of the sign, and `"refined"` limits x to size 1.
    """

    b1: Hyper = decay(0.9, UNIT)
    b2: Hyper = decay(0.99, UNIT)
    mu_dtype: Any = None
    _: dataclasses.KW_ONLY
    mode: str = "hard"
    smooth_beta: Hyper = hyper(1.0)

    def validate(self) -> None:
        self.assign(mu_dtype=storage_dtype(self.mu_dtype))
        check_choice(self.mode, ("hard", "smooth", "refined"), "scale_by_lion: mode")

    def init_slots(self, param: Array) -> ScaleByLionState:
        return ScaleByLionState(slot_like(param, self.mu_dtype))

    def advance(self, grad: Array, slots: ScaleByLionState, at: At) -> ScaleByLionState:
        return ScaleByLionState(numerics.ema(slots.mu, grad, self.b2))

    @property
    def emits_from_old_slots(self) -> bool:
        # The blend can be recovered from the new average, unless that holds too little of the old one, or the
        # blend too little of the gradient to outweigh rounding. A traced value could be either.
        known = isinstance(self.b1, float) and isinstance(self.b2, float) and self.mu_dtype is None
        return not (known and self.b1 <= 0.999 and self.b2 >= 0.25)

    def emit(self, grad: Array, slots: ScaleByLionState, at: At) -> Array:
        rest = self.b1.rest if at.old_slots else (self.b1.rest - self.b2.rest) / self.b2.value
        blend = numerics.ema(slots.mu, grad, numerics.Decay(1 - rest, rest))
        if self.mode == "smooth":
            return jnp.tanh(self.smooth_beta * blend)
        return numerics.sign(blend) if self.mode == "hard" else blend / jnp.maximum(jnp.abs(blend), 1)


class ScaleByOptimisticGradientState(NamedTuple):
    previous_gradient: Any


class scale_by_optimistic_gradient(Elementwise):
    """`alpha * grad + beta * (grad - previous grad)`, which damps cycling in games (Daskalakis et al., 2018)."""

    alpha: Hyper = hyper(1.0, ANY)
    beta: Hyper = hyper(1.0, ANY)

    emits_from_old_slots = True

    def init_slots(self, param: Array) -> ScaleByOptimisticGradientState:
        return ScaleByOptimisticGradientState(jnp.zeros_like(param))

    def advance(self, grad: Array, slots: Any, at: At) -> ScaleByOptimisticGradientState:
        return ScaleByOptimisticGradientState(grad)

    def emit(self, grad: Array, slots: ScaleByOptimisticGradientState, at: At) -> Array:
        return self.alpha * grad + self.beta * jnp.where(at.step == 1, 0, grad - slots.previous_gradient)


class ScaleByRpropState(NamedTuple):
    step_sizes: Any
    prev_updates: Any


class scale_by_rprop(Elementwise):
    """A step size for each entry, which grows while the gradient keeps its sign (Riedmiller and Braun, 1993).

    When the sign flips, the size shrinks and that step is skipped. `learning_rate` is the first size.
    """

    learning_rate: Hyper = hyper(schedule=False)
    eta_minus: Hyper = hyper(0.5, UNIT)
    eta_plus: Hyper = hyper(1.2, "[1, inf)")
    min_step_size: Hyper = hyper(1e-6)
    max_step_size: Hyper = hyper(50.0, "[0, inf]")

    real_only = True

    def init_slots(self, param: Array) -> ScaleByRpropState:
        return ScaleByRpropState(jnp.full_like(param, self.learning_rate), jnp.zeros_like(param))

    def advance(self, grad: Array, slots: ScaleByRpropState, at: At) -> ScaleByRpropState:
        direction = jnp.sign(grad)
        agreement = direction * slots.prev_updates  # From the sign, since a tiny product would underflow.
        changed = slots.step_sizes * jnp.where(agreement > 0, self.eta_plus, self.eta_minus)
        changed = jnp.clip(changed, self.min_step_size, self.max_step_size)
        sizes = jnp.where(agreement == 0, slots.step_sizes, changed)
        return ScaleByRpropState(sizes, jnp.where(agreement < 0, 0, sizes * direction))

    def emit(self, grad: Array, slots: ScaleByRpropState, at: At) -> Array:
        return slots.prev_updates
