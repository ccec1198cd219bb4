"""Rules that divide each entry by a measure of its past size."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from gradx.core.module import decay, hyper
from gradx.core.numerics import abs_square, below_overflow, debiased, divide, divide_by_root, ema, sqrt
from gradx.core.precision import real_like
from gradx.core.ranges import BELOW_ONE, UNIT, check_range
from gradx.core.rule import At, Elementwise
from gradx.core.types import Array, Hyper


class ScaleByRssState(NamedTuple):
    sum_of_squares: Any


class scale_by_rss(Elementwise):
    """Adagrad: divide by the root of the sum of all squared gradients so far (Duchi et al., 2011).

    Args:
        initial_accumulator_value: Where the sum of squares starts. A larger value softens the first steps.
        eps: Guards the root where the sum is near zero, so it matters only if the sum starts there.
    """

    initial_accumulator_value: Hyper = hyper(default=0.1, schedule=False)
    eps: Hyper = hyper(default=1e-7)

    squares_gradient = True

    def init_slots(self, param: Array) -> ScaleByRssState:
        return ScaleByRssState(real_like(param, self.initial_accumulator_value))

    def advance(self, grad: Array, slots: ScaleByRssState, at: At) -> ScaleByRssState:
        return ScaleByRssState(below_overflow(slots.sum_of_squares + abs_square(grad)))

    def emit(self, grad: Array, slots: ScaleByRssState, at: At) -> Array:
        return divide_by_root(grad, slots.sum_of_squares + self.eps)


class ScaleByRmsState(NamedTuple):
    nu: Any


class scale_by_rms(Elementwise):
    """RMSProp: divide by the root of `nu`, a moving average of squared gradients (Tieleman and Hinton, 2012).

    Args:
        decay: How much of `nu` survives a step. It remembers about 1 / (1 − decay) steps.
        eps: Keeps the step short where gradients have been near zero.
        initial_scale: Where `nu` starts. From 0 the first steps are longer than later ones; 1 damps them.
        eps_in_sqrt: Whether `eps` goes inside the root. If false it is added to the root, as in PyTorch.
        bias_correction: Whether to divide the averages by 1 − decayᵏ at step k, to undo their start at 0.
    """

    decay: Hyper = decay(default=0.9, within=UNIT)
    eps: Hyper = hyper(default=1e-8)
    initial_scale: Hyper = hyper(default=0.0, schedule=False)
    eps_in_sqrt: bool = True
    bias_correction: bool = False

    squares_gradient = True

    def validate(self) -> None:
        if self.bias_correction and not callable(self.decay):
            check_range(self.decay, BELOW_ONE, f"{self.title}: with bias_correction, decay")

    def init_slots(self, param: Array) -> Any:
        return ScaleByRmsState(real_like(param, self.initial_scale))

    def advance(self, grad: Array, slots: Any, at: At) -> Any:
        return slots._replace(nu=ema(slots.nu, abs_square(grad), self.decay))

    def corrected(self, average: Array) -> Array:
        """One of the rule's averages, with bias correction if that was asked for."""
        return debiased(average, self.decay) if self.bias_correction else average

    def spread(self, slots: Any) -> Array:
        """The quantity whose root divides the gradient."""
        return self.corrected(slots.nu)

    def emit(self, grad: Array, slots: Any, at: At) -> Array:
        spread = self.spread(slots)
        return (
            divide_by_root(grad, spread + self.eps)
            if self.eps_in_sqrt
            else divide(grad, sqrt(spread) + self.eps)
        )


class ScaleByRStdDevState(NamedTuple):
    mu: Any
    nu: Any


class scale_by_stddev(scale_by_rms):
    """Centred RMSProp: as `scale_by_rms`, with the variance for the mean square (Graves, 2013).

    Args:
        decay: How much of both averages survives a step. They remember about 1 / (1 − decay) steps.
        eps: Bounds the step where the gradient is steady, and so has almost no variance.
        initial_scale: Where the mean square starts. From 0 the first steps are long; 1 damps them.
        eps_in_sqrt: Whether `eps` goes inside the root. If false it is added to the root, as in PyTorch.
        bias_correction: Whether to divide the averages by 1 − decayᵏ at step k, to undo their start at 0.
    """

    def init_slots(self, param: Array) -> ScaleByRStdDevState:
        return ScaleByRStdDevState(jnp.zeros_like(param), real_like(param, self.initial_scale))

    def advance(self, grad: Array, slots: ScaleByRStdDevState, at: At) -> ScaleByRStdDevState:
        return super().advance(grad, slots, at)._replace(mu=ema(slots.mu, grad, self.decay))  # type: ignore[arg-type]

    def spread(self, slots: ScaleByRStdDevState) -> Array:
        square = self.corrected(slots.nu)
        # Under a steady gradient the difference is rounding noise, of either sign.
        return jnp.maximum(square - abs_square(self.corrected(slots.mu)), 0)


class ScaleByAdaDeltaState(NamedTuple):
    e_g: Any
    e_x: Any


class scale_by_adadelta(Elementwise):
    """Adadelta: RMSProp, multiplied by the root mean square of past updates (Zeiler, 2012).

    Args:
        rho: How much of both averages survives a step. They remember about 1 / (1 − rho) steps.
        eps: Sets the first steps, which are a few times √eps long. Raise it if the start is slow.
    """

    rho: Hyper = decay(default=0.9, within=UNIT)
    eps: Hyper = hyper(default=1e-6)

    squares_gradient = True

    def init_slots(self, param: Array) -> ScaleByAdaDeltaState:
        return ScaleByAdaDeltaState(real_like(param), real_like(param))

    def advance(self, grad: Array, slots: ScaleByAdaDeltaState, at: At) -> ScaleByAdaDeltaState:
        e_g = ema(slots.e_g, abs_square(grad), self.rho)
        step_square = divide(abs_square(grad), e_g + self.eps) * (slots.e_x + self.eps)
        return ScaleByAdaDeltaState(e_g, ema(slots.e_x, below_overflow(step_square), self.rho))

    def emit(self, grad: Array, slots: ScaleByAdaDeltaState, at: At) -> Array:
        # The step is grad √(old e_x + eps) / √(e_g + eps). This is the same, solved in terms of the new e_x.
        rho = self.rho
        scaled = divide_by_root(grad, rho.value * (slots.e_g + self.eps) + rho.rest * abs_square(grad))
        return scaled * sqrt(slots.e_x + rho.value * self.eps)
