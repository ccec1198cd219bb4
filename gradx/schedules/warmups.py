"""A linear warm-up, and then a decay."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from gradx.core.ranges import NONNEGATIVE, check_choice, is_traced
from gradx.core.types import Array, Hyper
from gradx.schedules.decays import exponential_decay
from gradx.schedules.phases import Formula, blend, half_cosine, length, number, progress_of, safe_power


def _warmed_up(schedule: Any, count: Any, afterwards: Any) -> Array:
    progress = progress_of(count, 0, schedule.warmup_steps)
    return jnp.where(
        count < schedule.warmup_steps, blend(schedule.peak_value, schedule.init_value, progress), afterwards
    )


class warmup_constant_schedule(Formula):
    """A straight line from `init_value` to `peak_value` over `warmup_steps`, which then holds.

    Args:
        init_value: The value at step 0, usually 0 or a small share of the peak.
        peak_value: The value at the end of the warm-up. As a rate, it is the number to tune first.
        warmup_steps: How many steps the rise takes, often 1% to 10% of the run. With 0 it starts at the peak.
    """

    init_value: Hyper = number()
    peak_value: Hyper = number()
    warmup_steps: Hyper = length()

    def value(self, count: Any) -> Array:
        return _warmed_up(self, count, self.after_warmup(count))

    def after_warmup(self, count: Any) -> Any:
        """The value at steps from `warmup_steps` on."""
        return self.peak_value

    def levels(self) -> list[Any]:
        return [
            x for x in (self.init_value, self.peak_value, getattr(self, "end_value", None)) if x is not None
        ]


class warmup_cosine_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, then half a cosine down to `end_value`.

    Args:
        init_value: The value at step 0, usually 0 or a small share of the peak.
        peak_value: The value at the end of the warm-up. As a rate, it is the number to tune first.
        warmup_steps: How many steps the rise takes, often 1% to 10% of the run. With 0 it starts at the peak.
        decay_steps: The step at which the decay ends. It includes the warm-up, so pass the run's length.
        end_value: The value once the decay is over, which then holds. 0 and a tenth of the peak are usual.
        exponent: The power of the cosine's curve. Above 1, the value falls sooner and lingers near its end.
    """

    decay_steps: Hyper = length()
    end_value: Hyper = number(0.0)
    exponent: Hyper = number(1.0, within=NONNEGATIVE)

    def validate(self) -> None:
        if not is_traced(self.decay_steps, self.warmup_steps) and np.any(
            self.decay_steps < self.warmup_steps
        ):
            raise ValueError(
                f"{self.title}: decay_steps is the whole length, warm-up included, so it must be at least "
                f"warmup_steps = {self.warmup_steps}, but is {self.decay_steps}."
            )

    def after_warmup(self, count: Any) -> Array:
        progress = progress_of(count, self.warmup_steps, self.decay_steps - self.warmup_steps)
        return blend(self.peak_value, self.end_value, safe_power(half_cosine(progress), self.exponent))


class warmup_exponential_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, then `exponential_decay` from `peak_value`, whose steps count from the warm-up's end.

    Args:
        init_value: The value at step 0, usually 0 or a small share of the peak.
        peak_value: The value at the end of the warm-up. As a rate, it is the number to tune first.
        warmup_steps: How many steps the rise takes, often 1% to 10% of the run. With 0 it starts at the peak.
        transition_steps: The period, in steps, over which `decay_rate` acts once. 0 turns decay off.
        decay_rate: The factor over each period: 0.5 halves the value, and above 1 it grows. 0 turns decay
            off.
        transition_begin: How many steps to stay at the peak after the warm-up.
        staircase: Whether the value changes in one jump at the end of each period, and not smoothly.
        end_value: A floor for a falling value, or a ceiling for a growing one. `None` sets no bound.
    """

    transition_steps: Hyper = length()
    decay_rate: Hyper = number(within=NONNEGATIVE)
    transition_begin: Hyper = length(0)
    staircase: bool = False
    end_value: Hyper = number(None)

    def after_warmup(self, count: Any) -> Array:
        begin = self.warmup_steps + self.transition_begin
        rest = self.decay_rate, begin, self.staircase, self.end_value
        return exponential_decay(self.peak_value, self.transition_steps, *rest).value(count)


class warmup_stable_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, `stable_steps` at the peak, then `decay_steps` down to `end_value` (Hu et al., 2024).

    The three lengths add up to the run's.

    Args:
        init_value: The value at step 0, usually 0 or a small share of the peak.
        peak_value: The value at the end of the warm-up. As a rate, it is the number to tune first.
        warmup_steps: How many steps the rise takes, often 1% to 10% of the run. With 0 it starts at the peak.
        stable_steps: How many steps to stay at the peak. A run can be extended from any checkpoint among
            them.
        decay_steps: How many steps the final fall takes, often 10% to 20% of the run.
        end_value: The value once the decay is over, which then holds. 0 and a tenth of the peak are usual.
        decay_shape: "linear", "cosine", or "sqrt", which is 1 − √progress and falls fastest at first.
    """

    stable_steps: Hyper = length()
    decay_steps: Hyper = length()
    end_value: Hyper = number(0.0)
    decay_shape: str = "linear"

    def validate(self) -> None:
        check_choice(self.decay_shape, ("linear", "cosine", "sqrt"), f"{self.title}: decay_shape")

    def after_warmup(self, count: Any) -> Array:
        progress = progress_of(count, self.warmup_steps + self.stable_steps, self.decay_steps)
        if self.decay_shape == "sqrt":
            progress = safe_power(progress, 0.5)
        return blend(
            self.peak_value,
            self.end_value,
            half_cosine(progress) if self.decay_shape == "cosine" else 1 - progress,
        )
