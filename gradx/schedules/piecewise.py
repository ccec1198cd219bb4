"""Schedules of many phases."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradx.core.boundary import lenient_promotion
from gradx.core.module import BaseSchedule, Spec, accept, as_schedule, child
from gradx.core.ranges import NONNEGATIVE, POSITIVE, UNIT, check_choice, check_range, is_traced
from gradx.core.types import Hyper, Scalar, Schedule
from gradx.schedules.phases import Formula, blend, half_cosine, number, progress_of
from gradx.schedules.warmups import warmup_cosine_decay_schedule


def _steps(boundaries: Iterable[Any], where: str) -> tuple[Any, ...]:
    return tuple(accept(step, Spec(NONNEGATIVE, schedule=False), where) for step in boundaries)


class join_schedules(BaseSchedule):
    """One schedule after another. Each boundary starts the next, with its count from 0.

    Args:
        schedules: The phases in order: gradx schedules, or functions of the count.
        boundaries: The steps at which the second and later phases start. They count from the start of the
            run, and are not lengths.
    """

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
    """Warm restarts: one `warmup_cosine_decay_schedule` after another (Loshchilov and Hutter, 2017).

    Args:
        cosine_kwargs: A dict of that schedule's arguments for each cycle. A cycle lasts its `decay_steps`.
    """
    cycles = [warmup_cosine_decay_schedule(**arguments) for arguments in cosine_kwargs]
    return join_schedules(cycles, list(itertools.accumulate(cycle.decay_steps for cycle in cycles[:-1])))


class _piecewise(Formula):
    shape: str
    init_value: Hyper = number()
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
            progress = progress_of(count, start, end - start)
            remaining = half_cosine(progress) if self.shape == "cosine" else 1 - progress
            value, level = (
                jnp.where(count < start, value, blend(level, level * scale, remaining)),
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
    """`init_value`, multiplied by each scale from the step that is its key onward.

    Args:
        init_value: The value until the first boundary.
        boundaries_and_scales: Factors by step, which compound: `{100: 0.1, 200: 0.1}` ends 100 times lower.
    """
    return _from_table("constant", init_value, boundaries_and_scales)


def piecewise_interpolate_schedule(
    interpolate_type: str, init_value: Scalar, boundaries_and_scales: Mapping[int, Scalar] | None = None
) -> BaseSchedule:
    """The values of `piecewise_constant_schedule` at its boundaries, joined by "linear" or "cosine" pieces.

    Args:
        interpolate_type: "linear" for straight pieces, or "cosine" for ones that level off at each boundary.
        init_value: The value at step 0, from which the first piece sets out.
        boundaries_and_scales: For each step, the value there as a multiple of that at the boundary before.
    """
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

    Args:
        transition_steps: The length of the whole cycle, usually that of the run.
        peak_value: The highest value. As a rate, `learning_rate_range_test` helps to find it.
        pct_start: The share of the cycle spent rising, from 0 to 1.
        pct_final: The share of the cycle after which the value is back at its start; at least `pct_start`.
        div_factor: How many times lower than the peak the cycle starts.
        final_div_factor: How many times lower than its start the cycle ends.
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

    Args:
        transition_steps: The length of the whole cycle, usually that of the run.
        peak_value: The highest value. As a rate, `learning_rate_range_test` helps to find it.
        pct_start: The share of the cycle spent rising, from 0 to 1.
        div_factor: How many times lower than the peak the cycle starts.
        final_div_factor: How many times lower than its start the cycle ends.
    """
    divisors = {"div_factor": div_factor, "final_div_factor": final_div_factor}
    _check_cycle("cosine_onecycle_schedule", transition_steps, {"pct_start": pct_start}, divisors)
    boundaries = [_share_of(transition_steps, pct_start), transition_steps]
    return _piecewise(
        "cosine", peak_value / div_factor, boundaries, [div_factor, 1 / (div_factor * final_div_factor)]
    )
