"""Rules that remember past gradients."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core import numerics
from gradx.core.module import decay, hyper
from gradx.core.precision import slot_like, storage_dtype
from gradx.core.ranges import ANY, BELOW_ONE, UNIT, check_choice, check_range
from gradx.core.rule import At, Elementwise
from gradx.core.traits import LINEAR, ONE_FACTOR, ORDERED
from gradx.core.types import Array, Hyper


class TraceState(NamedTuple):
    trace: Any


class trace(Elementwise):
    """Heavy-ball momentum: `trace = grad + decay * trace` (Polyak, 1964).

    Args:
        decay: How much of the velocity survives a step. At the usual 0.9, steady gradients go 10 times as
            far.
        nesterov: Whether to give `grad + decay * trace`, using the new trace, which damps overshoot
            (Sutskever et al., 2013).
        accumulator_dtype: The type that stores the momentum. `jnp.bfloat16` halves it, but rounds each step.
    """

    decay: Hyper = hyper(within=UNIT)
    nesterov: bool = False
    accumulator_dtype: Any = None

    traits = LINEAR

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
    """Replace updates by their moving average. To average the params, use `averaged`.

    Args:
        decay: How much of the average survives a step. It remembers about 1 / (1 − decay) steps.
        debias: Whether to divide by 1 − decayᵏ at step k. Without that, the first updates are short.
        accumulator_dtype: The type that stores the momentum. `jnp.bfloat16` halves it, but rounds each step.
    """

    decay: Hyper = decay(within=UNIT)
    debias: bool = True
    accumulator_dtype: Any = None

    traits = LINEAR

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
    """The sign of a blend of the gradient and its moving average `mu` (Chen et al., 2023).

    Args:
        b1: The share of `mu` in the blend whose sign is taken. Lower follows the latest gradient more.
        b2: How much of `mu` survives a step. If training is unstable, try 0.98 with `b1=0.95`.
        mu_dtype: The type that stores `mu`. `jnp.bfloat16` saves 2 bytes a parameter, but rounds each step.
        mode: "hard" takes the sign of the blend x. "smooth" takes `tanh(smooth_beta * x)` and "refined"
            limits x to size 1, so in both a small x gives a short step.
        smooth_beta: In "smooth" mode, blends well above 1 / smooth_beta get a full step.
    """

    b1: Hyper = decay(default=0.9, within=UNIT)
    b2: Hyper = decay(default=0.99, within=UNIT)
    mu_dtype: Any = None
    _: dataclasses.KW_ONLY
    mode: str = "hard"
    smooth_beta: Hyper = hyper(default=1.0)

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
    """`alpha * grad + beta * (grad - previous grad)`, which damps cycling in games (Daskalakis et al., 2018).

    Args:
        alpha: The weight of the present direction, which scales the ordinary step.
        beta: The weight of the change since the last step. Raise it if the players circle; 0 removes it.
    """

    alpha: Hyper = hyper(default=1.0, within=ANY)
    beta: Hyper = hyper(default=1.0, within=ANY)

    emits_from_old_slots = True
    traits = ONE_FACTOR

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

    When the sign flips, the size shrinks and that step is skipped. The result points uphill: `rprop` is the
    whole optimizer.

    Args:
        learning_rate: Every entry's first step size. Sizes soon adapt, so it matters little. Not a schedule.
        eta_minus: Shrinks an entry's step size when its gradient changes sign. 0.5 rarely needs tuning.
        eta_plus: Grows the size while the sign holds. Keep `eta_plus * eta_minus` below 1, so that it
            settles.
        min_step_size: The floor on step sizes, and so about the finest accuracy that can be reached.
        max_step_size: The ceiling on step sizes. Lower it if long slopes end in overshoot.
    """

    learning_rate: Hyper = hyper(schedule=False)
    eta_minus: Hyper = hyper(default=0.5, within=UNIT)
    eta_plus: Hyper = hyper(default=1.2, within="[1, inf)")
    min_step_size: Hyper = hyper(default=1e-6)
    max_step_size: Hyper = hyper(default=50.0, within="[0, inf]")

    traits = ORDERED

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
