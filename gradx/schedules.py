"""Functions from the step count, which starts at 0, to a value.

Schedules are pytrees. Every number in one, lengths included, may be traced, so nothing here branches on a
value. A phase of no steps is over before it starts, and past its end a schedule keeps its last value.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core.entry import is_concrete, lenient_promotion
from gradx.core.module import BaseSchedule, Spec, accept, as_schedule, child, constant_schedule, hyper
from gradx.core.ranges import ANY, NONNEGATIVE, POSITIVE, UNIT, check_choice, check_range, is_traced
from gradx.core.types import Array, Hyper, Scalar, Schedule
from gradx.vocabulary import explain_missing
from gradx.wrappers import inject_hyperparams

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "inject_hyperparams",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
]

__getattr__ = explain_missing(__name__)


def _number(default: Any = dataclasses.MISSING, within: str = ANY) -> Any:
    return hyper(default, within, schedule=False)


def _length(default: Any = dataclasses.MISSING) -> Any:
    return _number(default, NONNEGATIVE)


def _since(count: Any, start: Any) -> Array:
    """The steps since `start`, as a float."""
    return jnp.subtract(count, start).astype(jnp.result_type(float, count, start))


def _progress(count: Any, start: Any, length: Any) -> Array:
    """How much of a phase has passed, from 0 to 1."""
    elapsed = _since(count, start)
    return jnp.where(elapsed >= length, 1, jnp.maximum(elapsed, 0) / jnp.where(length > 0, length, 1))


def _blend(first: Any, last: Any, remaining: Array) -> Array:
    """From `first` when all of the way remains to `last` when none does, exactly so at both ends."""
    return first * remaining + last * (1 - remaining)


def _cosine(progress: Array) -> Array:
    # (1 + cos(πx)) / 2, in a form that does not cancel near the end.
    return jnp.sin(jnp.pi / 2 * (1 - progress)) ** 2


def _power(base: Array, exponent: Any) -> Array:
    """`base**exponent` for base ≥ 0, with finite derivatives at 0."""
    return jnp.where(base > 0, jnp.where(base > 0, base, 1) ** exponent, jnp.equal(exponent, 0))


def _concrete(*values: Any) -> list[Any]:
    return [value for value in values if value is not None and not is_traced(value)]


class _Formula(BaseSchedule):
    def value(self, count: Any) -> Any:
        raise NotImplementedError

    def __call__(self, count: Any) -> Array:
        eager = isinstance(count, int) or is_concrete(count)
        return (_compiled if eager and not is_traced(self) else _evaluate)(self, count)


def _evaluate(schedule: _Formula, count: Any) -> Array:
    with lenient_promotion():
        return jnp.asarray(schedule.value(count))


_compiled = jax.jit(_evaluate)


class polynomial_schedule(_Formula):
    """From `init_value` to `end_value` as `(1 - progress)**power`, over `transition_steps` from `transition_begin`.

    With no `transition_steps`, annealing is off and the value stays at `init_value`.
    """

    init_value: Hyper = _number()
    end_value: Hyper = _number()
    power: Hyper = _number(within=NONNEGATIVE)
    transition_steps: Hyper = _length()
    transition_begin: Hyper = _length(0)

    def value(self, count: Any) -> Array:
        remaining = _power(1 - _progress(count, self.transition_begin, self.transition_steps), self.power)
        return _blend(self.init_value, self.end_value, jnp.where(self.transition_steps > 0, remaining, 1))

    def levels(self) -> list[Any]:
        return [self.init_value, self.end_value]


def linear_schedule(
    init_value: Scalar, end_value: Scalar, transition_steps: Scalar, transition_begin: Scalar = 0
) -> BaseSchedule:
    """A straight line from `init_value` to `end_value`: `polynomial_schedule` with power 1."""
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


class exponential_decay(_Formula):
    """`init_value`, multiplied by `decay_rate` over each `transition_steps` from `transition_begin`.

    With `staircase`, it changes in jumps. It stops at `end_value`. A length or rate of 0 turns decay off.
    """

    init_value: Hyper = _number()
    transition_steps: Hyper = _length()
    decay_rate: Hyper = _number(within=NONNEGATIVE)
    transition_begin: Hyper = _length(0)
    staircase: bool = False
    end_value: Hyper = _number(None)

    def value(self, count: Any) -> Array:
        on = jnp.logical_and(self.transition_steps > 0, self.decay_rate > 0)
        elapsed, period = (
            jnp.maximum(_since(count, self.transition_begin), 0),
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


class cosine_decay_schedule(_Formula):
    """Half a cosine, raised to `exponent`, from `init_value` to `alpha * init_value` (Loshchilov and Hutter, 2017)."""

    init_value: Hyper = _number()
    decay_steps: Hyper = _number(within=POSITIVE)
    alpha: Hyper = _number(0.0)
    exponent: Hyper = _number(1.0, within=NONNEGATIVE)

    def value(self, count: Any) -> Array:
        return self.init_value * _blend(
            1, self.alpha, _power(_cosine(_progress(count, 0, self.decay_steps)), self.exponent)
        )

    def levels(self) -> list[Any]:
        return [self.init_value, *([] if is_traced(self) else [self.init_value * self.alpha])]


def _warmed_up(schedule: Any, count: Any, afterwards: Any) -> Array:
    progress = _progress(count, 0, schedule.warmup_steps)
    return jnp.where(
        count < schedule.warmup_steps, _blend(schedule.peak_value, schedule.init_value, progress), afterwards
    )


class warmup_constant_schedule(_Formula):
    """A straight line from `init_value` to `peak_value` over `warmup_steps`, which then holds."""

    init_value: Hyper = _number()
    peak_value: Hyper = _number()
    warmup_steps: Hyper = _length()

    def value(self, count: Any) -> Array:
        return _warmed_up(self, count, self.after_warmup(count))

    def after_warmup(self, count: Any) -> Any:
        """The value at steps from `warmup_steps` on."""
        return self.peak_value

    def levels(self) -> list[Any]:
        return _concrete(self.init_value, self.peak_value, getattr(self, "end_value", None))


class warmup_cosine_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, then half a cosine down to `end_value`. `decay_steps` includes the warm-up."""

    decay_steps: Hyper = _length()
    end_value: Hyper = _number(0.0)
    exponent: Hyper = _number(1.0, within=NONNEGATIVE)

    def validate(self) -> None:
        if not is_traced(self.decay_steps, self.warmup_steps) and np.any(
            self.decay_steps < self.warmup_steps
        ):
            raise ValueError(
                f"{self.title}: decay_steps is the whole length, warm-up included, so it must be at least "
                f"warmup_steps = {self.warmup_steps}, but is {self.decay_steps}."
            )

    def after_warmup(self, count: Any) -> Array:
        progress = _progress(count, self.warmup_steps, self.decay_steps - self.warmup_steps)
        return _blend(self.peak_value, self.end_value, _power(_cosine(progress), self.exponent))


class warmup_exponential_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, then `exponential_decay` from `peak_value`, whose steps count from the warm-up's end."""

    transition_steps: Hyper = _length()
    decay_rate: Hyper = _number(within=NONNEGATIVE)
    transition_begin: Hyper = _length(0)
    staircase: bool = False
    end_value: Hyper = _number(None)

    def after_warmup(self, count: Any) -> Array:
        begin = self.warmup_steps + self.transition_begin
        rest = self.decay_rate, begin, self.staircase, self.end_value
        return exponential_decay(self.peak_value, self.transition_steps, *rest).value(count)


class warmup_stable_decay_schedule(warmup_constant_schedule):
    """A linear warm-up, `stable_steps` at the peak, then `decay_steps` down to `end_value` (Hu et al., 2024).

    The three lengths add up. `decay_shape` is "linear", "cosine" or "sqrt", which is 1 - √progress.
    """

    stable_steps: Hyper = _length()
    decay_steps: Hyper = _length()
    end_value: Hyper = _number(0.0)
    decay_shape: str = "linear"

    def validate(self) -> None:
        check_choice(self.decay_shape, ("linear", "cosine", "sqrt"), f"{self.title}: decay_shape")

    def after_warmup(self, count: Any) -> Array:
        progress = _progress(count, self.warmup_steps + self.stable_steps, self.decay_steps)
        if self.decay_shape == "sqrt":
            progress = _power(progress, 0.5)
        return _blend(
            self.peak_value,
            self.end_value,
            _cosine(progress) if self.decay_shape == "cosine" else 1 - progress,
        )


def _steps(boundaries: Iterable[Any], where: str) -> tuple[Any, ...]:
    return tuple(accept(step, Spec(NONNEGATIVE, schedule=False), where) for step in boundaries)


class join_schedules(BaseSchedule):
    """One schedule after another. Each boundary starts the next, with its count from 0."""

    schedules: Sequence[Schedule] = child()
    boundaries: Sequence[Scalar] = child()

    def validate(self) -> None:
        schedules = tuple(map(as_schedule, self.schedules))
        boundaries = _steps(self.boundaries, "join_schedules: each boundary")
        if len(boundaries) < len(schedules) - 1 or not schedules:
            raise ValueError(
                f"join_schedules got {len(schedules)} schedules and {len(boundaries)} boundaries. "
                "Give at least one schedule, and a boundary between each two."
            )
        if not is_traced(boundaries) and any(np.any(a > b) for a, b in itertools.pairwise(boundaries)):
            raise ValueError(
                f"join_schedules: boundaries count from step 0, so they must not fall, but are {boundaries}."
            )
        self.assign(schedules=schedules, boundaries=boundaries)

    def __call__(self, count: Any) -> Any:
        with lenient_promotion():
            value = self.schedules[0](count)
            for schedule, boundary in zip(self.schedules[1:], self.boundaries, strict=False):
                # In the count's own type, since a user's schedule may index with it.
                elapsed = jnp.maximum(count - boundary, 0).astype(jnp.result_type(count))
                value = jnp.where(count < boundary, value, schedule(elapsed))
            return value

    def levels(self) -> list[Any]:
        return [level for schedule in self.schedules for level in as_schedule(schedule).levels()]


def sgdr_schedule(cosine_kwargs: Iterable[Mapping[str, Scalar]]) -> BaseSchedule:
    """Warm restarts: one `warmup_cosine_decay_schedule` after another (Loshchilov and Hutter, 2017)."""
    cycles = [warmup_cosine_decay_schedule(**arguments) for arguments in cosine_kwargs]
    return join_schedules(cycles, list(itertools.accumulate(cycle.decay_steps for cycle in cycles[:-1])))


class _piecewise(_Formula):
    shape: str
    init_value: Hyper = _number()
    boundaries: Any = child(default=())
    scales: Any = child(default=())

    @property
    def title(self) -> str:
        return "piecewise_schedule"

    def validate(self) -> None:
        self.assign(
            boundaries=_steps(self.boundaries, "A piecewise schedule's boundary"),
            scales=_steps(self.scales, "A piecewise schedule's scale"),
        )

    def value(self, count: Any) -> Any:
        value = level = jnp.full(jnp.shape(count), self.init_value)
        for start, end, scale in zip((0, *self.boundaries), self.boundaries, self.scales, strict=False):
            start = end if self.shape == "constant" else start
            progress = _progress(count, start, end - start)
            remaining = _cosine(progress) if self.shape == "cosine" else 1 - progress
            value, level = (
                jnp.where(count < start, value, _blend(level, level * scale, remaining)),
                level * scale,
            )
        return value

    def levels(self) -> list[Any]:
        return [self.init_value]


def _from_table(shape: str, init_value: Scalar, table: Mapping[int, Scalar] | None) -> BaseSchedule:
    boundaries = sorted(table or {})
    return _piecewise(shape, init_value, boundaries, [(table or {})[step] for step in boundaries])


def piecewise_constant_schedule(
    init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> BaseSchedule:
    """`init_value`, multiplied by each scale from the step that is its key onward."""
    return _from_table("constant", init_value, boundaries_and_scales)


def piecewise_interpolate_schedule(
    interpolate_type: str, init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> BaseSchedule:
    """The values of `piecewise_constant_schedule` at its boundaries, joined by "linear" or "cosine" pieces."""
    check_choice(interpolate_type, ("linear", "cosine"), "piecewise_interpolate_schedule: interpolate_type")
    return _from_table(interpolate_type, init_value, boundaries_and_scales)


def _share_of(steps: Any, share: Any) -> Any:
    """The whole steps in a share of a run, the same whether the numbers are traced in float32 or not."""
    with lenient_promotion():
        return (steps * share * (1 + 2e-7)) // 1


def _check_cycle(name: str, steps: Any, shares: dict[str, Any], divisors: dict[str, Any]) -> None:
    for within, arguments in ((POSITIVE, {"transition_steps": steps} | divisors), (UNIT, shares)):
        for argument, value in arguments.items():
            check_range(value, within, f"{name}: {argument}")


def linear_onecycle_schedule(
    transition_steps: Scalar,
    peak_value: Scalar,
    pct_start: Scalar = 0.3,
    pct_final: Scalar = 0.85,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> BaseSchedule:
    """One cycle of straight lines (Smith and Topin, 2019).

    It rises from `peak_value / div_factor` to the peak at `pct_start` of the run, is back at `pct_final`, and
    ends a further `final_div_factor` times lower.
    """
    divisors = {"div_factor": div_factor, "final_div_factor": final_div_factor}
    _check_cycle(
        "linear_onecycle_schedule",
        transition_steps,
        {"pct_start": pct_start, "pct_final": pct_final},
        divisors,
    )
    check_range(pct_final - pct_start, NONNEGATIVE, "linear_onecycle_schedule: pct_final - pct_start")
    boundaries = [
        _share_of(transition_steps, pct_start),
        _share_of(transition_steps, pct_final),
        transition_steps,
    ]
    return _piecewise(
        "linear", peak_value / div_factor, boundaries, [div_factor, 1 / div_factor, 1 / final_div_factor]
    )


def cosine_onecycle_schedule(
    transition_steps: Scalar,
    peak_value: Scalar,
    pct_start: Scalar = 0.3,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
) -> BaseSchedule:
    """One cycle of two half cosines (Smith and Topin, 2019).

    It rises from `peak_value / div_factor` to the peak at `pct_start` of the run, and ends `final_div_factor`
    times below its start.
    """
    divisors = {"div_factor": div_factor, "final_div_factor": final_div_factor}
    _check_cycle("cosine_onecycle_schedule", transition_steps, {"pct_start": pct_start}, divisors)
    boundaries = [_share_of(transition_steps, pct_start), transition_steps]
    return _piecewise(
        "cosine", peak_value / div_factor, boundaries, [div_factor, 1 / (div_factor * final_div_factor)]
    )
