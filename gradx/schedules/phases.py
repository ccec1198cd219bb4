"""What schedules are made from. Every number may be traced, so nothing here branches on a value."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gradx.core.boundary import is_concrete, lenient_promotion
from gradx.core.module import BaseSchedule, hyper
from gradx.core.ranges import ANY, NONNEGATIVE, is_traced
from gradx.core.types import Array


def number(default: Any = dataclasses.MISSING, within: str = ANY) -> Any:
    return hyper(default, within, schedule=False)


def length(default: Any = dataclasses.MISSING) -> Any:
    return number(default, NONNEGATIVE)


def since(count: Any, start: Any) -> Array:
    """The steps since `start`, as a float."""
    return jnp.subtract(count, start).astype(jnp.result_type(float, count, start))


def progress_of(count: Any, start: Any, steps: Any) -> Array:
    """How much of a phase has passed, from 0 to 1."""
    elapsed = since(count, start)
    return jnp.where(elapsed >= steps, 1, jnp.maximum(elapsed, 0) / jnp.where(steps > 0, steps, 1))


def blend(first: Any, last: Any, remaining: Array) -> Array:
    """From `first` when all of the way remains to `last` when none does, exactly so at both ends."""
    return first * remaining + last * (1 - remaining)


def half_cosine(progress: Array) -> Array:
    # (1 + cos(πx)) / 2, in a form that does not cancel near the end.
    return jnp.sin(jnp.pi / 2 * (1 - progress)) ** 2


def safe_power(base: Array, exponent: Any) -> Array:
    """`base**exponent` for base ≥ 0, with finite derivatives at 0."""
    return jnp.where(base > 0, jnp.where(base > 0, base, 1) ** exponent, jnp.equal(exponent, 0))


class Formula(BaseSchedule):
    def value(self, count: Any) -> Any:
        raise NotImplementedError

    def __call__(self, count: Any) -> Array:
        eager = isinstance(count, int) or is_concrete(count)
        return (_compiled if eager and not is_traced(self) else _evaluate)(self, count)


def _evaluate(schedule: Formula, count: Any) -> Array:
    with lenient_promotion():
        return jnp.asarray(schedule.value(count))


_compiled = jax.jit(_evaluate)
