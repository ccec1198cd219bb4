"""Schedules of one phase."""

from typing import Any

import jax.numpy as jnp

from gradx.core.module import BaseSchedule
from gradx.core.ranges import NONNEGATIVE, POSITIVE, is_traced
from gradx.core.types import Array, Hyper, Scalar
from gradx.schedules.phases import Formula, blend, half_cosine, length, number, progress_of, safe_power, since


class polynomial_schedule(Formula):
    """From `init_value` to `end_value`, with `(1 - progress)**power` of the way left.

    Args:
        init_value: The value at step 0, which holds until the change begins.
        end_value: The value once the change is over, which then holds.
        power: 1 gives a straight line. Above 1 most of the change comes early, and below 1 it comes late.
        transition_steps: How many steps the change takes. With 0, the value stays at `init_value`.
        transition_begin: How many steps to wait before the change begins.
    """

    init_value: Hyper = number()
    end_value: Hyper = number()
    power: Hyper = number(within=NONNEGATIVE)
    transition_steps: Hyper = length()
    transition_begin: Hyper = length(0)

    def value(self, count: Any) -> Array:
        remaining = safe_power(
            1 - progress_of(count, self.transition_begin, self.transition_steps), self.power
        )
        return blend(self.init_value, self.end_value, jnp.where(self.transition_steps > 0, remaining, 1))

    def levels(self) -> list[Any]:
        return [self.init_value, self.end_value]


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: Scalar, transition_begin: Scalar = 0
) -> BaseSchedule:
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1.

    Args:
        init_value: The value at step 0, which holds until the change begins.
        end_value: The value once the change is over, which then holds.
        transition_steps: How many steps the change takes. With 0, the value stays at `init_value`.
        transition_begin: How many steps to wait before the change begins.
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


class exponential_decay(Formula):
    """`init_value * decay_rate ** ((count - transition_begin) / transition_steps)`, from `transition_begin` on.

    Args:
        init_value: The value at step 0, which holds until the change begins.
        transition_steps: The period, in steps, over which `decay_rate` acts once. 0 turns decay off.
        decay_rate: The factor over each period: 0.5 halves the value, and above 1 it grows. 0 turns decay
            off.
        transition_begin: How many steps to wait before the change begins.
        staircase: Whether the value changes in one jump at the end of each period, and not smoothly.
        end_value: A floor for a falling value, or a ceiling for a growing one. `None` sets no bound.
    """

    init_value: Hyper = number()
    transition_steps: Hyper = length()
    decay_rate: Hyper = number(within=NONNEGATIVE)
    transition_begin: Hyper = length(0)
    staircase: bool = False
    end_value: Hyper = number(None)

    def value(self, count: Any) -> Array:
        on = jnp.logical_and(self.transition_steps > 0, self.decay_rate > 0)
        elapsed, period = (
            jnp.maximum(since(count, self.transition_begin), 0),
            jnp.where(on, self.transition_steps, 1),
        )
        # A quotient by a constant is compiled as a product, which can fall just short of a whole number.
        periods = jnp.floor_divide(elapsed, period) if self.staircase else elapsed / period
        value = self.init_value * jnp.where(on, self.decay_rate, 1) ** periods
        if self.end_value is None:
            return value
        bounded = jnp.where(
            self.decay_rate < 1, jnp.maximum(value, self.end_value), jnp.minimum(value, self.end_value)
        )
        return jnp.where(on, bounded, value)

    def levels(self) -> list[Any]:
        return [self.init_value]


class cosine_decay_schedule(Formula):
    """Half a cosine, raised to `exponent`, from `init_value` to `alpha * init_value` (Loshchilov and Hutter, 2017).

    Args:
        init_value: The value at step 0, which is the peak. For a warm-up, use `warmup_cosine_decay_schedule`.
        decay_steps: How many steps the fall takes, usually the whole run.
        alpha: The last value as a share of the first. 0 and 0.1 are usual.
        exponent: The power of the cosine's curve. Above 1, the value falls sooner and lingers near its end.
    """

    init_value: Hyper = number()
    decay_steps: Hyper = number(within=POSITIVE)
    alpha: Hyper = number(0.0)
    exponent: Hyper = number(1.0, within=NONNEGATIVE)

    def value(self, count: Any) -> Array:
        return self.init_value * blend(
            1, self.alpha, safe_power(half_cosine(progress_of(count, 0, self.decay_steps)), self.exponent)
        )

    def levels(self) -> list[Any]:
        return [self.init_value, *([] if is_traced(self) else [self.init_value * self.alpha])]
