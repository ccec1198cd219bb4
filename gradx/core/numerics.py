"""Arithmetic that stays finite and accurate at the edges, in value and in derivative."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradx.core.types import Array

__all__ = [
    "Decay",
    "abs_square",
    "debiased",
    "divide",
    "divide_by_root",
    "ema",
    "safe_increment",
    "sign",
    "sqrt",
    "zero_count",
]


class Decay(NamedTuple):
    """The decay of a moving average, with the quantities that lose digits if derived in float32.

    Attributes:
        value: The share of the average that survives a step.
        rest: 1 - value.
        mass: 1 - value**k at step k = 1, 2, ...: the weight that an average started at zero has gathered.
    """

    value: Any
    rest: Any
    mass: Any = None


@jax.jit
def gathered_mass(value: Array, rest: Array, steps: Array) -> Array:
    """1 - value**steps, without cancellation when `value` is near 1.

    Args:
        value: The decay, from 0 to 1.
        rest: 1 - value, worked out before any rounding.
        steps: The number of samples so far, as a float.
    """
    near_one = value > 0.5
    return jnp.where(
        near_one, -jnp.expm1(steps * jnp.log1p(-jnp.where(near_one, rest, 0.5))), 1 - value**steps
    )


def ema(average: Array, sample: Array, decay: Decay) -> Array:
    """One step of a moving average. Only `decay.rest` is read, so the two weights sum to exactly 1.

    Args:
        average: The average so far.
        sample: The new value.
        decay: A `decay()` field, as a rule's arithmetic sees it.
    """
    return (average - decay.rest * average) + decay.rest * sample


def debiased(average: Array, decay: Decay) -> Array:
    """A moving average, corrected for having started at zero.

    Args:
        average: The average, with this step's sample in it.
        decay: The `decay()` field that it was made with.
    """
    # The mass is positive. Without `abs`, XLA compiles two kernels for each shape, with operands in two orders.
    return average * abs(1 / decay.mass)


def abs_square(x: Array) -> Array:
    """|x|², real even for complex `x`.

    Args:
        x: A real or complex array.
    """
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


@jax.jit
def inner(x: Array, y: Array) -> Array:
    """The sum of x · y, in which a complex entry counts as two real ones.

    Args:
        x: A real or complex array.
        y: One of the same shape.
    """
    return jnp.sum((x.conj() * y).real)


def largest_squarable(dtype: Any) -> float:
    """A size at which a few squares can still be added: about 2e18 in float32.

    Args:
        dtype: A real or complex float type.
    """
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 3)


def limited(x: Array, room: Any = 1.0) -> Array:
    """Limit entries to `largest_squarable`.

    Args:
        x: A real or complex array. Its entries keep their signs or phases.
        room: How many times lower to set the limit.
    """
    limit = largest_squarable(x.dtype) / room
    if jnp.iscomplexobj(x):
        return x * (limit / jnp.maximum(jnp.abs(x), limit))
    # `clamp` compiles sooner, but JAX cannot differentiate it by a scalar bound.
    if isinstance(limit, float):
        return jax.lax.clamp(jnp.asarray(-limit, x.dtype), x, jnp.asarray(limit, x.dtype))
    return jnp.clip(x, -limit, limit)


def nan_unless_finite(x: Array) -> Array:
    """0 for each finite entry, and NaN for the others.

    Args:
        x: A real or complex array.
    """
    return (x - x).real


def saturate(x: Array, room: Any = 1.0) -> Array:
    """`limited`, except that an infinity becomes NaN: hiding it would stall its entry unseen.

    Args:
        x: A real or complex array.
        room: As in `limited`.
    """
    return limited(x, room) + nan_unless_finite(x)


def headroom(count: int) -> float:
    """The `room` with which `limited` leaves `count` squares a finite sum.

    Args:
        count: How many entries go into one sum.
    """
    return 2.0 ** math.ceil(math.log2(max(count, 1)) / 2)


def below_overflow(total: Array) -> Array:
    """Keep a running sum of saturated squares from reaching infinity.

    Args:
        total: The sum, which is cut to half of its type's largest value.
    """
    return jnp.minimum(total, jnp.finfo(total.dtype).max / 2)


@jax.custom_jvp
def sqrt(x: Array) -> Array:
    """The square root, with derivative 0 instead of infinity at 0.

    Args:
        x: An array with no negative entry.
    """
    return jnp.sqrt(x)


@sqrt.defjvp
def _sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = sqrt(*primals)
    return root, divide(0.5 * tangents[0], root)


def divide(numerator: Any, denominator: Any) -> Array:
    """The quotient, or 0 where the denominator is 0. Its derivative never squares the denominator.

    Args:
        numerator: What to divide. A NaN or an infinity in it gives NaN even over 0.
        denominator: What to divide by, which may hold zeros.
    """
    # Dividing by infinity, rather than selecting afterwards, keeps a NaN numerator visible.
    return _quotient(numerator, jnp.where(denominator == 0, jnp.inf, denominator))


def divide_by_root(numerator: Any, square: Array) -> Array:
    """`divide(numerator, sqrt(square))`, in a form that XLA compiles as one pass.

    Args:
        numerator: What to divide.
        square: The square of the divisor, with no negative entry.
    """
    return _quotient(numerator, sqrt(jnp.where(square == 0, jnp.inf, square)))


@jax.custom_jvp
def _quotient(numerator: Array, denominator: Array) -> Array:
    return numerator / denominator


@_quotient.defjvp
def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    quotient = _quotient(*primals)
    return quotient, (tangents[0] - quotient * tangents[1]) / primals[1]


def sign(x: Array) -> Array:
    """x / |x|, and 0 at 0. Unlike `jnp.sign`, it has the right derivative for complex `x`.

    Args:
        x: A real or complex array.
    """
    return divide(x, jnp.abs(x)) if jnp.iscomplexobj(x) else jnp.sign(x)


def safe_increment(count: Any) -> Array:
    """`count + 1`, stopping at the largest value of its type instead of wrapping round.

    Args:
        count: An integer or float counter, whose type the result keeps.
    """
    count = jnp.asarray(count)
    info = jnp.iinfo if jnp.issubdtype(count.dtype, jnp.integer) else jnp.finfo
    return jnp.minimum(count, info(count.dtype).max - 1) + 1


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def underivable(x: Array, cause: str) -> Array:
    """`x`. Differentiating through it raises a TypeError that gives `cause`.

    Args:
        x: The array to pass on.
        cause: A sentence that says why there is no derivative.
    """
    return x


@underivable.defjvp
def _refuse(cause: str, primals: Any, tangents: Any) -> Any:
    raise TypeError(f"{cause} Differentiate another optimizer, or tune this one with gradx.sweep.")


def zero_count() -> Array:
    """A new counter."""
    return jnp.zeros((), jnp.int32)
